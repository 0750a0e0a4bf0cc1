"""Loads and stores in which each thread goes its own way, with plain twins for the interpreter.

Pallas's vector loads take no indices, and it puts two barriers around every vector store.
"""

from typing import Any

import jax
import numpy as np

from jax_ascend_ops.pallas.backends.gpu.inline import elements_of
from jax_ascend_ops.pallas.compat import arith, ir, mgpu, plgpu, read_only_ref_type, vector


def take(
    source: jax.Ref, indices: jax.Array, layout: Any, *, run: int = 1, interpret: bool
) -> jax.Array:
    """`source[indices]` of a vector. The indices must be in range, and have `layout`.

    Args:
        run: How many elements one load fetches. Each so many indices along the last axis must
            count up from an element that is aligned to their size, and be in one thread's vector.
    """
    if interpret:
        return source[...].at[indices].get(mode="fill", wrap_negative_indices=False)

    @plgpu.inline_mgpu(
        arg_types=(read_only_ref_type(), layout),
        return_type=plgpu.ShapeDtypeStruct(indices.shape, source.dtype, layout),
    )
    def load(_: Any, source: Any, indices: Any) -> Any:
        element = source.type.element_type
        run_type, run_bytes = ir.VectorType.get((run,), element), run * mgpu.bytewidth(element)

        def load_register(register: Any) -> Any:
            starts = (_index(index) for index in elements_of(register)[::run])
            runs = [vector.load(run_type, source, [at], alignment=run_bytes) for at in starts]
            return mgpu.utils.vector_concat(runs)

        registers = np.frompyfunc(load_register, 1, 1)(indices.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=indices.layout, _is_signed=signed)

    signed = mgpu.utils.is_signed(source.dtype)
    return load(source, indices)


def store_result(target: jax.Ref, values: jax.Array, layout: Any, *, interpret: bool) -> None:
    """`target[...] = values` without barriers, for global memory that the kernel never reads."""
    if interpret:
        target[...] = values
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def store(_: Any, target: Any, values: Any) -> None:
        values.store_untiled(target, optimized=False)

    store(target, values)


def _index(value: Any) -> Any:
    return arith.index_castui(ir.IndexType.get(), value)
