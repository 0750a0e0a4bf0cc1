"""The bytes of a `LatentCache` in NumPy. It imports nothing from the library."""

import ml_dtypes
import numpy as np


@np.errstate(all="ignore")
def quantise(x, latent_dim):
    """The uint8 codes, float32 scales and bfloat16 rotated part of keys [T, width]."""
    groups = x[:, :latent_dim].astype(np.float64).reshape(len(x), -1, 128)
    amax = np.where(np.isfinite(groups), np.abs(groups), 0).max(2, keepdims=True)
    scales = 2 ** np.ceil(np.log2(np.maximum(amax / 448, 1e-4)))
    codes = (groups / scales).astype(np.float32).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    rope = x[:, latent_dim:].astype(np.float32).astype(ml_dtypes.bfloat16)
    return codes.reshape(len(x), -1), scales[..., 0].astype(np.float32), rope


def pack(codes, scales, rope, layout="flashmla"):
    """uint8 [T, bytes]."""
    parts = {"flashmla": (codes, scales, rope), "cann": (codes, rope, scales)}[layout]
    return np.concatenate([np.ascontiguousarray(x).view(np.uint8) for x in parts], axis=1)


def dequantise(codes, scales, rope):
    """The float64 keys [T, width] that the results of `quantise` stand for."""
    latent = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64) * scales.repeat(128, axis=1)
    return np.concatenate([latent, rope.astype(np.float64)], axis=1)
