"""Connects the scores to their Pallas kernels."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import floats, meshes
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import iota, take
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.indexer.formats import FP8_DTYPES, decode_on_cpu
from jax_ascend_ops.indexer.operands import ScoreInputs
from jax_ascend_ops.indexer.quantiser import Quantiser
from jax_ascend_ops.pallas.scores import cpu as cpu_scores
from jax_ascend_ops.pallas.scores import gpu as gpu_scores
from jax_ascend_ops.pallas.scores import tiling as score_tiling
from jax_ascend_ops.pallas.scores import tpu as tpu_scores
from jax_ascend_ops.pallas.scores.operands import ScoreOperands
from jax_ascend_ops.pallas.scores.tiling import ScoreTiling
from jax_ascend_ops.pallas.tiling import Declined, Tiling, ceil_div, round_up

# The scores' GPU and TPU kernels multiply in bfloat16 and still get exact products. Every 8-bit
# code is exact in bfloat16, each query is split into bfloat16 pieces that add up to it, and a key's
# scale is applied only after the products are summed.


def _piece_count(dtype: np.dtype) -> int:
    """How many bfloat16 numbers, with 8 significant bits each, hold a `dtype` exactly."""
    return ceil_div(jnp.finfo(dtype).nmant + 1, 8)


def _split_into_bfloat16(q: jax.Array) -> jax.Array:
    """bfloat16 [pieces, ...] that add up to `q`, the largest first.

    Each piece is cut off with a bit mask, because XLA may omit a conversion's rounding.
    """
    rest, pieces = q.astype(jnp.float32), []
    for _ in range(_piece_count(q.dtype)):
        pieces.append(floats.from_bits(floats.to_bits(rest) & -(2**16), jnp.float32))
        rest = jnp.where(jnp.isinf(rest), 0, rest - pieces[-1])
    return jnp.stack(pieces).astype(jnp.bfloat16)


def _score_tiling(
    make_tiling: Callable[..., Tiling],
    device: Device,
    operands: ScoreInputs[ArrayType],
    *,
    quantiser: Quantiser,
    block_size: int,
    **knobs: int,
) -> Tiling:
    if device.platform == "cuda" and not device.is_hopper:
        raise Declined(f"it needs a Hopper GPU, for wgmma and TMA; got {device.kind}")
    if device.platform != "cpu" and quantiser.codes_per_byte != 1:
        raise Declined(f"the cache must hold 8-bit codes; got {quantiser.element_format}")
    batch, queries, heads, width = operands.q.shape
    extents = score_tiling.ScoreExtents(
        batch=batch,
        queries=queries,
        heads=heads,
        width=width,
        keys=operands.block_table.shape[1] * block_size,
        block_size=block_size,
        groups=operands.scales.shape[1],
        pieces=_piece_count(operands.q.dtype),
    )
    return make_tiling(extents, **knobs)


def _kernel_operands(
    tiling: ScoreTiling, operands: ScoreInputs[jax.Array], quantiser: Quantiser, block_size: int
) -> ScoreOperands[jax.Array]:
    """Pads and splits the queries, turns blocks into pages, and gathers the keys' scales."""
    q, weights, codes, scales, block_table, limits = operands
    (batch, queries, heads, _), groups = q.shape, scales.shape[1]
    query_padding = (0, 0), (0, -queries % tiling.queries)
    head_padding = *query_padding, (0, tiling.heads - heads)
    q = jnp.pad(q, (*head_padding, (0, 0)))
    q = _split_into_bfloat16(q.reshape(*q.shape[:3], groups, -1)).transpose(1, 4, 0, 2, 3, 5)

    page_count = round_up(block_table.shape[1] * block_size, tiling.keys) // tiling.page
    page_numbers, pages_per_block = iota(page_count), block_size // tiling.page
    blocks = take(block_table.T, page_numbers // pages_per_block).T
    exists = (blocks >= 0) & (blocks < codes.shape[0] // block_size)
    is_read = exists & (page_numbers[None] * tiling.page < limits.max(1)[:, None])
    pages = jnp.where(is_read, blocks * pages_per_block + page_numbers[None] % pages_per_block, 0)

    slots = pages[:, :, None] * tiling.page + iota(tiling.page)[None, None]
    has_scales = exists[:, :, None, None]
    factors = jnp.where(has_scales, quantiser.decode_scales(take(scales, slots)), jnp.nan)
    return ScoreOperands(
        q=q,
        weights=jnp.pad(weights, head_padding),
        limits=jnp.pad(limits, query_padding),
        codes=codes,
        pages=pages,
        factors=factors.reshape(batch, -1, groups).mT,
    )


def _scores(
    tiling: ScoreTiling,
    operands: ScoreInputs[jax.Array],
    *,
    on_gpu: bool,
    quantiser: Quantiser,
    block_size: int,
    interpret: bool,
) -> jax.Array:
    if interpret and on_gpu:
        meshes.require_one_device_to_interpret_barriers()

    def decode(codes: jax.Array) -> jax.Array:
        if on_gpu and quantiser.element_format in FP8_DTYPES:  # Hopper converts FP8 in hardware.
            typed = lax.bitcast_convert_type(codes, FP8_DTYPES[quantiser.element_format])
            return typed.astype(jnp.float32).astype(jnp.bfloat16)
        return quantiser.decode_codes(codes).astype(jnp.bfloat16)

    score_keys = gpu_scores.score_keys if on_gpu else tpu_scores.score_keys
    padded = _kernel_operands(tiling, operands, quantiser, block_size)
    scores = score_keys(decode, tiling, padded, interpret=interpret)
    return scores[:, : operands.q.shape[1], : operands.block_table.shape[1] * block_size]


def _scores_on_cpu(
    tiling: score_tiling.CpuScoreTiling,
    operands: ScoreInputs[jax.Array],
    *,
    quantiser: Quantiser,
    block_size: int,
) -> jax.Array:
    decode = functools.partial(decode_on_cpu, quantiser.element_format)
    decoding = cpu_scores.Decoding(8 // quantiser.codes_per_byte, decode, quantiser.decode_scales)
    arrays = cpu_scores.PagedScoreOperands(operands.q.astype(jnp.float32), *operands[1:])
    return cpu_scores.score_keys(decoding, tiling, arrays, block_size)


SCORES = {
    "cpu": Backend(
        functools.partial(_score_tiling, score_tiling.cpu_tiling),
        _scores_on_cpu,
        score_tiling.CPU_SWEEP,
    ),
    "cuda": Backend(
        functools.partial(_score_tiling, score_tiling.gpu_tiling),
        functools.partial(_scores, on_gpu=True),
        score_tiling.GPU_SWEEP,
        "XLA calls a vendor matmul, and the kernel has not been measured to be faster",
    ),
    "tpu": Backend(
        functools.partial(_score_tiling, score_tiling.tpu_tiling),
        functools.partial(_scores, on_gpu=False),
        score_tiling.TPU_SWEEP,
        "the kernel has only been interpreted, and never compiled for a TPU",
    ),
}
