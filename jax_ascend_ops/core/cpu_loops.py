"""Loops over large arrays that XLA's CPU runtime spreads over its threads."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jax_ascend_ops.core.indexing import int32
from jax_ascend_ops.core.types import Extent

_State = TypeVar("_State")


def on_all_threads() -> contextlib.AbstractContextManager[object]:
    """Marks the loops traced inside it as large, or jax 0.12 would run them on one thread."""
    return set_xla_metadata(xla_cpu_small_call="false")


def threaded_loop(
    steps: Extent | jax.Array, body: Callable[[jax.Array, _State], _State], state: _State
) -> _State:
    """`lax.fori_loop(0, steps, body, state)`, inside `on_all_threads`."""
    if isinstance(steps, int) and steps <= 1:
        return body(int32(0), state) if steps else state
    with on_all_threads():
        return lax.fori_loop(int32(0), int32(steps), body, state)
