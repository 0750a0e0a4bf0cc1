"""The implementations of `tensor_equal`, for two arrays of one shape and dtype."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.operator import Backend, Operator
from jax_ascend_ops.core.reductions import any_by_rows
from jax_ascend_ops.pallas import tiling as tilings
from jax_ascend_ops.pallas.backends.tpu import tiling as tpu_tiling
from jax_ascend_ops.pallas.search import gpu as gpu_search
from jax_ascend_ops.pallas.search import tiling as search_tiling
from jax_ascend_ops.pallas.search import tpu as tpu_search
from jax_ascend_ops.pallas.search.cpu import no_pair


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _reference(x: jax.Array, y: jax.Array) -> jax.Array:
    if not _is_float(x.dtype):
        return jnp.all(x == y)
    a, b = floats.to_bits(x), floats.to_bits(y)
    # Tested together: LLVM turns the test of one float's bits back into a compare that flushes.
    both_zero = floats.magnitude(a | b, x.dtype) == 0
    return jnp.all(((a == b) & ~jnp.isnan(x)) | both_zero)


def _differs(dtype: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    """Which elements differ, for tiles that hold a `dtype` as it is or as its bits."""
    if x.dtype == jnp.bool_:
        return x != y
    # Kernels have little arithmetic on narrow integers.
    wide = jnp.int64 if x.dtype.itemsize == 8 else jnp.int32
    a, b = floats.to_bits(x).astype(wide), floats.to_bits(y).astype(wide)
    if not _is_float(dtype):
        return a != b
    return ((a != b) & (floats.magnitude(a | b, dtype) != 0)) | floats.is_nan(a, dtype)


@dataclasses.dataclass(frozen=True)
class Spans:
    """Spans of the flat arrays, compared one after the other until one differs."""

    ends: tuple[int, ...]

    def __repr__(self) -> str:
        return f"spans ending at {', '.join(map(str, self.ends))}"


def _plan_xla(device: Device, x: Any, y: Any, *, tile: int = 2**14) -> Spans | None:
    size = math.prod(x.shape)
    # On an accelerator one fused reduction beats branches that wait for the host or a new layout.
    # Spans would also move the elements of split arrays between devices.
    if device.platform != "cpu" or device.partitioned or not is_static(size) or size == 0:
        return None
    ends = tuple(stop for _, stop in tilings.growing_spans(size, tile, growth=8))
    return Spans(ends)


def _xla(spans: Spans | None, x: jax.Array, y: jax.Array) -> jax.Array:
    if spans is None:
        return ~_differs(x.dtype, x, y).any()

    # Static spans, not a loop: dynamic slices cost XLA a third more on equal arrays.
    def span_differs(start: int, stop: int) -> jax.Array:
        def differs(low: int, high: int) -> jax.Array:
            a, b = (side.reshape(-1)[start + low : start + high] for side in (x, y))
            return _differs(x.dtype, a, b)

        return any_by_rows(differs, stop - start)

    found = span_differs(0, spans.ends[0])
    for span in itertools.pairwise(spans.ends):
        found = lax.cond(found, lambda: jnp.bool_(True), functools.partial(span_differs, *span))
    return ~found


def _run_kernel(
    any_pair: Callable[..., jax.Array], tiling: Any, x: jax.Array, y: jax.Array, *, interpret: bool
) -> jax.Array:
    def loadable(side: jax.Array) -> jax.Array:
        if side.dtype == jnp.bool_:
            return side.astype(jnp.int8)
        return floats.to_bits(side) if side.dtype == jnp.float16 else side

    differs = functools.partial(_differs, x.dtype)
    return ~any_pair(differs, tiling, loadable(x), loadable(y), interpret=interpret)


TENSOR_EQUAL = Operator(
    name="tensor_equal",
    result_types=lambda x, y: jax.ShapeDtypeStruct((), jnp.bool_),
    reference=_reference,
    xla=Backend(_plan_xla, _xla),
    kernels={
        "cpu": Backend(
            lambda device, x, y, **knobs: search_tiling.cpu_search(x.size, x.dtype, **knobs),
            lambda tiling, x, y: no_pair(functools.partial(_differs, x.dtype), tiling, x, y),
            search_tiling.CPU_SWEEP,
        ),
        "cuda": Backend(
            lambda device, x, y, **knobs: search_tiling.gpu_search(x.size, x.dtype, **knobs),
            functools.partial(_run_kernel, gpu_search.any_pair),
            search_tiling.GPU_SEARCH_SWEEP,
        ),
        "tpu": Backend(
            lambda device, x, y, **knobs: tpu_tiling.tpu_stream(x.shape, x.dtype, **knobs),
            functools.partial(_run_kernel, tpu_search.any_pair),
            tpu_tiling.TPU_STREAM_SWEEP,
        ),
    },
)
