"""The per-sample weights' gradient and `embedding_renorm` in XLA.

Both reduce each indexed row to one number: a dot product, or a norm.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag.bags import Bags, is_pooled
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.cpu_loops import on_all_threads
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, take, take_rows
from jax_ascend_ops.core.inputs import is_empty, is_static
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.types import ArrayType, Extent

_CHUNK = 1024


@dataclasses.dataclass(frozen=True)
class XlaRowTiling:
    """How many rows are gathered at a time.

    Attributes:
        strategy: "whole" gathers all rows at once. "chunked" loops, because on a CPU XLA writes the
            gathered rows to memory before it reduces them.
        chunk: How many rows one step of "chunked" gathers.
    """

    strategy: Literal["whole", "chunked"]
    chunk: int = 0

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items() if value)


def _make_tiling(device: Device, table: ArrayType, positions: Extent, chunk: int) -> XlaRowTiling:
    fits_one_chunk = is_static(positions) and positions <= chunk
    # In a partitioned program, the loop would make XLA gather indices that are sharded.
    if device.platform != "cpu" or device.partitioned or fits_one_chunk or is_empty(*table.shape):
        return XlaRowTiling("whole")
    return XlaRowTiling("chunked", chunk)


def _map_rows(
    function: Callable[..., jax.Array],
    tiling: XlaRowTiling,
    table: jax.Array,
    indices: jax.Array,
    *per_index: jax.Array,
) -> jax.Array:
    """`function(table[indices] in float32, *per_index)`. All arrays but the table are [N]."""
    dtype, chunk = floats.accumulator_dtype(table.dtype), tiling.chunk
    if tiling.strategy == "whole":
        return function(take(table, indices).astype(dtype), *per_index)

    def one_chunk(chunks: Sequence[jax.Array]) -> jax.Array:
        indices, *per_index = chunks
        return function(take_rows(table, indices).astype(dtype), *per_index)

    size = indices.shape[0]
    steps = size // chunk + 1
    chunked = [
        jnp.pad(x, (0, steps * chunk - size)).reshape(steps, chunk) for x in (indices, *per_index)
    ]
    with on_all_threads():
        results = lax.map(one_chunk, chunked)
    return lax.dynamic_slice_in_dim(results.reshape(steps * chunk, *results.shape[2:]), 0, size)


def _weights_gradient_tiling(
    device: Device,
    table: ArrayType,
    bags: Bags,
    cotangent: ArrayType,
    *,
    chunk: int = _CHUNK,
    **_: object,
) -> XlaRowTiling:
    return _make_tiling(device, table, bags.indices.size, chunk)


def _weights_gradient(
    tiling: XlaRowTiling,
    table: jax.Array,
    bags: Bags,
    cotangent: jax.Array,
    *,
    padding_idx: int | None,
) -> jax.Array:
    """cotangent[bag of j] · table[indices[j]] for each pooled position j, and 0 for the others."""
    indices, segment_ids = bags.indices.reshape(-1), bags.segment_ids()
    pooled = is_pooled(indices, table.shape[0], padding_idx) & (segment_ids >= 0)
    dtype, cotangent = cotangent.dtype, cotangent.astype(floats.accumulator_dtype(table.dtype))

    def dot_with_cotangent(rows: jax.Array, segment_ids: jax.Array) -> jax.Array:
        return (rows * take(cotangent, segment_ids)).sum(1)

    if tiling.strategy == "whole" and bags.bounds is None:  # Sharded 2-D bags stay sharded.
        rows = take(table, bags.indices).astype(cotangent.dtype)
        dots = (rows * cotangent[:, None]).sum(2).ravel()
    else:
        dots = _map_rows(dot_with_cotangent, tiling, table, indices, segment_ids)
    return jnp.where(pooled, dots, 0).astype(dtype).reshape(bags.indices.shape)


def _renorm_tiling(
    device: Device,
    table: ArrayType,
    indices: ArrayType,
    max_norm: ArrayType,
    *,
    norm_type: float,
    chunk: int = _CHUNK,
) -> XlaRowTiling:
    return _make_tiling(device, table, indices.size, chunk)


def _renorm(
    tiling: XlaRowTiling,
    table: jax.Array,
    indices: jax.Array,
    max_norm: jax.Array,
    *,
    norm_type: float,
) -> jax.Array:
    """Each row that shrinks is multiplied by two factors, since their product may underflow."""

    def shrink_factors(rows: jax.Array) -> jax.Array:
        """[rows, 2]: a power of two, and the rest of the factor. Both are 1 for other rows."""
        magnitudes = jnp.abs(rows)
        largest = magnitudes.max(1, initial=0)
        unit = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)
        power = _reciprocal_power_of_two(jnp.maximum(unit, 1))
        norms = largest * power
        if norm_type != float("inf"):
            # Dividing by the largest element keeps the powers from overflowing or underflowing.
            unit *= power
            ratios = magnitudes * power[:, None] / unit[:, None]
            norms = unit * (ratios**norm_type).sum(1) ** (1 / norm_type)
        factors = jnp.stack([power, max_norm / (norms + 1e-7 * power)], 1)
        return jnp.where((norms > max_norm * power)[:, None], factors, 1)

    factors = _map_rows(shrink_factors, tiling, table, indices)
    rows = jnp.where(indices >= 0, indices, int32(table.shape[0]))
    by_row = jnp.ones((table.shape[0], 2), factors.dtype).at[rows].set(factors, mode="drop")
    power, rest = by_row[:, :1], by_row[:, 1:]
    shrunk = (table.astype(by_row.dtype) * power * rest).astype(table.dtype)
    # The other rows are copied, because multiplying would flush their subnormals.
    return jnp.where((power == 1) & (rest == 1), table, shrunk)


def _reciprocal_power_of_two(x: jax.Array) -> jax.Array:
    """The power of two that brings a finite x of 1 or more into [1, 2), or [2, 4) at the top."""
    limits = jnp.finfo(x.dtype)
    exponent = jnp.maximum(2 * (limits.maxexp - 1) - (floats.to_bits(x) >> limits.nmant), 1)
    return floats.from_bits(exponent << limits.nmant, x.dtype)


WEIGHTS_GRADIENT = Backend(_weights_gradient_tiling, _weights_gradient)
RENORM = Backend(_renorm_tiling, _renorm)
