"""The primitives that an epilogue may hold, and how each backend computes them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.casts import cast_tile, widen
from jax_ascend_ops.fusion import rewrites
from jax_ascend_ops.fusion.nodes import Node

FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
_INTEGERS = tuple(map(np.dtype, (np.int32, np.int8)))
_BOOL = np.dtype(np.bool_)
DTYPES = (*FLOATS, *_INTEGERS, _BOOL)

# They get no node.
IDENTITIES = ("copy", "name", "stop_gradient")


def _taking(dtypes: tuple[np.dtype, ...], names: str) -> dict[str, tuple[np.dtype, ...]]:
    return dict.fromkeys(names.split(), dtypes)


# For each op that some backend has, the dtypes of its operands. Ops have JAX's names, but for Cast.
OPERAND_DTYPES = {
    **_taking(DTYPES, "Cast select_n eq ne"),
    **_taking((*FLOATS, *_INTEGERS), "add sub mul neg abs sign max min clamp lt le gt ge"),
    **_taking((*_INTEGERS, _BOOL), "and or xor not"),
    **_taking(FLOATS, "div square one_minus_square integer_pow pow sqrt rsqrt"),
    **_taking(FLOATS, "exp exp2 expm1 log log1p tanh logistic erf erfc sin cos"),
    **_taking(FLOATS, "floor ceil round is_finite"),
}


def op_of(primitive_name: str) -> str:
    return {"convert_element_type": "Cast", "add_any": "add"}.get(primitive_name, primitive_name)


def apply_plain(node: Node, *operands: jax.Array) -> jax.Array:
    """The node as JAX computes it."""
    if node.op == "Cast":
        return lax.convert_element_type(operands[0], node.dtype)
    return _bind(node.op, *operands, **node.attributes)


def _bind(op: str, *operands: jax.Array, **params: Any) -> jax.Array:
    return getattr(lax, f"{op}_p").bind(*operands, **params)


def _widen_by_shifting(tile: jax.Array) -> jax.Array:
    """Ahead of an `astype`, a GPU would round to bfloat16 one by one instead of in pairs."""
    if tile.dtype != jnp.bfloat16:
        return widen(tile)
    return floats.from_bits(floats.to_bits(tile).astype(jnp.int32) << 16, jnp.float32)


@dataclasses.dataclass(frozen=True)
class TileArithmetic:
    """One backend's list of epilogue primitives.

    An op works on 32-bit values, and its result is rounded to the node's dtype, as in JAX.

    Attributes:
        lacking: Ops that it does not have.
        lacking_dtypes: And dtypes.
        rewritten: Ops that its compiler lacks or gets wrong, and what stands in for them.
        narrow: Ops that it does on 16-bit floats directly, with the same result.
    """

    lacking: tuple[str, ...]
    rewritten: Mapping[str, Callable[..., jax.Array]]
    narrow: tuple[str, ...] = ()
    widen: Callable[[jax.Array], jax.Array] = widen
    lacking_dtypes: tuple[np.dtype, ...] = ()

    @property
    def ops(self) -> list[str]:
        return [op for op in OPERAND_DTYPES if op not in self.lacking]

    def apply(self, node: Node, *tiles: jax.Array) -> jax.Array:
        if node.op == "Cast":
            return cast_tile(tiles[0], node.dtype)
        if node.op not in self.narrow or node.dtype not in FLOATS:
            tiles = tuple(map(self.widen, tiles))
        params = {key: value for key, value in node.attributes.items() if key != "accuracy"}
        if node.op in self.rewritten:
            return cast_tile(self.rewritten[node.op](*tiles, **params), node.dtype)
        return cast_tile(_bind(node.op, *tiles, **node.attributes), node.dtype)


def _select(which: jax.Array, if_false: jax.Array, if_true: jax.Array) -> jax.Array:
    if if_true.dtype == _BOOL:
        return (which & if_true) | (_not(which) & if_false)
    return lax.select(which, if_true, if_false)


def _compare(compare: Callable[..., jax.Array], *tiles: jax.Array) -> jax.Array:
    return compare(*(cast_tile(x, np.dtype(np.int32)) if x.dtype == _BOOL else x for x in tiles))


# Mosaic GPU fails on a constant tile of bools, which it would need for these two.
def _not(x: jax.Array) -> jax.Array:
    return cast_tile(x, np.dtype(np.int32)) < 1 if x.dtype == _BOOL else ~x


def _xor(x: jax.Array, y: jax.Array) -> jax.Array:
    return _compare(lax.ne, x, y) if x.dtype == _BOOL else x ^ y


def _pick(which: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """Both compilers see a maximum in a `select`, narrow it back to 8 bits, and fail on that."""
    return y ^ jnp.where(which, x ^ y, jnp.zeros_like(x))


def _max(x: jax.Array, y: jax.Array) -> jax.Array:
    return lax.max(x, y) if x.dtype in FLOATS else _pick(x > y, x, y)


def _min(x: jax.Array, y: jax.Array) -> jax.Array:
    return lax.min(x, y) if x.dtype in FLOATS else _pick(x < y, x, y)


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.where(x == x, 1, jnp.ones_like(x))
    half = _integer_pow(x * x, y=y // 2)
    return half * x if y % 2 else half


_REWRITTEN_ON_BOTH: dict[str, Callable[..., jax.Array]] = {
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
    "neg": rewrites.negate,
    "sign": rewrites.sign,
    "erfc": rewrites.erfc,
    "expm1": rewrites.expm1,
    "round": rewrites.round_,
    "is_finite": rewrites.is_finite,
}
GPU = TileArithmetic(
    lacking=("pow",),
    rewritten={
        **_REWRITTEN_ON_BOTH,
        "logistic": rewrites.logistic,
        "erf": rewrites.erf,
        "log1p": rewrites.log1p,
        "floor": rewrites.floor,
        "ceil": rewrites.ceil,
    },
    widen=_widen_by_shifting,
    narrow=("add", "sub", "mul", "max", "min", "select_n"),
)
TPU = TileArithmetic(
    lacking=(), rewritten=_REWRITTEN_ON_BOTH, lacking_dtypes=(np.dtype(np.float16),)
)
