"""Loops and index arithmetic for kernel bodies. Every index is an int32, even in 64-bit mode."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.compat import pl
from jax_ascend_ops.pallas.tiling import ceil_div

# An index that is either known while tracing or computed in the kernel.
Index: TypeAlias = int | np.int32 | jax.Array
_STRIP = 32  # Elements that are copied or converted in one vector.
_State = TypeVar("_State")


def _int32(index: Index) -> Any:
    return np.int32(index) if isinstance(index, int) else index


def fold(start: Index, stop: Index, body: Callable[[Any, _State], _State], state: _State) -> _State:
    """`lax.fori_loop`. It is always a `while`, which is quicker to trace than a `scan`."""
    if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
        return body(np.int32(start), state)
    return lax.while_loop(
        lambda carry: carry[0] < stop,
        lambda carry: (carry[0] + 1, body(*carry)),
        (_int32(start), state),
    )[1]


def fold_in_runs(
    start: jax.Array,
    stop: jax.Array,
    body: Callable[[jax.Array, _State], _State],
    between: Callable[[_State], _State],
    run: int,
    state: _State,
) -> _State:
    """`fold`, which also applies `state = between(state)` after each `run` indices but the last."""

    def fold_run(carry: tuple[jax.Array, _State]) -> tuple[jax.Array, _State]:
        first, state = carry
        end = first + lax.min(stop - first, np.int32(run))
        state = fold(first, end, body, state)
        return end, lax.cond(end < stop, between, lambda state: state, state)

    return lax.while_loop(lambda carry: carry[0] < stop, fold_run, (start, state))[1]


def each(start: Index, stop: Index) -> Callable[[Callable[[Any], None]], None]:
    """A decorator that runs its function for each index, like `pl.loop`."""
    return lambda body: fold(start, stop, lambda index, _: body(index), None)


def for_strips(width: int, visit: Callable[[Any], None]) -> None:
    """Calls `visit(a pl.ds)` for strips that cover [0, width) once."""
    if width >= _STRIP:
        each(0, width // _STRIP)(lambda strip: visit(pl.ds(strip * _STRIP, _STRIP)))
    if width % _STRIP:
        visit(pl.ds(width - width % _STRIP, width % _STRIP))


def span(number: jax.Array, size: int, total: Index) -> tuple[jax.Array, jax.Array]:
    """Where piece `number` starts and stops, when `total` is cut into pieces of `size`."""
    start = number * np.int32(size)
    return start, start + lax.min(np.int32(size), total - start)


def count_of(total: int | jax.Array, size: int) -> Any:
    """How many pieces of `size` cover `total`, which is at most 2³¹ - size."""
    if isinstance(total, int):
        return ceil_div(total, size)
    return lax.div(total + (size - 1), np.int32(size))


def tile_start(tile: Index, size: int, total: Index) -> Any:
    """The first element of tile number `tile`.

    The last tile ends at `total` and overlaps its neighbour, so that no load needs a mask.
    """
    start = tile * np.int32(size)
    if isinstance(total, int) and total % size == 0:
        return start
    return lax.min(start, _int32(total - size))


def clamp(index: jax.Array, extent: int) -> jax.Array:
    """`index` if it lies in [0, extent), and otherwise extent - 1."""
    return lax.min(index.astype(jnp.uint32), np.uint32(extent - 1)).astype(jnp.int32)


def lower_bound(count: int, is_reached: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The first index in [0, count) where `is_reached` holds, or `count`, by binary search."""

    def halve(limits: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = limits
        middle = low + ((high - low) >> 1)
        reached = is_reached(middle)
        return lax.select(reached, low, middle + 1), lax.select(reached, middle, high)

    whole: tuple[Any, Any] = (np.int32(0), np.int32(count))
    return lax.while_loop(lambda limits: limits[0] < limits[1], halve, whole)[0]


def advance_while(
    index: jax.Array, count: int, holds: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """The first index from `index` on at which `holds` is false, or `count`."""
    return lax.while_loop(lambda i: (i < count) & holds(clamp(i, count)), lambda i: i + 1, index)
