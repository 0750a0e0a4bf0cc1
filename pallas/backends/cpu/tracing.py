"""Traces a function to the same jaxpr, whatever its caller's settings."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr


def trace(function: Callable[..., object], types: Sequence[Any], *, x64: bool) -> ClosedJaxpr:
    def in_plain_context() -> ClosedJaxpr:
        no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
        with jax.enable_x64(x64), no_mesh:
            return jax.make_jaxpr(function)(*types)

    # The caller's settings belong to its thread, and `jax.ensure_compile_time_eval`, which would
    # run parts of the function, has no public off switch.
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(in_plain_context).result()
