"""Plain jnp definitions of the cache write, the cache read, the scores and the top-k selection.

The number formats come from ml_dtypes and from tables of values. Nothing here uses the encoders
in `formats` or the methods of `Quantiser`, which XLA and the kernels share.

`debug_nans` and `checkify` see each operation here, and every gradient goes through `scores`. So
for valid input none makes a NaN or takes an index out of range, even if its result is discarded.
"""

import functools
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.division import divide
from jax_ascend_ops.core.indexing import int32, iota, take
from jax_ascend_ops.indexer import ieee
from jax_ascend_ops.indexer.formats import ElementFormat
from jax_ascend_ops.indexer.operands import ScoreInputs, WriteInputs, write_as_bytes
from jax_ascend_ops.indexer.quantiser import MX_FP4, MX_FP8, ROW_SCALED, STATIC, Quantiser

_FP8_DTYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_FP8_NAN_CODES = {"e4m3": 0x7F, "e5m2": 0x7E}
_LARGEST = {"e4m3": 448, "e5m2": 57344, "hifloat8": 32768}
_FP4_MAGNITUDES = {"e2m1": [0, 0.5, 1, 1.5, 2, 3, 4, 6], "e1m2": [n / 4 for n in range(8)]}


def _hifloat8_magnitudes() -> list[float]:
    """The values of the codes 0 to 127."""
    values = [0, *(2.0 ** (m - 23) for m in range(1, 8)), *(1 + m / 8 for m in range(8))]
    for exponents, steps in ([1], 8), ([2, 3], 8), (range(4, 8), 4), (range(8, 16), 2):
        for sign in 1, -1:
            values += [2.0 ** (sign * e) * (1 + m / steps) for e in exponents for m in range(steps)]
    values[0x6F] = math.inf
    return values


@functools.cache
def _values(element_format: ElementFormat) -> np.ndarray:
    """The float32 value of each code."""
    if element_format in _FP8_DTYPES:
        return np.arange(256, dtype=np.uint8).view(_FP8_DTYPES[element_format]).astype(np.float32)
    if element_format == "hifloat8":
        positive = np.array(_hifloat8_magnitudes(), np.float32)
        return np.concatenate([positive, [np.float32(np.nan)], -positive[1:]])
    positive = np.array(_FP4_MAGNITUDES[element_format], np.float32)
    return np.concatenate([positive, -positive])


def _look_up(table: np.ndarray, codes: jax.Array) -> jax.Array:
    """`table[codes]` for a float32 table. It travels as bits, because it may hold NaN."""
    return floats.from_bits(jnp.asarray(table.view(np.int32))[codes], jnp.float32)


def _nearest_codes(magnitudes: np.ndarray, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The index of the finite magnitude nearest to |x|: with ties rounded down, and rounded up."""
    ascending = np.argsort(magnitudes)[: np.isfinite(magnitudes).sum()]
    midpoints = (magnitudes[ascending[:-1]] + magnitudes[ascending[1:]]) / 2
    down = jnp.searchsorted(midpoints, jnp.abs(x), side="left")
    up = jnp.searchsorted(midpoints, jnp.abs(x), side="right")
    codes = jnp.asarray(ascending, jnp.int32)
    return codes[down], codes[up]


def encode(x: jax.Array, element_format: ElementFormat) -> jax.Array:
    """Rounds float32 values to uint8 codes, one code in each."""
    sign = jnp.signbit(x).astype(jnp.int32)
    if element_format in _FP8_DTYPES:
        codes = jnp.abs(x).astype(_FP8_DTYPES[element_format]).view(jnp.uint8).astype(jnp.int32)
        # Devices differ in the NaN that a conversion gives.
        codes = jnp.where(jnp.isnan(x), _FP8_NAN_CODES[element_format], codes & 0x7F) | sign << 7
    elif element_format == "hifloat8":  # Ties round away from zero, and there is no -0.
        _, up = _nearest_codes(_values(element_format)[:128], x)
        codes = jnp.where(jnp.isnan(x) | (up == 0), 0, up | sign << 7)
    else:  # Ties round to the even code.
        down, up = _nearest_codes(_values(element_format)[:8], x)
        codes = jnp.where(down % 2 == 0, down, up) | sign << 3
    return codes.astype(jnp.uint8)


def _quantise_rows(
    x: jax.Array, element_format: ElementFormat, round_scale: bool
) -> tuple[jax.Array, jax.Array]:
    """Mode 1: one float32 scale for each key."""
    x = x.astype(jnp.float32)
    amax = ieee.max_abs(jnp.where(jnp.isfinite(x), x, 0))
    scale = ieee.multiply(amax, jnp.float32(1 / _LARGEST[element_format]))
    if round_scale:
        scale = ieee.power_of_two(ieee.ceil_exponent(scale) - 127)
    has_reciprocal = floats.to_bits(scale) > floats.bits_of(2.0**-128, np.float32)
    scaled = ieee.multiply(x, ieee.reciprocal(jnp.where(has_reciprocal, scale, 1)))
    scaled = jnp.where(jnp.isfinite(scaled), scaled, x)
    return encode(scaled, element_format), jnp.where(floats.to_bits(amax) == 0, 0, scale)


def _quantise_rows_as_flashmla(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Mode 1 in E4M3, with the least scale from 2^-13, just above 1e-4, that clips nothing."""
    x = x.astype(jnp.float32)
    amax = ieee.max_abs(jnp.where(jnp.isfinite(x), x, 0))
    # The largest magnitude that fits under each scale. Every float32 fits under the next, 2^120.
    capacities = (_LARGEST["e4m3"] * 2.0 ** np.arange(-13, 120)).astype(np.float32)
    exponent = -13 + (amax > capacities[None]).sum(-1, jnp.int32, keepdims=True)
    scaled = ieee.multiply(x, ieee.power_of_two(-exponent))
    return encode(jnp.where(jnp.isfinite(x), scaled, x), "e4m3"), ieee.power_of_two(exponent)


def _in_groups(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32).reshape(x.shape[0], x.shape[1] // 32, 32)


def _quantise_mx_fp8(x: jax.Array, element_format: ElementFormat) -> tuple[jax.Array, jax.Array]:
    """Mode 0: a power of two for every 32 elements, rounded up so that nothing clips."""
    groups = _in_groups(x)
    amax = ieee.max_abs(groups)
    exponent = ieee.ceil_exponent(jnp.maximum(amax, 1e-4) * (1 / _LARGEST[element_format]))
    codes = encode(groups * ieee.power_of_two(127 - exponent), element_format)
    codes = jnp.where(jnp.isfinite(amax), codes, _FP8_NAN_CODES[element_format])
    scales = jnp.where(jnp.isfinite(amax), exponent, 255)
    return codes.reshape(x.shape), scales[..., 0].astype(jnp.uint8)


def _scale_fp4_down(x: jax.Array, element_format: ElementFormat) -> tuple[jax.Array, jax.Array]:
    """CANN's rule, under which large elements may clip. Returns the scaled groups and exponents."""
    groups = _in_groups(x)
    field = ieee.exponent_field(ieee.max_abs(groups))
    exponent = jnp.maximum(field - (2 if element_format == "e2m1" else 0), 0)
    if x.dtype == jnp.float16:  # CANN sets a sticky bit, and then truncates to bfloat16.
        bits = floats.to_bits(x)
        low = bits & (0xFF if element_format == "e2m1" else 0x7F)
        sticky = floats.from_bits(jnp.where((low >= 1) & (low <= 7), bits | 8, bits), jnp.float16)
        groups = floats.from_bits(floats.to_bits(_in_groups(sticky)) >> 16 << 16, jnp.float32)
    factor = jnp.where(field == 0, 0, ieee.power_of_two(127 - exponent))
    return ieee.multiply(groups, factor), exponent


def _scale_fp4_up(x: jax.Array, element_format: ElementFormat) -> tuple[jax.Array, jax.Array]:
    """vLLM's rule: the least scale from 2^-126 to 2^127 under which nothing clips."""
    groups = _in_groups(x)
    # The largest magnitude that fits under each scale but the last, from the exponent 1 upwards.
    capacities = _FP4_MAGNITUDES[element_format][-1] * 2.0 ** np.arange(-126, 127)
    capacities = np.minimum(capacities, np.finfo(np.float32).max).astype(np.float32)
    exponent = 1 + (ieee.max_abs(groups) > capacities[None, None]).sum(-1, jnp.int32, keepdims=True)
    return ieee.multiply(groups, ieee.power_of_two(127 - exponent)), exponent


def _quantise_mx_fp4(
    x: jax.Array, element_format: ElementFormat, ceil_scale: bool
) -> tuple[jax.Array, jax.Array]:
    """Mode 3: a power of two for every 32 elements, and two codes in each byte."""
    scaled, exponent = (_scale_fp4_up if ceil_scale else _scale_fp4_down)(x, element_format)
    is_finite = jnp.isfinite(_in_groups(x)).all(-1, keepdims=True)
    codes = jnp.where(is_finite, encode(scaled, element_format), 0).reshape(x.shape)
    scales = jnp.where(is_finite, exponent, 255)
    return codes[:, 0::2] + 16 * codes[:, 1::2], scales[..., 0].astype(jnp.uint8)


def _quantise(x: jax.Array, quantiser: Quantiser) -> tuple[jax.Array, jax.Array | None]:
    """The bytes and the scales of keys [T, d]. Mode 2 has no scales."""
    if quantiser.mode == MX_FP8:
        return _quantise_mx_fp8(x, quantiser.element_format)
    if quantiser.flashmla_scale:
        return _quantise_rows_as_flashmla(x)
    if quantiser.mode == ROW_SCALED:
        return _quantise_rows(x, quantiser.element_format, quantiser.round_scale)
    if quantiser.mode == MX_FP4:
        return _quantise_mx_fp4(x, quantiser.element_format, quantiser.ceil_scale)
    scaled = ieee.multiply(x.astype(jnp.float32), jnp.float32(quantiser.x_scale))
    return encode(scaled, quantiser.element_format), None


def store_rows(stored: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    """Overwrites the start of row `slots[t]` with `new[t]`, if `stored` has such a row."""
    rows = stored.reshape(math.prod(stored.shape[:-1]), stored.shape[-1])
    spare = int32(rows.shape[0])  # A row past the end, which takes the skipped tokens.
    slots = jnp.where((slots >= 0) & (slots < spare), slots, spare)
    written = jnp.pad(rows, ((0, 1), (0, 0))).at[slots, : new.shape[1]].set(new)
    return written[:-1].reshape(stored.shape)


def write(operands: WriteInputs[jax.Array], *, quantiser: Quantiser) -> tuple[jax.Array, jax.Array]:
    """Stores each key's bytes and scales at the start of its slot's rows."""
    new_codes, new_scales = _quantise(operands.x, quantiser)

    def store(stored: jax.Array, new: jax.Array | None) -> jax.Array:
        return stored if new is None else store_rows(stored, operands.slots, new)

    return write_as_bytes(
        lambda cache, scales: (store(cache, new_codes), store(scales, new_scales)), operands
    )


def read(
    codes: jax.Array, scales: jax.Array, slots: jax.Array, *, quantiser: Quantiser
) -> jax.Array:
    """The float32 keys in `slots`, and zeros for a slot outside the cache."""
    exists = (slots >= 0) & (slots < int32(codes.shape[0]))
    # Row 0 stands in for a missing one. It may hold a stale NaN, so it is zeroed ahead of decoding.
    rows, kept = jnp.where(exists, slots, 0), exists[..., None]
    codes = jnp.where(kept, take(codes, rows), 0).astype(jnp.int32)
    scales = jnp.where(kept, take(scales, rows), 0)
    if quantiser.mode == MX_FP4:
        codes = jnp.stack([codes % 16, codes // 16], -1).reshape(*slots.shape, 2 * codes.shape[-1])
    values = _look_up(_values(quantiser.element_format), codes)
    if quantiser.mode == STATIC:
        keys = divide(values, jnp.float32(quantiser.x_scale))
    elif quantiser.mode == ROW_SCALED:
        keys = values * scales
    else:
        powers = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        keys = values * _look_up(powers, scales.astype(jnp.int32)).repeat(32, axis=-1)
    return jnp.where(kept, keys, 0)


def scores(operands: ScoreInputs[jax.Array], *, quantiser: Quantiser, block_size: int) -> jax.Array:
    """float32 [B, Sq, keys]: -inf past a query's limit, and NaN in a block outside the cache."""
    blocks = operands.block_table.repeat(block_size, axis=1)
    positions = iota(blocks.shape[1])[None]
    exists = (blocks >= 0) & (blocks < int32(operands.codes.shape[0] // block_size))
    visible = positions[None] < operands.limits[:, :, None]
    # Keys that no query sees are read as zeros, or a stale NaN would reach the gradients.
    slots = jnp.where(exists & visible.any(1), blocks * block_size + positions % block_size, -1)
    keys = read(operands.codes, operands.scales, slots, quantiser=quantiser)
    # So are queries that see no key, such as padding, which may hold anything.
    is_used = operands.limits[:, :, None] > 0
    q = jnp.where(is_used[..., None], operands.q.astype(jnp.float32), 0)
    logits = jnp.einsum("bqhd,bkd->bqhk", q, keys, precision="highest")
    rectified = jnp.where(logits <= 0, 0, logits)  # On a CPU, jax 0.10's relu can drop a NaN.
    totals = (jnp.where(is_used, operands.weights, 0)[..., None] * rectified).sum(2)
    # This is NaN for a visible key that does not exist, without making a NaN for any other.
    missing = jnp.where(visible & ~exists[:, None], int32(floats.bits_of(np.nan, np.float32)), 0)
    return jnp.where(visible, totals + floats.from_bits(missing, jnp.float32), -jnp.inf)


def best_positions(scores: jax.Array, limits: jax.Array, *, top_k: int) -> jax.Array:
    """int32 [B, Sq, top_k]: the visible positions by descending score, and then -1."""
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    order = jnp.argsort(scores, descending=True, stable=True, dtype=jnp.int32)
    order = jnp.where(order < limits[:, :, None], order, -1)
    return jnp.pad(order, ((0, 0), (0, 0), (0, top_k)), constant_values=-1)[:, :, :top_k]
