"""Loops over large arrays that XLA's CPU runtime spreads over its threads."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jax_ascend_ops.core.indexing import int32


def on_all_threads() -> Any:
    """A context for loops over large arrays, which jax 0.12 would give to a single thread."""
    return set_xla_metadata(xla_cpu_small_call="false")


def threaded_loop(steps: Any, body: Callable[[jax.Array, Any], Any], state: Any) -> Any:
    """`lax.fori_loop` from 0, `on_all_threads`."""
    if isinstance(steps, int) and steps <= 1:
        return body(int32(0), state) if steps else state
    with on_all_threads():
        return lax.fori_loop(int32(0), int32(steps), body, state)
