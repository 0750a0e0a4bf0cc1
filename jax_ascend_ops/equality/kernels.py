"""The elementwise test of `tensor_equal`, and its connection to the `search` kernels in pallas/."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.casts import is_float
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.pallas.backends.tpu import tiling as tpu_tiling
from jax_ascend_ops.pallas.search import cpu, gpu, tpu
from jax_ascend_ops.pallas.search import tiling as search_tiling
from jax_ascend_ops.pallas.tiling import Tiling


def differs(dtype: np.dtype, x: jax.Array, y: jax.Array) -> jax.Array:
    """Which elements differ. `x` and `y` hold values of `dtype`, or their bits as integers."""
    if x.dtype == jnp.bool_:
        return x != y
    # Mosaic supports few operations on integers narrower than 32 bits.
    wide = jnp.int64 if x.dtype.itemsize == 8 else jnp.int32
    a, b = floats.to_bits(x).astype(wide), floats.to_bits(y).astype(wide)
    if not is_float(dtype):
        return a != b
    # Floats differ if their bits do, unless they are +0 and -0. A NaN differs even from itself.
    if dtype.itemsize > 1:
        return ((a != b) & (floats.magnitude(a | b, dtype) != 0)) | floats.is_nan(a, dtype)
    # Each FP8 format has its own NaNs. One without -0 has a single NaN, and no two equal codes.
    codes = np.arange(256, dtype=np.uint8).view(np.int8)
    values = codes.view(dtype).astype(np.float32)
    first_nan = int(codes[np.isnan(values).argmax()])
    if np.count_nonzero(values == 0) < 2:
        return (a != b) | (a == first_nan)
    is_nan = floats.magnitude(a, dtype) >= first_nan
    return ((a != b) & (floats.magnitude(a | b, dtype) != 0)) | is_nan


def _is_fp8(x: jax.Array) -> bool:
    return is_float(x.dtype) and x.dtype.itemsize == 1


def _run_on_cpu(tiling: search_tiling.CpuSearchTiling, x: jax.Array, y: jax.Array) -> jax.Array:
    return cpu.no_pair(functools.partial(differs, x.dtype), tiling, x, y)


def _run_on_accelerator(
    any_pair: Callable[..., jax.Array],
    tiling: Tiling,
    x: jax.Array,
    y: jax.Array,
    *,
    interpret: bool,
) -> jax.Array:
    def loadable(array: jax.Array) -> jax.Array:
        """Mosaic cannot load bool, most FP8, or float16 on a TPU. They are passed as integers."""
        if array.dtype == jnp.bool_:
            return array.astype(jnp.int8)
        return floats.to_bits(array) if array.dtype == jnp.float16 or _is_fp8(array) else array

    predicate = functools.partial(differs, x.dtype)
    return ~any_pair(predicate, tiling, loadable(x), loadable(y), interpret=interpret)


KERNELS = {
    "cpu": Backend(
        lambda device, x, y, **knobs: search_tiling.cpu_search(x.size, x.dtype, **knobs),
        _run_on_cpu,
        search_tiling.CPU_SWEEP,
    ),
    "cuda": Backend(
        lambda device, x, y, **knobs: search_tiling.gpu_search(x.size, x.dtype, **knobs),
        functools.partial(_run_on_accelerator, gpu.any_pair),
        search_tiling.GPU_SWEEP,
    ),
    "tpu": Backend(
        lambda device, x, y, **knobs: tpu_tiling.tpu_stream(x.shape, x.dtype, **knobs),
        functools.partial(_run_on_accelerator, tpu.any_pair),
        tpu_tiling.TPU_STREAM_SWEEP,
    ),
}
