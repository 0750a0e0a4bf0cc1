"""The cache's formats, its modes and the scores in NumPy. It imports nothing from the library."""

import ml_dtypes
import numpy as np

NATIVE = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
LARGEST = {"e4m3": 448, "e5m2": 57344, "hifloat8": 32768}
FP4 = {"e2m1": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]), "e1m2": np.arange(8) / 4}


def _hifloat8(code):
    """The value of a code from 0 to 127, read from its bit string."""
    bits = f"{code:07b}"
    for prefix, base, digits in (("11", 8, 3), ("10", 4, 2), ("01", 2, 1), ("001", 1, 0)):
        if bits.startswith(prefix):
            negative, rest = bits[len(prefix)] == "1", bits[len(prefix) + 1 :]
            exponent, mantissa = base + int("0" + rest[:digits], 2), rest[digits:]
            size = 2.0 ** (-exponent if negative else exponent)
            return size * (1 + int(mantissa, 2) / 2 ** len(mantissa))
    return 1 + (code - 8) / 8 if code >= 8 else 2.0 ** (code - 23) * (code > 0)


HIFLOAT8 = np.array([np.inf if code == 0x6F else _hifloat8(code) for code in range(128)])


def values(element_format):
    """The float32 value of each code."""
    if element_format in NATIVE:
        return np.arange(256, dtype=np.uint8).view(NATIVE[element_format]).astype(np.float32)
    if element_format in FP4:
        return np.float32([*FP4[element_format], *-FP4[element_format]])
    return np.float32([*HIFLOAT8, np.nan, *-HIFLOAT8[1:]])


def encode(element_format, x):
    """The codes of float32 `x`."""
    if element_format in NATIVE:
        return x.astype(NATIVE[element_format]).view(np.uint8)
    table = FP4.get(element_format, HIFLOAT8)
    order = np.argsort(table)[: np.isfinite(table).sum()]
    midpoints, size = (table[order][1:] + table[order][:-1]) / 2, np.abs(x.astype(np.float64))
    down, up = (order[np.searchsorted(midpoints, size, side)] for side in ("left", "right"))
    if element_format in FP4:
        return (np.where(down % 2, up, down) | np.signbit(x) << 3).astype(np.uint8)
    return np.where(np.isnan(x) | (up == 0), 0, up | np.signbit(x) << 7).astype(np.uint8)


def _ceil_exponent(s):
    bits = s.view(np.int32)
    return (bits >> 23) + (bits % 2**23 != 0)


@np.errstate(all="ignore")
def quantise(x, mode, element_format, round_scale=True, x_scale=1.0, ceil_scale=False):
    """The bytes and the scales of keys [T, d]. Mode 2's scales are None.

    It lacks CANN's treatment of float16 subnormals in mode 3, which the test vectors cover.
    """
    x, one = x.astype(np.float32), np.float32(1)
    if mode == 2:
        return encode(element_format, x * np.float32(x_scale)), None
    if mode == 1:
        amax = np.where(np.isfinite(x), np.abs(x), 0).max(1, keepdims=True)
        scale = amax * np.float32(1 / LARGEST[element_format])
        if round_scale:
            scale = np.ldexp(one, _ceil_exponent(scale) - 127)
        product = x * np.where(amax == 0, one, one / scale)
        codes = encode(element_format, np.where(np.isfinite(product), product, x))
        return codes, np.where(amax == 0, 0 * one, scale)
    groups = x.reshape(len(x), -1, 32)
    amax = np.abs(groups).max(2, keepdims=True)
    if mode == 0:
        inverse = np.float32(1 / LARGEST[element_format])
        exponent = _ceil_exponent(np.maximum(amax, np.float32(1e-4)) * inverse)
        product = np.where(np.isfinite(amax), np.ldexp(groups, 127 - exponent), np.nan)
    elif ceil_scale:  # vLLM's formula, in float64
        ratio = np.nan_to_num(amax.astype(np.float64)) / FP4[element_format][-1]
        exponent = np.clip(np.ceil(np.log2(ratio)), -126, 127).astype(np.int32) + 127
        product = np.where(np.isfinite(amax), np.ldexp(groups, 127 - exponent), 0)
    else:
        field = amax.view(np.int32) >> 23
        exponent = np.maximum(field - 2 * (element_format == "e2m1"), 0)
        product = np.where(np.isfinite(amax), np.ldexp(groups, 127 - exponent) * (field > 0), 0)
    codes = encode(element_format, product).reshape(x.shape)
    scales = np.where(np.isfinite(amax), exponent, 255)[..., 0].astype(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4 if mode == 3 else codes, scales


def dequantise(codes, scales, mode, element_format, x_scale=1.0):
    """The float64 keys [T, d] that the results of `quantise` stand for."""
    if mode == 3:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    keys = values(element_format)[codes].astype(np.float64)
    if mode in (0, 3):
        return keys * np.repeat(2.0 ** (scales.astype(int) - 127), 32, axis=1)
    return keys * scales if mode == 1 else keys / np.float32(x_scale)


def with_one_nan(codes, element_format):
    """Replaces every NaN code by 0x7F, because CANN does not specify which one is written."""
    if element_format not in NATIVE:
        return np.asarray(codes)
    return np.where(np.isnan(values(element_format))[np.asarray(codes)], np.uint8(0x7F), codes)


def scores(q, weights, keys, block_size, table, lengths, causal=True, compress_ratio=1, residual=0):
    """float64 [B, Sq, keys], from the dequantised cache. A block outside it gives NaN."""
    queries, residual = q.shape[1], np.broadcast_to(residual, len(q))
    result = np.full((*q.shape[:2], table.shape[1] * block_size), -np.inf)
    for b, i, j in np.ndindex(result.shape):
        tokens = lengths[b] * compress_ratio + residual[b] - queries + i + 1
        if j < (tokens // compress_ratio if causal else lengths[b]):
            slot = int(table[b, j // block_size]) * block_size + j % block_size
            key = keys[slot] if 0 <= slot < len(keys) else np.full(keys.shape[1], np.nan)
            result[b, i, j] = weights[b, i] @ np.maximum(q[b, i].astype(np.float64) @ key, 0)
    return result


def best_positions(scores, top_k):
    """The positions of the `top_k` highest finite scores, and then -1."""
    order = np.argsort(-scores, kind="stable")[..., :top_k]
    return np.where(np.isinf(np.take_along_axis(scores, order, -1)), -1, order)


def gradients(q, weights, keys, cotangent):
    """Those of q and weights, for keys [B, keys, d] and a cotangent that is 0 at masked keys."""
    logits = np.einsum("bqhd,bkd->bqhk", q, keys)
    active = (logits > 0) * cotangent[:, :, None]
    return np.einsum("bqh,bqhk,bkd->bqhd", weights, active, keys), (logits * active).sum(3)
