"""How the CPU kernel computes the ops of an epilogue that its compiler lacks."""

import functools

import jax
from jax import lax

from jax_ascend_ops.elewise import trig
from jax_ascend_ops.fusion.kernels import arithmetic, functions


def _sine(quarter_turns: trig.QuarterTurns, x: jax.Array) -> jax.Array:
    """Only a tile with a huge angle pays for the exact range reduction."""
    fast, needs_general = trig.shortcut(quarter_turns)
    return lax.cond(needs_general(x).any(), lambda x: trig.sine(x, quarter_turns), fast, x)


ARITHMETIC = arithmetic.TileArithmetic(
    replacements={
        **{op: arithmetic.GPU.replacements[op] for op in ("integer_pow", "one_minus_square")},
        "square": lambda x: x * x,
        "sign": functions.sign,
        "erf": functions.erf,
        "erfc": functions.erfc,
        "expm1": functions.expm1,
        "log1p": functions.log1p,
        "is_finite": functions.is_finite,
        "sin": functools.partial(_sine, 0),
        "cos": functools.partial(_sine, 1),
    },
    unsupported_ops=("pow",),
)
