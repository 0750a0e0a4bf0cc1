"""A use of each epilogue primitive: in JAX, and in NumPy for the expected value."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.fusion import primitives

ARITHMETIC = {"gpu": primitives.GPU, "tpu": primitives.TPU}


def _same(function):
    """For a function that is spelled alike in both."""
    return (lambda y, c: function(jnp, y, c)), (lambda y, c: function(np, y, c))


def _unary(name):
    return _same(lambda xp, y, c: getattr(xp, name)(y))


def _binary(name):
    return _same(lambda xp, y, c: getattr(xp, name)(y, c))


def _saturated(y, dtype):
    limits = np.iinfo(dtype)
    return np.nan_to_num(y).clip(limits.min, limits.max).astype(dtype)


def _one_minus_square(y, c):
    # Newer versions of JAX have a primitive for it, which tanh's derivative uses.
    return (
        lax.one_minus_square_p.bind(y) if hasattr(lax, "one_minus_square_p") else (1 + y) * (1 - y)
    )


# By op, with a suffix for further uses. Each is a function of the product y and an operand c.
FLOAT_USES = {
    "add": _binary("add"),
    "sub": _binary("subtract"),
    "mul": _binary("multiply"),
    "div": _binary("divide"),
    "max": _binary("maximum"),
    "min": _binary("minimum"),
    "pow": _binary("power"),
    "lt": _binary("less"),
    "le": _binary("less_equal"),
    "gt": _binary("greater"),
    "ge": _binary("greater_equal"),
    "eq": _binary("equal"),
    "ne": _binary("not_equal"),
    "neg": _unary("negative"),
    "is_finite": _unary("isfinite"),
    **{
        name: _unary(name)
        for name in [
            "abs",
            "square",
            "sqrt",
            "exp",
            "exp2",
            "expm1",
            "log",
            "log1p",
            "tanh",
            "sin",
            "cos",
            "floor",
            "ceil",
            "round",
        ]
    },
    "round away": (lambda y, c: lax.round(y), lambda y, c: np.copysign(np.floor(abs(y) + 0.5), y)),
    "sign": (lambda y, c: jnp.sign(y), lambda y, c: np.where(y == 0, y, np.sign(y))),  # keeps -0
    "rsqrt": (lambda y, c: lax.rsqrt(y), lambda y, c: 1 / np.sqrt(y)),
    "logistic": (lambda y, c: jax.nn.sigmoid(y), lambda y, c: 1 / (1 + np.exp(-y))),
    "erf": (lambda y, c: lax.erf(y), lambda y, c: np.vectorize(math.erf)(y)),
    "erfc": (lambda y, c: lax.erfc(y), lambda y, c: np.vectorize(math.erfc)(y)),
    "one_minus_square": (_one_minus_square, lambda y, c: 1 - y * y),
    "integer_pow": _same(lambda xp, y, c: y**5),
    "integer_pow negative": _same(lambda xp, y, c: y**-2),
    "integer_pow zero": (lambda y, c: lax.integer_pow(y, 0), lambda y, c: np.ones_like(y)),
    "clamp": (
        lambda y, c: lax.clamp(c, y, jnp.ones_like(c)),
        lambda y, c: np.minimum(np.maximum(y, c), 1),
    ),
    "select_n": _same(lambda xp, y, c: xp.where(y > 1, y, c)),
    "select_n of bools": _same(lambda xp, y, c: xp.where(y > 1, y < c, y > c)),
    "eq of bools": _same(lambda xp, y, c: (y > 1) == (y > c)),
    "and": _same(lambda xp, y, c: (y > 1) & (y < c)),
    "or": _same(lambda xp, y, c: (y > 1) | (y < c)),
    "xor": _same(lambda xp, y, c: (y > 1) ^ (y < c)),
    "not": _same(lambda xp, y, c: ~(y > 1)),
    "and with a constant": _same(lambda xp, y, c: (y > 1) & True),
    "or with a constant": _same(lambda xp, y, c: ((y > 1) | True) & (y > c)),
    "xor with a constant": _same(lambda xp, y, c: (y > 1) ^ True),
    "eq with a constant": _same(lambda xp, y, c: xp.equal(y > 1, False)),
    "Cast to bool": _same(lambda xp, y, c: y.astype(bool)),
    "Cast from bool": _same(lambda xp, y, c: (y > 1).astype(y.dtype)),
    "Cast to bfloat16": _same(lambda xp, y, c: y.astype(jnp.bfloat16)),
    "Cast to int8": (lambda y, c: y.astype(jnp.int8), lambda y, c: _saturated(y, np.int8)),
    "Cast to int32": (lambda y, c: y.astype(jnp.int32), lambda y, c: _saturated(y, np.int32)),
}

# The same on integers, to which y and c are cast first.
INTEGER_USES = {
    **{
        op: FLOAT_USES[op]
        for op in ["add", "sub", "mul", "neg", "abs", "sign", "max", "min", "clamp", "select_n"]
    },
    **{op: FLOAT_USES[op] for op in ["lt", "le", "gt", "ge", "eq", "ne"]},
    **{op: _binary(f"bitwise_{op}") for op in ("and", "or", "xor")},
    "not": _unary("invert"),
    "Cast to float32": _same(lambda xp, y, c: y.astype(np.float32)),
    "Cast to int8": _same(lambda xp, y, c: y.astype(np.int8)),
}


def uses_of(backend, uses):
    return {name: use for name, use in uses.items() if name.split()[0] in ARITHMETIC[backend].ops}


def in_groups(uses, size):
    names = list(uses)
    return [{name: uses[name] for name in names[i : i + size]} for i in range(0, len(names), size)]
