"""float32 functions that a kernel compiler lacks or gets wrong, built from ops that it has."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.polynomials import polynomial

# Coefficients, lowest power first. These are a minimax fit of erfc(z)·exp(z²)/t as a polynomial in
# t = 1/(1 + z/2). Its error is at most 4.4e-8 wherever erfc does not underflow.
_ERFC_TERMS = (
    0.28208622,
    0.28237864,
    0.24307914,
    0.20278572,
    -0.026862754,
    0.27841634,
    -0.48750943,
    0.28472644,
    -0.059100397,
)
# Taylor series of f(x)/x: in x for expm1, and in x² for erf and atanh.
_ERF_TERMS = [
    2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(11)
]
_EXPM1_TERMS = [1 / math.factorial(n + 1) for n in range(9)]
_ATANH_TERMS = [1 / (2 * n + 1) for n in range(8)]


def _reciprocal(x: jax.Array) -> jax.Array:
    """1/x for x > 0, to a few ULP. Exact division on a GPU is a call, which spills registers."""
    root = lax.rsqrt(x)
    return root * root


def logistic(x: jax.Array) -> jax.Array:
    """1/(1 + exp(-x)). For x < 0, where the result is tiny, the error is about |x| ULP."""
    return _reciprocal(1 + jnp.exp2(x * -math.log2(math.e)))


def erfc(x: jax.Array) -> jax.Array:
    """Keeps its relative accuracy for large x, where 1 - erf(x) would give 0."""
    t = _reciprocal(1 + 0.5 * jnp.abs(x))
    tail = t * polynomial(t, _ERFC_TERMS) * jnp.exp(-x * x)
    return jnp.where(x < 0, 2 - tail, tail)


def erf(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) < 1, x * polynomial(x * x, _ERF_TERMS), 1 - erfc(x))


def expm1(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) < 0.5, x * polynomial(x, _EXPM1_TERMS), jnp.exp(x) - 1)


def log1p(x: jax.Array) -> jax.Array:
    """Near 0, where 1 + x would lose digits, this uses log(1 + x) = 2·atanh(x / (2 + x))."""
    ratio = x * _reciprocal(2 + x)
    series = 2 * ratio * polynomial(ratio * ratio, _ATANH_TERMS)
    return jnp.where(jnp.abs(x) < 0.5, series, jnp.log(1 + x))


def _round_to_even(x: jax.Array) -> jax.Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def floor(x: jax.Array) -> jax.Array:
    nearest = _round_to_even(x)
    return jnp.where(nearest > x, nearest - 1, nearest)


def ceil(x: jax.Array) -> jax.Array:
    return negate(floor(negate(x)))


def round_(x: jax.Array, *, rounding_method: lax.RoundingMethod) -> jax.Array:
    nearest = _round_to_even(x)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return nearest
    return jnp.where(jnp.abs(x - nearest) == 0.5, x + jnp.where(x < 0, -0.5, 0.5), nearest)


def negate(x: jax.Array) -> jax.Array:
    """Mosaic's own negation computes 0 - x, which gives +0 instead of -0 for x = +0."""
    return x * -1


def sign(x: jax.Array) -> jax.Array:
    """Returns -0 and NaN unchanged, as `lax.sign` does."""
    return jnp.where(x > 0, jnp.ones_like(x), jnp.where(x < 0, jnp.full_like(x, -1), x))


def is_finite(x: jax.Array) -> jax.Array:
    return jnp.abs(x) < np.inf
