"""Connects the scores to their Pallas kernels."""

import dataclasses
import functools
from typing import Any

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
from jax_ascend_ops.pallas.scores.operands import PagedScoreOperands, ScoreOperands
from jax_ascend_ops.pallas.scores.tiling import ScoreTiling
from jax_ascend_ops.pallas.tiling import Declined, ceil_div, require_elements, round_up

# The GPU and TPU kernels multiply in 16 bits or fewer and still get exact products. Every 8-bit
# code is exact in bfloat16 and in float16, a wider query is split into bfloat16 pieces that add up
# to it, and a key's scale is applied only after the products are summed.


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


def _extents(operands: ScoreInputs[ArrayType], block_size: int) -> score_tiling.ScoreExtents:
    batch, queries, heads, width = operands.q.shape
    return score_tiling.ScoreExtents(
        batch=batch,
        queries=queries,
        heads=heads,
        width=width,
        keys=operands.block_table.shape[1] * block_size,
        block_size=block_size,
        groups=operands.scales.shape[1],
        pieces=_piece_count(operands.q.dtype),
    )


def _require_8_bit_codes(quantiser: Quantiser) -> None:
    if quantiser.codes_per_byte != 1:
        raise Declined(f"the cache must hold 8-bit codes; got {quantiser.element_format}")


def _gpu_product_dtype(q_dtype: np.dtype, quantiser: Quantiser) -> np.dtype:
    """The dtype in which wgmma reads the queries."""
    both_are_fp8 = q_dtype in FP8_DTYPES.values() and quantiser.element_format in FP8_DTYPES
    return q_dtype if both_are_fp8 or q_dtype == jnp.float16 else np.dtype(jnp.bfloat16)


def _gpu_tiling(
    device: Device,
    operands: ScoreInputs[ArrayType],
    *,
    quantiser: Quantiser,
    block_size: int,
    **knobs: int,
) -> score_tiling.GpuScoreTiling:
    if not device.is_hopper:
        raise Declined(f"it needs a Hopper GPU, for wgmma and TMA; got {device.kind}")
    _require_8_bit_codes(quantiser)
    require_elements(operands.scales.size, "scales")
    extents = _extents(operands, block_size)
    if (dtype := _gpu_product_dtype(operands.q.dtype, quantiser)) == operands.q.dtype:
        extents = extents._replace(pieces=1, piece_bytes=dtype.itemsize)
    tiling = score_tiling.gpu_tiling(extents, device.multiprocessors, **knobs)
    unportable = "an export with this kernel would run only on Hopper" if device.exported else None
    return dataclasses.replace(tiling, unportable=unportable)


def _scores_on_gpu(
    tiling: score_tiling.GpuScoreTiling,
    operands: ScoreInputs[jax.Array],
    *,
    quantiser: Quantiser,
    block_size: int,
    interpret: bool,
) -> jax.Array:
    if interpret:
        meshes.require_one_device_to_interpret_barriers()
    q, weights, codes, *others = operands
    dtype, padding = _gpu_product_dtype(q.dtype, quantiser), (0, tiling.heads - q.shape[2])
    q = q[:, :, None] if q.dtype == dtype else jnp.moveaxis(_split_into_bfloat16(q), 0, 2)
    q = jnp.pad(q, ((0, 0), (0, 0), (0, 0), padding, (0, 0)))
    weights = jnp.pad(weights, ((0, 0), (0, 0), padding))
    fp8 = FP8_DTYPES.get(quantiser.element_format)

    def widen(codes: jax.Array) -> jax.Array:
        if fp8 is None:
            return quantiser.decode_codes(codes).astype(dtype)
        # Hopper converts FP8 in hardware, but only to float16.
        halves = lax.bitcast_convert_type(codes, fp8).astype(jnp.float16)
        return halves if dtype == jnp.float16 else halves.astype(jnp.float32).astype(dtype)

    arithmetic = gpu_scores.Arithmetic(
        codes=widen,
        tabulates_codes=fp8 is None,
        scales=quantiser.decode_scales,
        terms=lambda logits, weights: jnp.maximum(logits, 0) * weights,
    )
    if fp8 is not None and dtype.itemsize == 1:
        arithmetic, codes = arithmetic._replace(codes=None), lax.bitcast_convert_type(codes, fp8)
    arrays = PagedScoreOperands(q, weights, codes, *others)
    return gpu_scores.score_keys(arithmetic, tiling, arrays, block_size, interpret=interpret)


def _tpu_tiling(
    device: Device,
    operands: ScoreInputs[ArrayType],
    *,
    quantiser: Quantiser,
    block_size: int,
    **knobs: int,
) -> ScoreTiling:
    _require_8_bit_codes(quantiser)
    return score_tiling.tpu_tiling(_extents(operands, block_size), **knobs)


def _tpu_operands(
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


def _scores_on_tpu(
    tiling: ScoreTiling,
    operands: ScoreInputs[jax.Array],
    *,
    quantiser: Quantiser,
    block_size: int,
    interpret: bool,
) -> jax.Array:
    def decode(codes: jax.Array) -> jax.Array:
        return quantiser.decode_codes(codes).astype(jnp.bfloat16)

    padded = _tpu_operands(tiling, operands, quantiser, block_size)
    scores = tpu_scores.score_keys(decode, tiling, padded, interpret=interpret)
    return scores[:, : operands.q.shape[1], : operands.block_table.shape[1] * block_size]


def _cpu_tiling(
    device: Device,
    operands: ScoreInputs[ArrayType],
    *,
    quantiser: Quantiser,
    block_size: int,
    **knobs: Any,
) -> score_tiling.CpuScoreTiling:
    return score_tiling.cpu_tiling(_extents(operands, block_size), **knobs)


def _scores_on_cpu(
    tiling: score_tiling.CpuScoreTiling,
    operands: ScoreInputs[jax.Array],
    *,
    quantiser: Quantiser,
    block_size: int,
) -> jax.Array:
    decode = functools.partial(decode_on_cpu, quantiser.element_format)
    decoding = cpu_scores.Decoding(8 // quantiser.codes_per_byte, decode, quantiser.decode_scales)
    arrays = PagedScoreOperands(operands.q.astype(jnp.float32), *operands[1:])
    return cpu_scores.score_keys(decoding, tiling, arrays, block_size)


SCORES = {
    "cpu": Backend(_cpu_tiling, _scores_on_cpu, score_tiling.CPU_SWEEP),
    "cuda": Backend(_gpu_tiling, _scores_on_gpu, score_tiling.GPU_SWEEP),
    "tpu": Backend(
        _tpu_tiling,
        _scores_on_tpu,
        score_tiling.TPU_SWEEP,
        "the kernel has only been interpreted, and never compiled for a TPU",
    ),
}
