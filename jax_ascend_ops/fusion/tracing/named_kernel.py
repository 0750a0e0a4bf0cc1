"""Asks a kernel that the user named about a region, while it can still be scheduled otherwise.

A named kernel raises for a float matmul that it cannot run. It does not for an 8-bit one, a gated
layer or a matmul in a loop, which are then left to XLA or split into two regions.
"""

import jax

from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import lowering_device
from jax_ascend_ops.core.errors import UnsupportedError, reason_of
from jax_ascend_ops.core.operator import Call, Request
from jax_ascend_ops.fusion import tasks
from jax_ascend_ops.fusion.operator import MATMUL
from jax_ascend_ops.fusion.partitioned import FusionTiling
from jax_ascend_ops.fusion.tracing.region import Region


def unsupported_reason(request: Request, region: Region) -> str | None:
    """Why the named kernel cannot run the region under any template, or None."""
    try:
        _tiling(request, region)
    except UnsupportedError as error:
        return _describe(request, error)
    return None


def partial_support_reason(request: Request, region: Region) -> str | None:
    """Why the named kernel would leave some or all of the region to XLA, or None."""
    try:
        tiling = _tiling(request, region)
    except UnsupportedError as error:
        return _describe(request, error)
    # Without its epilogue a packed weight is still one matmul, which is better than two.
    if tiling is None or tasks.packed_cube(tasks.cubes_of(region.graph.tasks[0])) is not None:
        return None
    return tiling.ubfuse_unsupported_reason or tiling.one_product_reason


def _tiling(request: Request, region: Region) -> FusionTiling | None:
    """None unless the request names a kernel."""
    if request.implementation is None or (platform := request.implementation.platform) is None:
        return None
    inputs = tuple(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in region.inputs)
    call = Call(MATMUL, request, (("graph", region.graph),), (inputs,))
    return choose(call, lowering_device(platform)).tiling


def _describe(request: Request, error: UnsupportedError) -> str:
    return f"{request.name} cannot run it: {reason_of(error)}"
