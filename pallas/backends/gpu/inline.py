"""The pieces from which the bodies of `plgpu.inline_mgpu` are written.

Here a scalar is a `FragmentedArray` of no dimensions, which has Python's operators. Unlike one that
Pallas makes, it may differ from thread to thread.
"""

from typing import Any

import numpy as np

from jax_ascend_ops.pallas.compat import arith, ir, llvm, mgpu


def integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def scalar(value: Any) -> Any:
    return mgpu.FragmentedArray.splat(value, (), is_signed=True)


def constant(value: int) -> Any:
    return scalar(mgpu.c(value, integer(32)))


def own_words(array: Any) -> list[Any]:
    """This thread's elements of a 32-bit array whose vectors have one element, as int32 scalars."""
    return [scalar(mgpu.utils.bitcast(register, integer(32))) for register in array.registers.flat]


def elements_of(vector: Any) -> list[Any]:
    """The MLIR values in one register of a `FragmentedArray`."""
    positions = (mgpu.c(k, integer(32)) for k in range(vector.type.shape[0]))
    return [llvm.extractelement(vector, position) for position in positions]


def vector_of(elements: list[Any]) -> Any:
    one_element = ir.VectorType.get((1,), elements[0].type)
    return mgpu.utils.vector_concat([llvm.bitcast(one_element, each) for each in elements])


def address(ref: Any, bits: int) -> Any:
    return scalar(llvm.ptrtoint(integer(bits), mgpu.utils.memref_ptr(ref)))


def row_address(matrix: Any, row: Any, offset: Any) -> Any:
    """The 64-bit address of byte `offset` of a row in global memory. Both are taken as unsigned."""
    (stride, _), _ = matrix.type.get_strides_and_offset()
    row, offset = (scalar(arith.extui(integer(64), x.registers.item())) for x in (row, offset))
    # The row comes last, so that all else can be computed ahead of a loop over rows.
    return address(matrix, 64) + offset + row * (stride * matrix.type.element_type.width // 8)


def ptx(text: str, constraints: str, *scalars: Any, result: Any = None) -> Any:
    """Inline assembly, which LLVM keeps in its order. Returns a value of the MLIR type `result`."""
    operands = [each.registers.item() for each in scalars]
    result_type = ir.Type.parse("!llvm.void") if result is None else result
    value = llvm.inline_asm(result_type, operands, text, constraints, has_side_effects=True)
    return None if result is None else value


def fragments(
    registers: list[Any], shape: tuple[int, ...], layout: Any, *, is_signed: bool | None
) -> Any:
    """The array of this shape and Pallas layout, of which each thread holds `registers`."""
    form = layout.to_mgpu()
    array = np.array(registers, object).reshape(form.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=array, _layout=form, _is_signed=is_signed)
