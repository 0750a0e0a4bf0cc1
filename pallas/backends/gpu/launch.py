"""Launches a Mosaic GPU kernel."""

from collections.abc import Callable
from typing import Any

from jax import lax

from jax_ascend_ops.pallas import compat
from jax_ascend_ops.pallas.compat import plgpu


def launch(
    body: Callable[..., None],
    out_type: Any,
    *,
    blocks: int,
    name: str,
    interpret: bool,
    scratch: Any = (),
    warpgroups: int = 1,
    reduces_across_warps: bool = True,
) -> Callable[..., Any]:
    """A kernel that calls `body(block, *operand_refs, *output_refs, *scratch)` in each block.

    With several warpgroups, each calls it and finds its own number on the axis "warpgroup".
    Mosaic reserves 2 KB of shared memory for reductions, unless `reduces_across_warps` is false.
    """
    threads = {"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}
    reductions = {} if reduces_across_warps else {"reduction_scratch_bytes": 0}
    kernel = plgpu.kernel(
        lambda *refs: body(lax.axis_index("block"), *refs),
        out_type=out_type,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=name,
        # Not Lane semantics: there a `where` between a constant and a vector of signed integers
        # comes out unsigned, which neither the compiler nor the interpreter reports.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup, **reductions
        ),
        interpret=compat.gpu_interpreter(interpret),
        **threads,
    )
    if interpret:
        return kernel
    # Mosaic needs buffers that are aligned to 256 bytes. For a sliced operand or result, XLA would
    # pass a pointer into the parent array at any offset. The barriers make it copy the slice.
    return lambda *operands: lax.optimization_barrier(kernel(*lax.optimization_barrier(operands)))
