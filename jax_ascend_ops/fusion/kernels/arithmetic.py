"""How the GPU and TPU kernels compute each op of an epilogue on a tile."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.casts import cast_tile, widen
from jax_ascend_ops.fusion import ops
from jax_ascend_ops.fusion.kernels import functions
from jax_ascend_ops.fusion.nodes import Node
from jax_ascend_ops.pallas.tiling import Declined


@dataclasses.dataclass(frozen=True)
class TileArithmetic:
    """The epilogue ops of one platform.

    An op is computed in 32 bits, and its result is rounded to the node's dtype, as in eager JAX.

    Attributes:
        replacements: Functions for the ops that the platform's compiler lacks or gets wrong.
        native_16_bit_ops: Ops that need no widening, since 16-bit floats give the same result.
        widen: Converts a tile to 32 bits.
    """

    replacements: Mapping[str, Callable[..., jax.Array]]
    unsupported_ops: tuple[str, ...] = ()
    unsupported_dtypes: tuple[np.dtype, ...] = ()
    native_16_bit_ops: tuple[str, ...] = ()
    widen: Callable[[jax.Array], jax.Array] = widen

    def require(self, node: Node) -> None:
        """Raises `Declined` if the platform cannot compute this node of an epilogue."""
        if node.op in self.unsupported_ops:
            raise Declined(f"the epilogue uses {node.op}, which the kernel does not support")
        if node.dtype in self.unsupported_dtypes:
            raise Declined(f"the epilogue uses {node.dtype}, which the kernel does not support")

    def apply(self, node: Node, *tiles: jax.Array) -> jax.Array:
        """Computes an elementwise node from a tile of each of its operands."""
        if node.op == "Cast":
            return cast_tile(tiles[0], node.dtype)
        if node.op not in self.native_16_bit_ops or node.dtype not in ops.FLOATS:
            tiles = tuple(map(self.widen, tiles))
        if node.op in self.replacements:
            # An op that sets `accuracy` is never fused, so that parameter is always None here.
            params = {key: value for key, value in node.attributes.items() if key != "accuracy"}
            result = self.replacements[node.op](*tiles, **params)
        else:
            result = ops.primitive_of(node.op).bind(*tiles, **node.attributes)
        return cast_tile(result, node.dtype)


def _widen_by_shifting(tile: jax.Array) -> jax.Array:
    """Widens bfloat16 with a shift.

    If an `astype` followed the rounding to bfloat16, the GPU's compiler would round one element at
    a time instead of two.
    """
    if tile.dtype != jnp.bfloat16:
        return widen(tile)
    return floats.from_bits(floats.to_bits(tile).astype(jnp.int32) << 16, jnp.float32)


def _is_bool(tile: jax.Array) -> bool:
    return tile.dtype == np.bool_


def _select(condition: jax.Array, if_false: jax.Array, if_true: jax.Array) -> jax.Array:
    if _is_bool(if_true):
        return (condition & if_true) | (_not(condition) & if_false)
    return lax.select(condition, if_true, if_false)


def _compare(compare: Callable[..., jax.Array], *tiles: jax.Array) -> jax.Array:
    """Compares bools as integers."""
    return compare(*(cast_tile(x, np.dtype(np.int32)) if _is_bool(x) else x for x in tiles))


# Mosaic GPU's own `not` and `xor` of bools need a constant tile of bools, which it cannot compile.
def _not(x: jax.Array) -> jax.Array:
    return cast_tile(x, np.dtype(np.int32)) < 1 if _is_bool(x) else ~x


def _xor(x: jax.Array, y: jax.Array) -> jax.Array:
    return _compare(lax.ne, x, y) if _is_bool(x) else x ^ y


def _where_by_xor(condition: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """`where(condition, x, y)` for integers, in a form that compilers do not recognise.

    Both would turn the plain form into a maximum, narrow that back to 8 bits, and then fail on it.
    """
    return y ^ jnp.where(condition, x ^ y, jnp.zeros_like(x))


def _max(x: jax.Array, y: jax.Array) -> jax.Array:
    return lax.max(x, y) if x.dtype in ops.FLOATS else _where_by_xor(x > y, x, y)


def _min(x: jax.Array, y: jax.Array) -> jax.Array:
    return lax.min(x, y) if x.dtype in ops.FLOATS else _where_by_xor(x < y, x, y)


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    """x**y by repeated squaring."""
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.where(x == x, 1, jnp.ones_like(x))
    even_power = _integer_pow(x * x, y=y // 2)
    return even_power * x if y % 2 else even_power


_COMMON_REPLACEMENTS: dict[str, Callable[..., jax.Array]] = {
    "select_n": _select,
    "eq": functools.partial(_compare, lax.eq),
    "ne": functools.partial(_compare, lax.ne),
    "clamp": lambda low, x, high: _min(_max(x, low), high),
    "max": _max,
    "min": _min,
    "not": _not,
    "xor": _xor,
    "integer_pow": _integer_pow,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "neg": functions.negate,
    "sign": functions.sign,
    "erfc": functions.erfc,
    "expm1": functions.expm1,
    "round": functions.round_,
    "is_finite": functions.is_finite,
}
GPU = TileArithmetic(
    replacements={
        **_COMMON_REPLACEMENTS,
        "logistic": functions.logistic,
        "erf": functions.erf,
        "log1p": functions.log1p,
        "floor": functions.floor,
        "ceil": functions.ceil,
    },
    unsupported_ops=("pow",),
    native_16_bit_ops=("add", "sub", "mul", "max", "min", "select_n"),
    widen=_widen_by_shifting,
)
TPU = TileArithmetic(replacements=_COMMON_REPLACEMENTS, unsupported_dtypes=(np.dtype(np.float16),))
