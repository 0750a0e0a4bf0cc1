"""The operator of each row of the table."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import casts
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.operator import Backend, Operator
from jax_ascend_ops.core.reductions import max_of_rows
from jax_ascend_ops.elewise.quantisers import DynamicQuantiser
from jax_ascend_ops.elewise.table import ROWS, Row
from jax_ascend_ops.pallas.map import cpu as cpu_map
from jax_ascend_ops.pallas.map import gpu as gpu_map
from jax_ascend_ops.pallas.map import tiling as map_tiling
from jax_ascend_ops.pallas.map import tpu as tpu_map
from jax_ascend_ops.pallas.map.arithmetic import Pointwise
from jax_ascend_ops.pallas.row_quantise import cpu as cpu_rows
from jax_ascend_ops.pallas.row_quantise import gpu as gpu_rows
from jax_ascend_ops.pallas.row_quantise import tiling as row_tiling
from jax_ascend_ops.pallas.row_quantise import tpu as tpu_rows


def _shape(operands: Sequence[Any]) -> tuple[Any, ...]:
    return lax.broadcast_shapes(*(operand.shape for operand in operands))


def _broadcast(operands: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.broadcast_to(operand, _shape(operands)) for operand in operands]


def _fold_batch(compute: Any, operands: Any, batched: Sequence[bool], **attributes: Any) -> Any:
    """The batch axis is one more to broadcast along."""
    rank = max(x.ndim - is_batched for x, is_batched in zip(operands, batched, strict=True))
    return compute(
        *(
            jnp.expand_dims(x, range(1, 2 + rank - x.ndim)) if is_batched else x
            for x, is_batched in zip(operands, batched, strict=True)
        )
    )


def _on_tiles(function: Callable[..., Any], dtype: np.dtype, attributes: Any) -> Callable[..., Any]:
    return lambda *tiles: casts.cast_tile(function(*map(casts.widen, tiles), **attributes), dtype)


def _tile_function(row: Row, dtype: np.dtype, attributes: Any) -> Pointwise:
    general, shortcut = _on_tiles(row.tile or row.plain, dtype, attributes), row.shortcut
    if shortcut is not None:
        shortcut = shortcut._replace(function=_on_tiles(shortcut.function, dtype, attributes))
    return Pointwise(general, shortcut)


def _cpu_map_kernel(row: Row) -> Backend:
    def plan(device: Any, x: Any, *, dtype: np.dtype, **knobs: Any) -> Any:
        return map_tiling.cpu_map(x.size, x.dtype, **knobs)

    def run(tiling: Any, x: jax.Array, *, dtype: np.dtype) -> jax.Array:
        return cpu_map.map_tiles(_tile_function(row, dtype, {}), dtype, tiling, x).reshape(x.shape)

    return Backend(plan, run, map_tiling.CPU_SWEEP)


def _map_kernel(
    row: Row,
    tiling_of: Callable[..., Any],
    map_tiles: Callable[..., Any],
    sweep: Any,
    *,
    has_float16: bool,
) -> Backend:
    def plan(device: Any, *operands: Any, dtype: np.dtype, **attributes_and_knobs: Any) -> Any:
        knobs = {name: value for name, value in attributes_and_knobs.items() if name == "tile"}
        return tiling_of(operands, dtype, **knobs)

    def run(
        tiling: Any, *operands: Any, dtype: np.dtype, interpret: bool, **attributes: Any
    ) -> Any:
        stored = dtype if has_float16 or dtype != np.float16 else np.dtype(np.float32)
        function = _tile_function(row, stored, attributes)
        y = map_tiles(function, stored, tiling, *operands, interpret=interpret)
        return y.astype(dtype).reshape(_shape(operands))

    reason_to_avoid = (
        "XLA fuses it with its neighbours, and the kernel has not been measured faster"
    )
    return Backend(plan, run, sweep, reason_to_avoid)


def _pointwise(row: Row) -> Operator:
    """Its attributes are the result's `dtype`, and those of the row's functions."""

    def reference(*operands: jax.Array, dtype: np.dtype, **attributes: Any) -> jax.Array:
        return row.plain(*_broadcast(operands), **attributes).astype(dtype)

    def tuned(*operands: jax.Array, dtype: np.dtype, **attributes: Any) -> jax.Array:
        assert row.tile is not None
        return row.tile(*map(casts.widen, _broadcast(operands)), **attributes).astype(dtype)

    return Operator(
        name=row.name,
        result_types=lambda *operands, dtype, **_: jax.ShapeDtypeStruct(_shape(operands), dtype),
        reference=reference,
        xla=row.xla or Backend.untiled(tuned if row.tile else reference),
        kernels={
            # A CPU kernel wins only where it can branch for each tile, which XLA cannot.
            **({"cpu": _cpu_map_kernel(row)} if row.shortcut else {}),
            "cuda": _map_kernel(
                row, map_tiling.gpu_map, gpu_map.map_tiles, map_tiling.GPU_SWEEP, has_float16=True
            ),
            "tpu": _map_kernel(
                row, map_tiling.tpu_map, tpu_map.map_tiles, map_tiling.TPU_SWEEP, has_float16=False
            ),
        },
        fold_batch=_fold_batch,
    )


def _row_types(x: Any, *, asymmetric: bool) -> tuple[jax.ShapeDtypeStruct, ...]:
    parameter = jax.ShapeDtypeStruct(x.shape[:-1], jnp.float32)
    return jax.ShapeDtypeStruct(x.shape, jnp.int8), *[parameter] * (1 + asymmetric)


def _plan_rows(device: Any, x: Any, **_: Any) -> str:
    in_integers = device.platform == "cpu" and x.dtype.itemsize == 2 and is_static(x.shape[-1])
    return "integer maxima" if in_integers else "float maxima"


def _quantise_rows(form: str, x: jax.Array, *, asymmetric: bool) -> tuple[jax.Array, ...]:
    quantiser = DynamicQuantiser(asymmetric)
    if form == "integer maxima":  # XLA's CPU would store 16-bit rows as float32 to reduce them
        parameters, factors = quantiser.parameters(
            x.dtype, *map(max_of_rows, quantiser.sort_keys(x))
        )
    else:
        parameters, factors = quantiser.plain_parameters(x)
    return quantiser.codes(x, *(factor[..., None] for factor in factors)), *parameters


def _row_kernel(tile: Callable[..., Any], quantise_rows: Callable[..., Any], sweep: Any) -> Backend:
    def run(tiling: Any, x: jax.Array, *, asymmetric: bool, **options: bool) -> Any:
        codes, *parameters = quantise_rows(DynamicQuantiser(asymmetric), tiling, x, **options)
        return codes.reshape(x.shape), *(each.reshape(x.shape[:-1]) for each in parameters)

    return Backend(lambda device, x, asymmetric, **knobs: tile(x, **knobs), run, sweep)


OPERATORS = {name: _pointwise(row) for name, row in ROWS.items() if name != "dynamic_quant"}
OPERATORS["dynamic_quant"] = Operator(
    name="dynamic_quant",
    result_types=_row_types,
    reference=ROWS["dynamic_quant"].plain,
    xla=Backend(_plan_rows, _quantise_rows),
    kernels={
        "cpu": _row_kernel(row_tiling.cpu_rows, cpu_rows.quantise_rows, row_tiling.CPU_SWEEP),
        "cuda": _row_kernel(row_tiling.gpu_rows, gpu_rows.quantise_rows, row_tiling.GPU_SWEEP),
        "tpu": _row_kernel(row_tiling.tpu_rows, tpu_rows.quantise_rows, row_tiling.TPU_SWEEP),
    },
    fold_batch=_fold_batch,
)
