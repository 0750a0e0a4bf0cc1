"""The cache's formats and modes in NumPy, from tables and ml_dtypes, apart from the library."""

import ml_dtypes
import numpy as np

NATIVE = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
LARGEST = {"e4m3": 448, "e5m2": 57344, "hifloat8": 32768}
FP4 = {"e2m1": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]), "e1m2": np.arange(8) / 4}


def _hifloat8(code):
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
    """What each code means."""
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
    middles, size = (table[order][1:] + table[order][:-1]) / 2, np.abs(x.astype(np.float64))
    down, up = (order[np.searchsorted(middles, size, side)] for side in ("left", "right"))
    if element_format in FP4:
        return (np.where(down % 2, up, down) | np.signbit(x) << 3).astype(np.uint8)
    return np.where(np.isnan(x) | (up == 0), 0, up | np.signbit(x) << 7).astype(np.uint8)


def _ceil_exponent(s):
    bits = s.view(np.int32)
    return (bits >> 23) + (bits % 2**23 != 0)


@np.errstate(all="ignore")
def quantise(x, mode, element_format, round_scale=True, x_scale=1.0):
    """Cache bytes and scales for keys [T, d]. Mode 3 is not for float16 subnormals."""
    x, one = x.astype(np.float32), np.float32(1)
    if mode == 2:
        return encode(element_format, x * np.float32(x_scale)), None
    if mode == 1:
        peak = np.where(np.isfinite(x), np.abs(x), 0).max(1, keepdims=True)
        scale = peak * np.float32(1 / LARGEST[element_format])
        if round_scale:
            scale = np.ldexp(one, _ceil_exponent(scale) - 127)
        product = x * np.where(peak == 0, one, one / scale)
        codes = encode(element_format, np.where(np.isfinite(product), product, x))
        return codes, np.where(peak == 0, 0 * one, scale)
    groups = x.reshape(len(x), -1, 32)
    peak = np.abs(groups).max(2, keepdims=True)
    if mode == 0:
        inverse = np.float32(1 / LARGEST[element_format])
        exponent = _ceil_exponent(np.maximum(peak, np.float32(1e-4)) * inverse)
        product = np.where(np.isfinite(peak), np.ldexp(groups, 127 - exponent), np.nan)
    else:
        field = peak.view(np.int32) >> 23
        exponent = np.maximum(field - 2 * (element_format == "e2m1"), 0)
        product = np.where(np.isfinite(peak), np.ldexp(groups, 127 - exponent) * (field > 0), 0)
    codes = encode(element_format, product).reshape(x.shape)
    scales = np.where(np.isfinite(peak), exponent, 255)[..., 0].astype(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4 if mode == 3 else codes, scales


def dequantise(codes, scales, mode, element_format, x_scale=1.0):
    """float64 keys."""
    if mode == 3:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    keys = values(element_format)[codes].astype(np.float64)
    if mode in (0, 3):
        return keys * np.repeat(2.0 ** (scales.astype(int) - 127), 32, axis=1)
    return keys * scales if mode == 1 else keys / np.float32(x_scale)


def with_one_nan(codes, element_format):
    """Any NaN code will do where the operator writes one."""
    if element_format not in NATIVE:
        return np.asarray(codes)
    return np.where(np.isnan(values(element_format))[np.asarray(codes)], np.uint8(0x7F), codes)
