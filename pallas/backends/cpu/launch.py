"""`launch`: the CPU's counterpart of `pallas_call`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_ascend_ops.pallas.backends.cpu import host, native, tracing
from jax_ascend_ops.pallas.backends.cpu.program import Buffer, Program, TracedStage, assemble


@dataclasses.dataclass
class Settings:
    """How kernels are built from now on. Only tests change these.

    Attributes:
        checked: Test every address, and raise for one that is out of bounds.
        processor: What to build for, in place of the processor at hand.
    """

    checked: bool = False
    processor: host.Processor | None = None


settings = Settings()


class Stage(NamedTuple):
    """Runs `body(block, *refs)` for each int32 `block` in `blocks`, in any order and on any thread.

    A stage begins when all blocks of the one before are done. A body that serves in several stages
    is compiled once.
    """

    body: Callable[..., None]
    blocks: range


@dataclasses.dataclass(frozen=True)
class View:
    """An operand whose bytes the body sees with another shape or dtype.

    A reshape or bitcast in XLA could copy the array instead.
    """

    array: jax.Array
    shape: tuple[int, ...]
    dtype: Any

    def __post_init__(self) -> None:
        bits = self.array.size * jax.dtypes.itemsize_bits(self.array.dtype)
        if bits != 8 * np.prod(self.shape) * np.dtype(self.dtype).itemsize:
            raise ValueError(
                f"cannot view {self.array.dtype}{list(self.array.shape)} "
                f"as {np.dtype(self.dtype)}{list(self.shape)}"
            )

    @classmethod
    def flat(cls, array: jax.Array | None) -> "View | None":
        return None if array is None else cls(array, (array.size,), array.dtype)


def launch(
    stages: Sequence[Stage],
    *,
    name: str,
    threads: int,
    inputs: Sequence[Any] = (),
    in_place: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
    scratch: Sequence[Any] = (),
    contracts: bool = False,
) -> list[Any]:
    """Runs a kernel. Each body gets Refs for `(*inputs, *in_place, *outputs, *scratch)`.

    All four hold pytrees, in which None stays None. Scratch for one block alone comes from
    `jax.empty_ref` inside the body.

    Args:
        threads: The most threads worth waking; with 1, the calling thread does all the work.
        inputs: Arrays or `View`s to read.
        in_place: Arrays or `View`s to update.
        outputs: The `ShapeDtypeStruct`s of results. They start out undefined.
        scratch: Likewise, for memory that the blocks share and that is not returned.
        contracts: Allow fused multiply-adds, for a result that has an error bound and is not exact.

    Returns:
        `[*in_place, *outputs]`, as arrays.

    Raises:
        Declined: While tracing, if a body needs what the compiler lacks.
    """
    read, updated, fresh = map(jax.tree.leaves, (inputs, in_place, (outputs, scratch)))
    buffers = [Buffer("operand", n, _type(x), is_fresh=False) for n, x in enumerate(read)]
    buffers += [
        Buffer("result", n, _type(x), is_fresh=n >= len(updated))
        for n, x in enumerate(updated + fresh)
    ]
    structure = jax.tree.structure([*inputs, *in_place, *outputs, *scratch])
    trace = functools.cache(functools.partial(_trace, structure, [each.type for each in buffers]))
    traced = [TracedStage(trace(body), blocks) for body, blocks in stages if blocks]
    operands = [x.array if isinstance(x, View) else x for x in read + updated]
    results = kernel_p.bind(
        *operands,
        program=assemble(
            name, traced, buffers, threads=threads, contracts=contracts, checked=settings.checked
        ),
        result_types=tuple(map(_type, operands[len(read) :] + fresh)),
        aliases=tuple((len(read) + n, n) for n in range(len(updated))),
    )
    returned: Any = jax.tree.structure([*in_place, *outputs])
    return list(returned.unflatten(results[: returned.num_leaves]))


def _type(array: jax.Array | View | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _trace(
    structure: Any, types: Sequence[jax.ShapeDtypeStruct], body: Callable[..., None]
) -> ClosedJaxpr:
    """The jaxpr of `body`, as a function of the block number and flat Refs."""

    def flat_body(block: jax.Array, *refs: jax.Ref) -> None:
        body(block, *structure.unflatten(refs))

    refs = [jax.ref.AbstractRef(jax.core.ShapedArray(x.shape, x.dtype)) for x in types]
    block = jax.ShapeDtypeStruct((), np.int32)
    return tracing.trace(flat_body, [block, *refs], x64=any(x.dtype.itemsize == 8 for x in types))


def _abstract_eval(
    *operands: jax.core.ShapedArray, result_types: Sequence[jax.ShapeDtypeStruct], **_: object
) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in result_types]


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: ir.Value,
    program: Program,
    aliases: Sequence[tuple[int, int]],
    **_: object,
) -> Any:
    target = native.register(program, settings.processor or host.processor())
    return jax.ffi.ffi_lowering(target, operand_output_aliases=dict(aliases))(ctx, *operands)


kernel_p = Primitive("cpu_kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(kernel_p, _lower, platform="cpu")
