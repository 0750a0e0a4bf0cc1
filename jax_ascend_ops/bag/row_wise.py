"""Operators that reduce each named row to one number: the scales' gradient, and renorm."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.bag import cpu_kernels
from jax_ascend_ops.bag.bags import Bags, classify, take_rows
from jax_ascend_ops.core import floats
from jax_ascend_ops.core.cpu_loops import on_all_threads
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32, take
from jax_ascend_ops.core.inputs import is_empty, is_static
from jax_ascend_ops.core.operator import Backend, Operator


def _plan(device: Device, table: Any, indices: Any, *operands: Any, **others: Any) -> int | None:
    """Positions in one step, on a CPU: it writes gathered rows out before it reduces them."""
    chunk = others.get("chunk", 1024)
    if device.partitioned:  # the steps would gather bags that are split over devices
        return None
    small = is_static(indices.size) and indices.size <= chunk
    return None if device.platform != "cpu" or small or is_empty(*table.shape) else chunk


def _map_rows(
    function: Callable[..., jax.Array],
    chunk: int | None,
    table: jax.Array,
    indices: jax.Array,
    *others: jax.Array,
) -> jax.Array:
    """`function(table[indices] in float32, *others)`: one number for each of the 1-D indices."""
    wide = floats.accumulator_dtype(table.dtype)
    if chunk is None:
        return function(take(table, indices).astype(wide), *others)

    def step(lists: Any) -> jax.Array:
        return function(take_rows(table, lists[0]).astype(wide), *lists[1:])

    size = indices.shape[0]
    steps = size // chunk + 1
    lists = [
        jnp.pad(x, (0, steps * chunk - size)).reshape(steps, chunk) for x in (indices, *others)
    ]
    with on_all_threads():
        results = lax.map(step, lists)
    return lax.dynamic_slice_in_dim(results.reshape(-1), 0, size)


def _scales_gradient(
    chunk: int | None,
    table: jax.Array,
    indices: jax.Array,
    bounds: jax.Array | None,
    cotangent: jax.Array,
    *,
    padding_idx: int | None,
) -> jax.Array:
    """ds[j] = g[bag of j] · table[indices[j]] where j is kept, and 0 elsewhere."""
    flat, owners = indices.reshape(-1), Bags(indices, bounds, None).owners()
    usable = classify(flat, table.shape[0], padding_idx)[0] & (owners >= 0)
    cotangent = cotangent.astype(floats.accumulator_dtype(table.dtype))
    if chunk is None and bounds is None:
        dots = (take(table, indices).astype(cotangent.dtype) * cotangent[:, None]).sum(2).ravel()
    else:
        dots = _map_rows(
            lambda rows, bags: (rows * take(cotangent, bags)).sum(1), chunk, table, flat, owners
        )
    return jnp.where(usable, dots, 0).astype(table.dtype).reshape(indices.shape)


SCALES_GRADIENT = Operator(
    name="embedding_bag_weights_grad",
    result_types=lambda table, indices, *_, **__: jax.ShapeDtypeStruct(indices.shape, table.dtype),
    reference=lambda *operands, **attributes: _scales_gradient(None, *operands, **attributes),
    xla=Backend(_plan, _scales_gradient),
    kernels={"cpu": cpu_kernels.WEIGHTS_GRADIENT},
)


def _shrink_factors(rows: jax.Array, max_norm: jax.Array, norm_type: float) -> jax.Array:
    """max_norm / (norm + 1e-7) for each row whose norm exceeds `max_norm`, else 1."""
    sizes = jnp.abs(rows)
    norms = largest = sizes.max(1, initial=0)
    if norm_type != float("inf"):
        # Scaled by the largest element, so that the powers neither overflow nor vanish.
        unit = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)
        norms = unit * ((sizes / unit[:, None]) ** norm_type).sum(1) ** (1 / norm_type)
    return jnp.where(norms > max_norm, max_norm / (norms + 1e-7), 1)


def _rescale(table: jax.Array, indices: jax.Array, factors: jax.Array) -> jax.Array:
    """The table with each named row times its factor. Other rows keep their bits."""
    rows = jnp.where(indices >= 0, indices, int32(table.shape[0]))
    by_row = jnp.ones(table.shape[0], factors.dtype).at[rows].set(factors, mode="drop")[:, None]
    return jnp.where(by_row == 1, table, (table.astype(by_row.dtype) * by_row).astype(table.dtype))


def _renorm(
    chunk: int | None,
    table: jax.Array,
    indices: jax.Array,
    max_norm: jax.Array,
    *,
    norm_type: float,
) -> jax.Array:
    fixed, max_norm = lax.stop_gradient((table, max_norm))
    factors = _map_rows(lambda r: _shrink_factors(r, max_norm, norm_type), chunk, fixed, indices)
    return _rescale(table, indices, factors)


RENORM = Operator(
    name="embedding_renorm",
    result_types=lambda table, *_, **__: table,
    reference=lambda *operands, **attributes: _renorm(None, *operands, **attributes),
    xla=Backend(_plan, _renorm),
)
