"""An example of each epilogue op, written in JAX and in NumPy for the expected value."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core.implementations import IMPLEMENTATIONS
from jax_ascend_ops.fusion.kernels import arithmetic, cpu

_ARITHMETIC_BY_PLATFORM = {"cpu": cpu.ARITHMETIC, "cuda": arithmetic.GPU, "tpu": arithmetic.TPU}


class Example(NamedTuple):
    """Both functions take the product `y` and an epilogue operand `c`."""

    op: str
    in_jax: Callable
    in_numpy: Callable
    variant: str = ""

    @property
    def label(self):
        return f"{self.op} {self.variant}".strip()


def _both(op, function, variant=""):
    """An example that is spelled the same in both: `function(jnp or np, y, c)`."""
    return Example(op, lambda y, c: function(jnp, y, c), lambda y, c: function(np, y, c), variant)


def _unary(op, numpy_name=None):
    return _both(op, lambda xp, y, c: getattr(xp, numpy_name or op)(y))


def _binary(op, numpy_name):
    return _both(op, lambda xp, y, c: getattr(xp, numpy_name)(y, c))


def _saturating_cast(dtype):
    limits = np.iinfo(dtype)
    return Example(
        "Cast",
        lambda y, c: y.astype(dtype),
        lambda y, c: np.nan_to_num(y).clip(limits.min, limits.max).astype(dtype),
        f"to {limits.dtype}",
    )


def _one_minus_square(y, c):
    # Newer versions of JAX have a primitive for this, which the derivative of tanh uses.
    if hasattr(lax, "one_minus_square_p"):
        return lax.one_minus_square_p.bind(y)
    return (1 + y) * (1 - y)


_FOR_FLOATS_AND_INTEGERS = [
    _binary("add", "add"),
    _binary("sub", "subtract"),
    _binary("mul", "multiply"),
    _binary("max", "maximum"),
    _binary("min", "minimum"),
    _binary("lt", "less"),
    _binary("le", "less_equal"),
    _binary("gt", "greater"),
    _binary("ge", "greater_equal"),
    _binary("eq", "equal"),
    _binary("ne", "not_equal"),
    _unary("neg", "negative"),
    _unary("abs"),
    # JAX keeps the sign of a zero, and NumPy does not.
    Example("sign", lambda y, c: jnp.sign(y), lambda y, c: np.where(y == 0, y, np.sign(y))),
    Example(
        "clamp",
        lambda y, c: lax.clamp(c, y, jnp.ones_like(c)),
        lambda y, c: np.minimum(np.maximum(y, c), 1),
    ),
    _both("select_n", lambda xp, y, c: xp.where(y > 1, y, c)),
]

FLOAT_EXAMPLES = [
    *_FOR_FLOATS_AND_INTEGERS,
    _binary("div", "divide"),
    _binary("pow", "power"),
    _unary("is_finite", "isfinite"),
    *map(_unary, ["square", "sqrt", "exp", "exp2", "expm1", "log", "log1p"]),
    *map(_unary, ["tanh", "sin", "cos", "floor", "ceil", "round"]),
    Example(
        "round",
        lambda y, c: lax.round(y),
        lambda y, c: np.copysign(np.floor(abs(y) + 0.5), y),
        "away from zero",
    ),
    Example("rsqrt", lambda y, c: lax.rsqrt(y), lambda y, c: 1 / np.sqrt(y)),
    Example("logistic", lambda y, c: jax.nn.sigmoid(y), lambda y, c: 1 / (1 + np.exp(-y))),
    Example("erf", lambda y, c: lax.erf(y), lambda y, c: np.vectorize(math.erf)(y)),
    Example("erfc", lambda y, c: lax.erfc(y), lambda y, c: np.vectorize(math.erfc)(y)),
    Example("one_minus_square", _one_minus_square, lambda y, c: 1 - y * y),
    _both("integer_pow", lambda xp, y, c: y**5),
    _both("integer_pow", lambda xp, y, c: y**-2, "negative"),
    Example("integer_pow", lambda y, c: lax.integer_pow(y, 0), lambda y, c: np.ones_like(y), "0"),
    _both("select_n", lambda xp, y, c: xp.where(y > 1, y < c, y > c), "of bools"),
    _both("eq", lambda xp, y, c: (y > 1) == (y > c), "of bools"),
    _both("and", lambda xp, y, c: (y > 1) & (y < c)),
    _both("or", lambda xp, y, c: (y > 1) | (y < c)),
    _both("xor", lambda xp, y, c: (y > 1) ^ (y < c)),
    _both("not", lambda xp, y, c: ~(y > 1)),
    _both("and", lambda xp, y, c: (y > 1) & True, "with a constant"),
    _both("or", lambda xp, y, c: ((y > 1) | True) & (y > c), "with a constant"),
    _both("xor", lambda xp, y, c: (y > 1) ^ True, "with a constant"),
    _both("eq", lambda xp, y, c: xp.equal(y > 1, False), "with a constant"),
    _both("Cast", lambda xp, y, c: y.astype(bool), "to bool"),
    _both("Cast", lambda xp, y, c: (y > 1).astype(y.dtype), "from bool"),
    _both("Cast", lambda xp, y, c: y.astype(jnp.bfloat16), "to bfloat16"),
    _saturating_cast(np.int8),
    _saturating_cast(np.int32),
]

INTEGER_EXAMPLES = [
    *_FOR_FLOATS_AND_INTEGERS,
    *(_binary(op, f"bitwise_{op}") for op in ("and", "or", "xor")),
    _unary("not", "invert"),
    _both("Cast", lambda xp, y, c: y.astype(np.float32), "to float32"),
    _both("Cast", lambda xp, y, c: y.astype(np.int8), "to int8"),
]


def example_groups(implementation, dtype, size):
    """The examples that an implementation supports for a dtype, in groups of up to `size`."""
    platform = IMPLEMENTATIONS[implementation].platform
    unsupported = _ARITHMETIC_BY_PLATFORM[platform].unsupported_ops if platform else ()
    examples = FLOAT_EXAMPLES if jnp.issubdtype(dtype, jnp.floating) else INTEGER_EXAMPLES
    examples = [example for example in examples if example.op not in unsupported]
    return [examples[start : start + size] for start in range(0, len(examples), size)]
