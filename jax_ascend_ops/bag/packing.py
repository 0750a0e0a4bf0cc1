"""The bytes of a quantised table's row: PyTorch's packed codes, then a scale and a bias."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import division, floats
from jax_ascend_ops.core.types import Array, Extent

BITS = (8, 4, 2)
_EPSILON = np.float32(1e-8)  # PyTorch adds it to the range of an 8-bit row before dividing.


@dataclasses.dataclass(frozen=True)
class Packing:
    """One row format. `pallas.bag.arithmetic.Packing` documents what the kernels use."""

    bits: int

    def __repr__(self) -> str:
        return f"{self.bits}-bit"

    @property
    def codes_per_byte(self) -> int:
        return 8 // self.bits

    @property
    def max_code(self) -> int:
        return 2**self.bits - 1

    @property
    def scale_dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.bits == 8 else np.float16)

    def code_bytes(self, row_bytes: Extent) -> Extent:
        return row_bytes - 2 * self.scale_dtype.itemsize

    def row_bytes(self, width: Extent) -> Extent:
        return width // self.codes_per_byte + 2 * self.scale_dtype.itemsize

    def width(self, row_bytes: Extent) -> Extent:
        """How many elements a row of this many bytes holds."""
        return self.code_bytes(row_bytes) * self.codes_per_byte

    def decode(self, code_bytes: jax.Array, scale: jax.Array, bias: jax.Array) -> list[jax.Array]:
        codes = [code_bytes]
        if self.bits < 8:
            codes = [(code_bytes >> shift) & self.max_code for shift in range(0, 8, self.bits)]
        return [self.dequantise(each.astype(jnp.float32), scale, bias) for each in codes]

    def dequantise(self, codes: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        return codes * scale + bias

    def unpack(self, rows: jax.Array) -> jax.Array:
        """uint8 [R, bytes] to float32 [R, D]."""
        count, size = rows.shape[0], self.code_bytes(rows.shape[1])
        trailer = rows[:, size:].reshape(count, 2, self.scale_dtype.itemsize)
        trailer = floats.bitcast(trailer, self.scale_dtype).astype(jnp.float32)
        planes = self.decode(rows[:, :size].astype(jnp.int32), trailer[:, :1], trailer[:, 1:])
        return jnp.stack(planes, 2).reshape(count, self.width(rows.shape[1]))

    def pack(self, xp: ModuleType, rows: Array) -> tuple[Array, Array]:
        """float32 [R, D] to uint8 [R, bytes], in PyTorch's order of operations.

        Args:
            xp: `numpy`, whose float32 arithmetic is exact on every machine, or `jax.numpy`.

        Returns:
            The bytes, and bool [R]: which rows the format can hold. The others read back as NaN.
        """
        divide = np.divide if xp is np else _divide_on_device
        to_float16: Callable[[Any], Array] = (
            _to_float16_on_host if xp is np else floats.round_to_float16
        )
        # Unlike `min` and `max`, these choose between +0 and -0 in the same way on every machine.
        low, high = (
            xp.take_along_axis(rows, find(rows, 1, keepdims=True), 1)
            for find in (xp.argmin, xp.argmax)
        )
        max_code = xp.full_like(low, self.max_code)
        if self.bits == 8:
            bias, scale = low, divide(high - low, max_code)
            factor = divide(max_code, high - low + _EPSILON)
        else:
            bias = to_float16(low)
            scale = to_float16(divide(high - bias, max_code))
            scale = xp.where(scale == 0, np.float32(1), scale)
            factor = divide(xp.ones_like(scale), scale)
        fits = (xp.abs(rows) <= np.finfo(self.scale_dtype).max).all(1, keepdims=True)
        fits &= xp.isfinite(scale)
        codes = xp.clip(xp.rint((rows - bias) * factor), 0, self.max_code)
        codes = xp.where(fits, codes, 0).astype(np.uint8)
        code_bytes = codes[:, :: self.codes_per_byte]
        for k in range(1, self.codes_per_byte):
            code_bytes = code_bytes | codes[:, k :: self.codes_per_byte] << (k * self.bits)
        trailer = xp.where(fits, xp.concatenate([scale, bias], 1), np.float32(np.nan))
        trailer = trailer.astype(self.scale_dtype)
        trailer = trailer.view(np.uint8) if xp is np else floats.bitcast(trailer, np.uint8)
        trailer = trailer.reshape(rows.shape[0], self.row_bytes(0))
        return xp.concatenate([code_bytes, trailer], 1), fits[:, 0]


def _divide_on_device(x: jax.Array, divisor: jax.Array) -> jax.Array:
    # The barrier keeps XLA from turning the quotient into a product with a reciprocal.
    x, divisor = lax.optimization_barrier((x, divisor))
    return lax.platform_dependent(x, divisor, cuda=division.divide_on_gpu, default=lax.div)


def _to_float16_on_host(x: Array) -> Array:
    return x.astype(np.float16).astype(np.float32)


def row_width(table: jax.Array | jax.ShapeDtypeStruct, packing: Packing | None) -> Extent:
    """D, for a table that may be quantised."""
    return table.shape[1] if packing is None else packing.width(table.shape[1])
