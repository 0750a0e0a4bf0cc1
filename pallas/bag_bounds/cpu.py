"""The bounds of bags on a CPU: one pass on the calling thread, where XLA's `cummax` needs many."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ascend_ops.pallas.backends.cpu import loops
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, launch


def running_bounds(offsets: jax.Array, end: jax.Array, *, append_end: bool) -> jax.Array:
    """The running maximum of int32 `offsets` [M], kept within [0, `end`]; [M], or [M + 1]."""

    def body(block: jax.Array, offsets_ref: Any, end_ref: Any, bounds_ref: Any) -> None:
        end = end_ref[...]

        def raise_bound(number: jax.Array, highest: jax.Array) -> jax.Array:
            highest = jnp.maximum(highest, offsets_ref[number])
            bounds_ref[number] = jnp.minimum(highest, end)
            return highest

        loops.fold(0, len(offsets), raise_bound, jnp.int32(0))
        if append_end:
            bounds_ref[len(offsets)] = end

    return launch(
        [Stage(body, range(1))],
        name="bag_bounds",
        threads=1,
        inputs=[offsets, end],
        outputs=[jax.ShapeDtypeStruct((len(offsets) + append_end,), jnp.int32)],
    )[0]
