"""Counts and lists the keys that pass a test, where each thread holds a row of them in registers.

The tests are written in PTX, with plain twins for the interpreter. Left to the compilers, a count
takes three dependent instructions for each key, and a list keeps every test's result in a register.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.pallas.backends.gpu import inline
from jax_ascend_ops.pallas.backends.gpu.elements import take
from jax_ascend_ops.pallas.backends.gpu.layouts import tile_layout
from jax_ascend_ops.pallas.backends.gpu.tiling import GPU_THREADS
from jax_ascend_ops.pallas.compat import mgpu, plgpu
from jax_ascend_ops.pallas.top_k.tiling import GPU_VECTOR

Relation = Literal["ge", "gt", "eq"]  # As both PTX and `jax.lax` name them.


def key_layout() -> Any:
    """The layout of int32 keys [128, n]."""
    return tile_layout((GPU_THREADS, 1), GPU_VECTOR)


def list_layout() -> Any:
    """The layout of a vector whose consecutive elements are in consecutive threads."""
    return key_layout().reduce(1)


def count_by_thread(
    keys: jax.Array, relation: Relation, threshold: jax.Array, *, interpret: bool
) -> jax.Array:
    """int32 [128]: how many of each thread's keys are in `relation` to the scalar `threshold`."""
    if interpret:
        return getattr(lax, relation)(keys, threshold).sum(1, jnp.int32)
    text = f"{{ .reg .pred kept; setp.{relation}.s32 kept, $2, $3; @kept add.s32 $0, $0, 1; }}"
    shape = GPU_THREADS, GPU_VECTOR

    @plgpu.inline_mgpu(
        arg_types=(key_layout(), plgpu.Layout.WG_SPLAT),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.int32, key_layout()),
    )
    def count(_: Any, keys: Any, threshold: Any) -> Any:
        counts = [inline.constant(0)] * GPU_VECTOR  # Several, so that additions can overlap.
        for register in keys.registers.flat:
            pairs = zip(counts, inline.elements_of(register), strict=True)
            counts = [_update(text, count, inline.scalar(key), threshold) for count, key in pairs]
        vector = inline.vector_of([count.registers.item() for count in counts])
        return inline.fragments([vector], shape, key_layout(), is_signed=True)

    return count(keys, threshold).sum(1, jnp.int32)


def count_buffer() -> Any:
    """The shared memory that `list_indices` works in."""
    return plgpu.SMEM((GPU_THREADS,), jnp.int32)


def list_indices(
    keys: jax.Array,
    relation: Relation,
    threshold: jax.Array,
    target: jax.Ref,
    first: jax.Array | int,
    buffer: jax.Ref,
    *,
    interpret: bool,
) -> None:
    """Stores the flat indices of the keys in `relation` to `threshold`, from `target[first]` on.

    Those that do not fit are dropped. `target` is int32 in shared memory, and all threads see the
    result when this returns. `buffer` is what `count_buffer` describes.
    """
    counts = count_by_thread(keys, relation, threshold, interpret=interpret)
    starts = first + _sums_before(counts, buffer, interpret)
    if interpret:
        passes = getattr(lax, relation)(keys, threshold)
        places = starts[:, None] + jnp.cumsum(passes, 1, jnp.int32) - 1
        places = jnp.where(passes, places, target.shape[0]).ravel()
        target[...] = target[...].at[places].set(lax.iota(jnp.int32, keys.size), mode="drop")
        return

    types = key_layout(), plgpu.Layout.WG_SPLAT, plgpu.RefType(), list_layout()

    @plgpu.inline_mgpu(arg_types=types)
    def store(_: Any, keys: Any, threshold: Any, target: Any, starts: Any) -> None:
        base = inline.address(target, 32)
        place, end = base + 4 * inline.own_words(starts)[0], base + 4 * target.type.shape[0]
        first_index = inline.scalar(mgpu.utils.thread_idx()) * keys.shape[1]
        own_keys = (key for register in keys.registers.flat for key in inline.elements_of(register))
        for column, key in enumerate(own_keys):
            text = (
                f"{{ .reg .pred kept; .reg .b32 index; setp.{relation}.s32 kept, $2, $3; "
                f"setp.lt.and.u32 kept, $0, $4, kept; add.s32 index, $5, {column}; "
                "@kept st.shared.b32 [$0], index; @kept add.u32 $0, $0, 4; }"
            )
            place = _update(text, place, inline.scalar(key), threshold, end, first_index)
        mgpu.warpgroup_barrier()

    store(keys, threshold, target, starts)


def _sums_before(own: jax.Array, buffer: jax.Ref, interpret: bool) -> jax.Array:
    """The exclusive prefix sum of a number in each thread. Pallas puts barriers around a store."""
    thread, total = plgpu.layout_cast(lax.iota(jnp.int32, GPU_THREADS), list_layout()), own
    for distance in (1 << k for k in range(GPU_THREADS.bit_length() - 1)):
        buffer[...] = total
        other = (thread - distance) & (GPU_THREADS - 1)
        earlier = take(buffer, other, list_layout(), interpret=interpret)
        total += jnp.where(thread >= distance, earlier, 0)
    return total - own


def _update(text: str, value: Any, *others: Any) -> Any:
    """Runs PTX that changes the 32-bit `value`, which is $0. The others are $2, $3 and so on."""
    constraints = "=&r,0" + ",r" * len(others)
    return inline.scalar(inline.ptx(text, constraints, value, *others, result=inline.integer(32)))
