"""The elementwise ops that an epilogue may contain, and their dtypes."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

FLOATS: tuple[np.dtype, ...] = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
_INTEGERS: tuple[np.dtype, ...] = tuple(map(np.dtype, (np.int32, np.int8)))
INT32, INT8 = _INTEGERS
_BOOL = np.dtype(np.bool_)
DTYPES = (*FLOATS, *_INTEGERS, _BOOL)

FP8: tuple[np.dtype, ...] = tuple(map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2)))
# For each dtype that a matmul's operands may have, those that its result may have.
PRODUCT_DTYPES = {**dict.fromkeys((*FLOATS, *FP8), FLOATS), INT8: (*_INTEGERS, FLOATS[0])}

# These return their operand unchanged, so they get no node in a graph.
IDENTITY_PRIMITIVES = (primitives.copy_p, primitives.name_p, primitives.stop_gradient_p)


def _ops_on(dtypes: tuple[np.dtype, ...], names: str) -> dict[str, tuple[np.dtype, ...]]:
    return dict.fromkeys(names.split(), dtypes)


# The operand dtypes of each op that at least one kernel supports. An op has the name of its JAX
# primitive, except for Cast, which the partitioner knows by CANN's name.
OPERAND_DTYPES = {
    **_ops_on(DTYPES, "Cast select_n eq ne"),
    **_ops_on((*FLOATS, *_INTEGERS), "add sub mul neg abs sign max min clamp lt le gt ge"),
    **_ops_on((*_INTEGERS, _BOOL), "and or xor not"),
    **_ops_on(FLOATS, "div square one_minus_square integer_pow pow sqrt rsqrt"),
    **_ops_on(FLOATS, "exp exp2 expm1 log log1p tanh logistic erf erfc sin cos"),
    **_ops_on(FLOATS, "floor ceil round is_finite"),
}

_RENAMED = {primitives.convert_element_type_p: "Cast", primitives.add_jaxvals_p: "add"}


def accumulator_dtype(operand_dtype: np.dtype) -> np.dtype:
    """The dtype in which a matmul sums its products."""
    return INT32 if operand_dtype == INT8 else np.dtype(np.float32)


def op_of(primitive: Primitive) -> str:
    """The `Node.op` that stands for a JAX primitive."""
    return _RENAMED.get(primitive, primitive.name)


def primitive_of(op: str) -> Primitive:
    """The JAX primitive of any op but Cast. A node's attributes are its parameters."""
    return getattr(lax, f"{op}_p")
