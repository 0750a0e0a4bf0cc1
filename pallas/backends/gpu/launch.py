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
) -> Callable[..., Any]:
    """A kernel that calls `body(block, *operand_refs, *output_refs, *scratch)` in each block.

    With several warpgroups, each calls it and finds its own number on the axis "warpgroup".
    """
    threads = {"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}
    return plgpu.kernel(
        lambda *refs: body(lax.axis_index("block"), *refs),
        out_type=out_type,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=name,
        # Not Lane semantics: there a `where` between a constant and a vector of signed integers
        # comes out unsigned, which neither the compiler nor the interpreter reports.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=compat.gpu_interpreter(interpret),
        **threads,
    )
