"""Connects the cache write, the scores and the top-k selection to their Pallas kernels."""

import functools
import math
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
from jax_ascend_ops.indexer.operands import ScoreInputs, WriteInputs, write_as_bytes
from jax_ascend_ops.indexer.quantiser import Quantiser
from jax_ascend_ops.pallas.cache_write import cpu as cpu_write
from jax_ascend_ops.pallas.cache_write import gpu as gpu_write
from jax_ascend_ops.pallas.cache_write import tiling as write_tiling
from jax_ascend_ops.pallas.cache_write import tpu as tpu_write
from jax_ascend_ops.pallas.scores import cpu as cpu_scores
from jax_ascend_ops.pallas.scores import gpu as gpu_scores
from jax_ascend_ops.pallas.scores import tiling as score_tiling
from jax_ascend_ops.pallas.scores import tpu as tpu_scores
from jax_ascend_ops.pallas.scores.operands import ScoreOperands
from jax_ascend_ops.pallas.scores.tiling import ScoreTiling
from jax_ascend_ops.pallas.tiling import Declined, Tiling, ceil_div, round_up
from jax_ascend_ops.pallas.top_k import cpu as cpu_top_k
from jax_ascend_ops.pallas.top_k import tiling as top_k_tiling


def _write_tiling(
    make_tiling: Callable[..., Tiling],
    device: Device,
    operands: WriteInputs[ArrayType],
    *,
    quantiser: Quantiser,
    **knobs: int,
) -> Tiling:
    tokens, width = operands.x.shape
    extents = write_tiling.WriteExtents(
        operands.cache.shape, tokens, width, quantiser.codes_per_byte
    )
    return make_tiling(extents, **knobs)


def _tpu_write_tiling(
    device: Device, operands: WriteInputs[ArrayType], *, quantiser: Quantiser, **knobs: int
) -> Tiling:
    tiling = _write_tiling(write_tiling.tpu_tiling, device, operands, quantiser=quantiser, **knobs)
    is_uncompiled = quantiser.ceil_scale or quantiser.flashmla_scale
    return write_tiling.UncompiledWriteTiling(**vars(tiling)) if is_uncompiled else tiling


def _write_on_cpu(
    tiling: write_tiling.CpuWriteTiling, operands: WriteInputs[jax.Array], *, quantiser: Quantiser
) -> tuple[jax.Array, jax.Array]:
    cache, scales = cpu_write.write_rows(
        quantiser.for_keys_of(operands.x.dtype),
        tiling,
        operands.cache,
        operands.scales if quantiser.writes_scales else None,
        operands.x,
        operands.slots,
        codes_per_byte=quantiser.codes_per_byte,
    )
    return cache, operands.scales if scales is None else scales


def _write_on_accelerator(
    write_rows: Callable[..., tuple[jax.Array, jax.Array | None]],
    tiling: write_tiling.WriteTiling,
    operands: WriteInputs[jax.Array],
    *,
    quantiser: Quantiser,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    x, step = operands.x, quantiser.codes_per_byte

    def write(cache: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
        slot_count = math.prod(cache.shape[:-1])
        # Neither Mosaic compiler can combine neighbouring elements, so for 4-bit codes the even
        # and the odd elements arrive as separate arrays.
        planes = [x[:, k::step] for k in range(step)]
        if interpret and step == 2:
            # If XLA fuses these slices with a kernel's padding, some CPUs pass bfloat16 through
            # float32, and flush its subnormals on the way back.
            planes = lax.optimization_barrier(planes)
        new_cache, new_scales = write_rows(
            quantiser.for_keys_of(x.dtype),
            tiling,
            cache.reshape(slot_count, -1),
            scales.reshape(slot_count, -1) if quantiser.writes_scales else None,
            planes,
            operands.slots,
            interpret=interpret,
        )
        new_scales = scales if new_scales is None else new_scales.reshape(scales.shape)
        return new_cache.reshape(cache.shape), new_scales

    return write_as_bytes(write, operands)


WRITE = {
    "cpu": Backend(
        functools.partial(_write_tiling, write_tiling.cpu_tiling),
        _write_on_cpu,
        write_tiling.CPU_SWEEP,
    ),
    "cuda": Backend(
        functools.partial(_write_tiling, write_tiling.gpu_tiling),
        functools.partial(_write_on_accelerator, gpu_write.write_rows),
        write_tiling.GPU_SWEEP,
    ),
    "tpu": Backend(
        _tpu_write_tiling,
        functools.partial(_write_on_accelerator, tpu_write.write_rows),
        write_tiling.TPU_SWEEP,
    ),
}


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


def _top_k_tiling(
    device: Device, scores: ArrayType, limits: ArrayType, *, top_k: int
) -> top_k_tiling.TopKTiling:
    return top_k_tiling.cpu_tiling(limits.size, scores.shape[2], top_k)


def _score_sort_key(scores: jax.Array) -> jax.Array:
    """Both zeros get one key, and a NaN of either sign gets that of +inf."""
    bits = floats.to_bits(jnp.where(scores < np.inf, scores, np.inf))
    return floats.sort_key(bits, jnp.float32)


def _best_positions_on_cpu(
    tiling: top_k_tiling.TopKTiling, scores: jax.Array, limits: jax.Array, *, top_k: int
) -> jax.Array:
    rows = scores.reshape(limits.size, -1)
    positions = cpu_top_k.best_positions(_score_sort_key, tiling, rows, limits.ravel(), top_k)
    return positions.reshape(*limits.shape, top_k)


BEST_POSITIONS = {"cpu": Backend(_top_k_tiling, _best_positions_on_cpu)}
