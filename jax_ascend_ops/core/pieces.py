"""A loop over a batch of queries, a piece at a time, so that temporaries stay bounded."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.cpu_loops import threaded_loop
from jax_ascend_ops.core.indexing import int32, iota
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.types import Extent, PyTree, Shape

_Carry = TypeVar("_Carry")
_Results = TypeVar("_Results")


class Pieces(NamedTuple):
    """Cuts arrays [B, Sq, ...] into pieces [B / stride, queries, ...].

    A piece takes every `stride`-th sequence and not a run of them, so that a batch which is split
    over devices stays split. The last run of queries overlaps the one before it.
    """

    stride: int
    queries: Extent

    @classmethod
    def within(
        cls,
        budget: int,
        batch: Extent,
        queries: Extent,
        *,
        per_query: Extent,
        per_sequence: Extent = 0,
        devices: int = 1,
    ) -> "Pieces":
        """The fewest pieces that each cost at most `budget`, or else hold one query.

        A piece costs `per_sequence` for each of its sequences, and `per_query` for each query.
        Where the batch may be split over `devices`, a piece has the same number of sequences for
        each of them, even if it then costs more.
        """
        least = per_sequence + per_query
        stride = 1
        if is_static(batch, least) and batch * least > budget:
            share = batch // math.gcd(batch, devices)
            stride = _least_divisor_from(min(-(-batch * least // budget), share), share)
        sequences = batch // stride
        most = (budget - sequences * per_sequence) // jax.core.max_dim(sequences * per_query, 1)
        size = jax.core.min_dim(queries, jax.core.max_dim(most, 1))
        if is_static(size, queries) and size:
            size = -(-queries // -(-queries // size))  # Even sizes leave the least overlap.
        return cls(stride, size)


def device_count(x: jax.Array) -> int:
    """Over how many devices XLA may split `x`, as far as its type shows."""
    mesh = jax.typeof(x).sharding.mesh
    return math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def _least_divisor_from(least: int, number: int) -> int:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return min(n for n in (*small, *(number // n for n in small)) if n >= least)


class Piece(NamedTuple):
    """What one step of `scan_pieces` works on.

    Attributes:
        by_query: The arrays [B, Sq, ...], cut to [B / stride, queries, ...].
        by_sequence: The arrays [B, ...], cut to [B / stride, ...].
        is_new: bool [queries], False for a query that the piece before also held.
    """

    by_query: PyTree
    by_sequence: PyTree
    is_new: jax.Array


def widens_bfloat16_slices(platform: str) -> bool:
    """Whether XLA converts a whole bfloat16 array to float32 to read or write a slice of it."""
    return platform == "cpu" and jax.__version_info__ < (0, 11, 2)


def scan_pieces(
    pieces: Pieces,
    body: Callable[[_Carry, Piece], tuple[_Carry, _Results]],
    carry: _Carry,
    results: _Results,
    by_query: PyTree,
    by_sequence: PyTree = (),
    *,
    bfloat16_as_bits: bool = False,
) -> tuple[_Carry, _Results]:
    """Runs `carry, part = body(carry, piece)` for each piece, and joins the parts into `results`.

    `results` holds arrays [B, Sq, ...], of which every element is overwritten.

    Args:
        bfloat16_as_bits: Whether to cut and join bfloat16 as integers, as is needed where
            `widens_bfloat16_slices`. Such a loop has no derivative.
    """
    (batch, queries), (stride, size) = jax.tree.leaves(by_query)[0].shape[:2], pieces
    if stride == 1 and size == queries:
        return body(carry, Piece(by_query, by_sequence, jnp.ones(queries, bool)))

    # jax 0.10 would copy an array to insert an axis of extent 1.
    phases = (stride,) if stride > 1 else ()

    def fold(x: jax.Array) -> jax.Array:
        return x.reshape(batch // stride, *phases, *x.shape[1:])

    def with_one_phase(shape: Shape) -> Shape:
        return shape[0], *[1] * len(phases), *shape[1:]

    def to_bits(x: jax.Array) -> jax.Array:
        return floats.to_bits(x) if bfloat16_as_bits and x.dtype == jnp.bfloat16 else x

    def unfold(whole: jax.Array, like: jax.Array) -> jax.Array:
        return whole.reshape(like.shape).view(like.dtype)

    by_query, by_sequence = jax.tree.map(fold, (by_query, by_sequence))
    wholes = jax.tree.map(lambda x: fold(to_bits(x)), results)
    runs = (queries + size - 1) // size

    def step(number: jax.Array, state: tuple[_Carry, _Results]) -> tuple[_Carry, _Results]:
        phase, start = lax.div(number, int32(runs)), lax.rem(number, int32(runs)) * int32(size)
        first = jnp.minimum(start, int32(queries - size))

        def corner(x: jax.Array) -> list[jax.Array]:
            leading = [int32(0), *[phase] * len(phases), first]
            return leading + [int32(0)] * (x.ndim - len(leading))

        def cut(x: jax.Array) -> jax.Array:
            at, shape = corner(x), (x.shape[0], size, *x.shape[2 + len(phases) :])
            if bfloat16_as_bits:  # The barrier keeps the bitcast in the loop, as in `take_rows`.
                x, at = lax.optimization_barrier((x, at))
            part = lax.dynamic_slice(to_bits(x), at, with_one_phase(shape))
            return part.reshape(shape).view(x.dtype)

        def paste(whole: jax.Array, part: jax.Array) -> jax.Array:
            part = to_bits(part).reshape(with_one_phase(part.shape))
            return lax.dynamic_update_slice(whole, part, corner(whole))

        def of_phase(x: jax.Array) -> jax.Array:
            return lax.dynamic_index_in_dim(x, phase, 1, keepdims=False) if phases else x

        piece = Piece(
            jax.tree.map(cut, by_query),
            jax.tree.map(of_phase, by_sequence),
            first + iota(size) >= start,
        )
        carry, parts = body(state[0], piece)
        return carry, jax.tree.map(paste, state[1], parts)

    carry, wholes = threaded_loop(stride * runs, step, (carry, wholes))
    return carry, jax.tree.map(unfold, wholes, results)
