"""`indexer_scores` by a kernel that reads the cache's pages where they lie.

Every 8-bit format fits bfloat16 exactly, and a query is split into bfloat16 pieces that add up to
it. So the products are exact on the matrix units, and a key's scale is applied after their sum.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import floats, meshes
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import iota, take
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.indexer.checks import FP8_DTYPES
from jax_ascend_ops.indexer.quantiser import Quantiser
from jax_ascend_ops.pallas.scores import gpu as gpu_scores
from jax_ascend_ops.pallas.scores import tiling as score_tiling
from jax_ascend_ops.pallas.scores import tpu as tpu_scores
from jax_ascend_ops.pallas.scores.operands import ScoreOperands
from jax_ascend_ops.pallas.scores.tiling import ScoreTiling
from jax_ascend_ops.pallas.tiling import Declined, ceil_div, round_up


def _piece_count(dtype: np.dtype) -> int:
    return ceil_div(jnp.finfo(dtype).nmant + 1, 8)


def _plan(
    make_tiling: Callable[..., ScoreTiling],
    device: Device,
    q: Any,
    weights: Any,
    codes: Any,
    scales: Any,
    block_table: Any,
    limits: Any,
    *,
    quantiser: Quantiser,
    block_size: int,
    **knobs: Any,
) -> ScoreTiling:
    if device.platform == "cuda" and not device.is_hopper:
        raise Declined(f"it needs a Hopper GPU's wgmma and TMA, and this is a {device.kind}")
    if quantiser.per_byte != 1:
        raise Declined(f"it reads 8-bit keys, and these are {quantiser.element_format}")
    keys, groups = block_table.shape[1] * block_size, scales.shape[1]
    work = score_tiling.Scoring(*q.shape, keys, block_size, groups, _piece_count(q.dtype))  # type: ignore[call-arg]
    return make_tiling(work, **knobs)


def _in_pieces(q: jax.Array) -> jax.Array:
    """bfloat16 [pieces, ...], the largest first. Cut by bits, as XLA may skip a rounding."""
    rest, pieces = q.astype(jnp.float32), []
    for _ in range(_piece_count(q.dtype)):
        pieces.append(floats.from_bits(floats.to_bits(rest) & -(2**16), jnp.float32))
        rest = jnp.where(jnp.isinf(rest), 0, rest - pieces[-1])
    return jnp.stack(pieces).astype(jnp.bfloat16)


def _arrange(
    tiling: ScoreTiling, *operands: jax.Array, quantiser: Quantiser, block_size: int
) -> ScoreOperands:
    q, weights, codes, scales, block_table, limits = operands
    (batch, queries, heads, _), groups = q.shape, scales.shape[1]
    more_queries = (0, 0), (0, -queries % tiling.queries)
    more_heads = *more_queries, (0, tiling.heads - heads)
    q = jnp.pad(q, (*more_heads, (0, 0)))
    q = _in_pieces(q.reshape(*q.shape[:3], groups, -1)).transpose(1, 4, 0, 2, 3, 5)

    count = round_up(block_table.shape[1] * block_size, tiling.keys) // tiling.page
    numbers, per_block = iota(count), block_size // tiling.page
    blocks = take(block_table.T, numbers // per_block).T
    exists = (blocks >= 0) & (blocks < codes.shape[0] // block_size)
    is_read = exists & (numbers[None] * tiling.page < limits.max(1)[:, None])
    pages = jnp.where(is_read, blocks * per_block + numbers[None] % per_block, 0)

    slots = pages[:, :, None] * tiling.page + iota(tiling.page)[None, None]
    factors = jnp.where(exists[:, :, None, None], quantiser.factors(take(scales, slots)), jnp.nan)
    return ScoreOperands(
        q=q,
        weights=jnp.pad(weights, more_heads),
        limits=jnp.pad(limits, more_queries),
        codes=codes,
        pages=pages,
        factors=factors.reshape(batch, -1, groups).mT,
    )


def _run(
    score_keys: Callable[..., jax.Array],
    is_gpu: bool,
    tiling: ScoreTiling,
    *operands: jax.Array,
    interpret: bool,
    **attributes: Any,
) -> jax.Array:
    quantiser = attributes["quantiser"]
    if interpret and is_gpu:
        meshes.require_one_device_to_interpret_barriers()

    def decode(codes: jax.Array) -> jax.Array:
        if is_gpu and quantiser.element_format in FP8_DTYPES:  # Hopper converts these itself
            typed = lax.bitcast_convert_type(codes, FP8_DTYPES[quantiser.element_format])
            return typed.astype(jnp.float32).astype(jnp.bfloat16)
        return quantiser.values(codes).astype(jnp.bfloat16)

    arranged = _arrange(tiling, *operands, **attributes)
    scores = score_keys(decode, tiling, arranged, interpret=interpret)
    return scores[:, : operands[0].shape[1], : operands[4].shape[1] * attributes["block_size"]]


_DRAWBACK = "XLA calls a vendor matmul, and the kernel has not been measured faster"
KERNELS = {
    "cuda": Backend(
        functools.partial(_plan, score_tiling.gpu_scores),
        functools.partial(_run, gpu_scores.score_keys, True),
        score_tiling.GPU_SWEEP,
        _DRAWBACK,
    ),
    "tpu": Backend(
        functools.partial(_plan, score_tiling.tpu_scores),
        functools.partial(_run, tpu_scores.score_keys, False),
        score_tiling.TPU_SWEEP,
        _DRAWBACK,
    ),
}
