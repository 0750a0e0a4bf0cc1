"""The `Operator` record of `tensor_equal`, and its reference.

Its operands have the same shape and dtype.
"""

import jax
import jax.numpy as jnp

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.casts import is_float
from jax_ascend_ops.core.operator import Backend, Operator
from jax_ascend_ops.equality import kernels, xla


def _reference(x: jax.Array, y: jax.Array) -> jax.Array:
    if not is_float(x.dtype):
        return jnp.all(x == y)
    if x.dtype.itemsize == 1:  # float32 tells all the values of an FP8 format apart.
        return jnp.all(x.astype(jnp.float32) == y.astype(jnp.float32))
    # Floats are compared by their bits, because XLA's own comparison treats subnormals as 0.
    x_bits, y_bits = floats.to_bits(x), floats.to_bits(y)
    # Both are tested at once. LLVM would turn the test of one into a float comparison again.
    both_zero = floats.magnitude(x_bits | y_bits, x.dtype) == 0
    return jnp.all(((x_bits == y_bits) & ~jnp.isnan(x)) | both_zero)


TENSOR_EQUAL = Operator(
    name="tensor_equal",
    result_types=lambda x, y: jax.ShapeDtypeStruct((), jnp.bool_),
    reference=_reference,
    xla=Backend(xla.make_tiling, xla.tensor_equal),
    kernels=kernels.KERNELS,
)
