"""The XLA path of `tensor_equal`."""

import dataclasses
import functools
import itertools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.reductions import any_by_rows
from jax_ascend_ops.core.types import ArrayType
from jax_ascend_ops.equality.kernels import differs
from jax_ascend_ops.pallas.tiling import Tiling, growing_spans


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class XlaEqualityTiling(Tiling):
    """How XLA compares the arrays.

    Attributes:
        strategy: "one_reduction" always reads both arrays in full. "early_exit" compares one span
            of the flattened arrays after another, and stops after the first that differs.
        span_ends: For "early_exit", where each span ends.
    """

    strategy: Literal["one_reduction", "early_exit"]
    span_ends: tuple[int, ...] | None = None


def make_tiling(
    device: Device, x: ArrayType, y: ArrayType, *, tile: int = 2**14
) -> XlaEqualityTiling:
    """On a CPU, the first span has `tile` elements, and each ends 8 times as far as the last."""
    size = math.prod(x.shape)
    # On an accelerator, one fused reduction beats branches, which wait for the host or need a new
    # layout. Spans would also move the elements of sharded arrays between devices.
    if device.platform != "cpu" or device.partitioned or not is_static(size) or size == 0:
        return XlaEqualityTiling(strategy="one_reduction")
    ends = tuple(stop for _, stop in growing_spans(size, tile, growth=8))
    return XlaEqualityTiling(strategy="early_exit", span_ends=ends)


def tensor_equal(tiling: XlaEqualityTiling, x: jax.Array, y: jax.Array) -> jax.Array:
    if tiling.strategy == "one_reduction":
        return ~differs(x.dtype, x, y).any()

    def span_differs(start: int, stop: int) -> jax.Array:
        def flags(low: int, high: int) -> jax.Array:
            a, b = (each.reshape(-1)[start + low : start + high] for each in (x, y))
            return differs(x.dtype, a, b)

        return any_by_rows(flags, stop - start)

    # The spans are unrolled. A loop would need dynamic slices, which cost XLA a third more when
    # the arrays are equal.
    assert tiling.span_ends is not None
    found = span_differs(0, tiling.span_ends[0])
    for span in itertools.pairwise(tiling.span_ends):
        found = lax.cond(found, lambda: jnp.bool_(True), functools.partial(span_differs, *span))
    return ~found
