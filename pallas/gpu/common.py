"""Launching, and loads of a chosen width."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.pallas import compat
from jax_ascend_ops.pallas.compat import pl, plgpu
from jax_ascend_ops.pallas.tiling import GPU_THREADS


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

    Several warpgroups each call it, and tell themselves apart by the axis "warpgroup".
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


def swizzled(shape: tuple[int, ...], dtype: Any, columns: int) -> Any:
    """Shared memory for TMA and wgmma, which is used `columns` at a time."""
    line = min(128, columns * dtype.itemsize)
    tiles = plgpu.TilingTransform((8, line // dtype.itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiles, plgpu.SwizzleTransform(line)))


def row_layout(columns: int, vector: int) -> Any:
    """A row that is a multiple of 16 long. Threads that it cannot occupy mirror the others."""
    if columns % 32:
        lanes = (plgpu.Replicated(2), -2)
        return plgpu.Layout.TILED(plgpu.Tiling(((16,), (1,))), (plgpu.Replicated(4),), lanes, -1)
    if columns % GPU_THREADS == 0:
        return plgpu.Layout.WG_STRIDED((columns,), vec_size=vector)
    if columns % 64 == 0:
        tiles, warps = ((64,), (32,), (1,)), (plgpu.Replicated(2), -3)
    else:
        tiles, warps = ((32,), (1,)), (plgpu.Replicated(4),)  # type: ignore[assignment]
    return plgpu.Layout.TILED(plgpu.Tiling(tiles), warp_dims=warps, lane_dims=(-2,), vector_dim=-1)


def load_tile(ref: Any, start: Any, size: int, vector: int) -> jax.Array:
    """`ref[start : start + size]`, `vector` elements a load. `start` must be a multiple of that."""
    layout = plgpu.Layout.WG_STRIDED((size,), vec_size=vector)
    return plgpu.load(ref.at[pl.ds(start, size)], layout=layout, optimized=False)


def flat_for_threads(x: jax.Array) -> jax.Array:
    """`x` flattened, and padded with zeros if it has fewer elements than a block has threads."""
    flat = x.reshape(-1)
    return jnp.pad(flat, (0, GPU_THREADS - x.size)) if x.size < GPU_THREADS else flat
