"""How the CPU kernel computes the ops of an epilogue that its compiler lacks."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.elewise import trig
from jax_ascend_ops.fusion.kernels import arithmetic, functions
from jax_ascend_ops.pallas.backends.cpu.functions import power, within
from jax_ascend_ops.pallas.polynomials import polynomial

# A least-squares fit of erf(x) / x on [0, 4], as a ratio of polynomials in x², lowest power first.
_ERF_NUMERATOR = (1.1283791, 0.19313683, 0.05304539, 0.0038654155, 0.00028409538, 1.9889114e-06)
_ERF_DENOMINATOR = (1.0, 0.5044957, 0.11517918, 0.015171103, 0.0011811155, 3.7417874e-05)


def _erf(x: jax.Array) -> jax.Array:
    """A third of the work of `functions.erf`, which avoids the division that a GPU finds slow."""
    x = within(x, 4)
    numerator, denominator = (
        polynomial(x * x, each) for each in (_ERF_NUMERATOR, _ERF_DENOMINATOR)
    )
    return within(x * numerator / denominator, 1)


def _pow(x: jax.Array, y: jax.Array) -> jax.Array:
    """For a constant exponent LLVM keeps only one branch, so a cube costs two multiplications."""
    root = jnp.abs(jnp.where(x == -jnp.inf, x, jnp.sqrt(x)))
    general = jnp.where(y == 0.5, root, power(x, y))
    return jnp.where(y == 2, x * x, jnp.where(y == 3, x * x * x, general))


def _sine(quarter_turns: trig.QuarterTurns, x: jax.Array) -> jax.Array:
    """Only a tile with a huge angle pays for the exact range reduction."""
    fast, needs_general = trig.shortcut(quarter_turns)
    return lax.cond(needs_general(x).any(), lambda x: trig.sine(x, quarter_turns), fast, x)


ARITHMETIC = arithmetic.TileArithmetic(
    replacements={
        **{op: arithmetic.GPU.replacements[op] for op in ("integer_pow", "one_minus_square")},
        "square": lambda x: x * x,
        "pow": _pow,
        "sign": functions.sign,
        "erf": _erf,
        "erfc": functions.erfc,
        "expm1": functions.expm1,
        "log1p": functions.log1p,
        "is_finite": functions.is_finite,
        "sin": functools.partial(_sine, 0),
        "cos": functools.partial(_sine, 1),
    },
)
