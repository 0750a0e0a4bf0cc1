"""The bounds of bags on a CPU, in one pass on the calling thread. XLA's `cummax` takes many."""

import jax
import jax.numpy as jnp

from jax_ascend_ops.pallas.backends.cpu import loops
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, launch


def bounds_from_offsets(offsets: jax.Array, end: jax.Array, *, append_end: bool) -> jax.Array:
    """The running maximum of int32 `offsets` [M], clamped to [0, `end`].

    With `append_end`, `end` follows as one more element.
    """

    def body(block: jax.Array, offsets_ref: jax.Ref, end_ref: jax.Ref, bounds_ref: jax.Ref) -> None:
        end = end_ref[...]

        def write_bound(i: jax.Array, running_max: jax.Array) -> jax.Array:
            running_max = jnp.maximum(running_max, offsets_ref[i])
            bounds_ref[i] = jnp.minimum(running_max, end)
            return running_max

        loops.fold(0, len(offsets), write_bound, jnp.int32(0))
        if append_end:
            bounds_ref[len(offsets)] = end

    return launch(
        [Stage(body, range(1))],
        name="bag_bounds",
        threads=1,
        inputs=[offsets, end],
        outputs=[jax.ShapeDtypeStruct((len(offsets) + append_end,), jnp.int32)],
    )[0]
