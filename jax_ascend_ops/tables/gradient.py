"""`SparseGradient`: the gradient of `EmbeddingTables`, for only the rows that were read.

Pickles name this module, the class and its fields, and Orbax checkpoints name its arrays. So none
of them can be renamed.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_ascend_ops.bag import operator as bag_operator
from jax_ascend_ops.bag.bags import Bags, by_feature, in_table
from jax_ascend_ops.core import exports, floats, inputs, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import ArrayLike
from jax_ascend_ops.tables import checks, columns, pytrees
from jax_ascend_ops.tables.layout import Layout
from jax_ascend_ops.tables.selection import Batch, Pooling, bags_by_stack

# One stack's part: int32 rows [C], of which none appears twice, and their values [C, D]. An entry
# whose row is outside the stack is unused, and its values mean nothing.
Entries: TypeAlias = tuple[jax.Array, jax.Array]


@pytrees.register(arrays=["_no_arithmetic", "_entries"], by_stack="_entries", static=["_layout"])
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseGradient:
    """The rows that a batch touched, each once, with the sum of what was sent to it.

    `EmbeddingTables.sparse_grad` makes one, and an optimiser's `apply` takes it. `a + b` merges two
    of them, and `grad * c` and `grad / c` scale one. Values are float32, or float64 for such a
    table.

    It is a pytree, whose leaves include row numbers. So arithmetic on every leaf, as by
    `jax.tree.map`, `lax.psum` or Optax, raises a `TypeError` about the dtype `key<fry>`.

    It has room for N rows for each width and dtype of table, and a sum has the room of both terms.
    So it cannot be the carry of a `scan`: let the scan stack the gradients, and then call `sum`.
    """

    # A PRNG key is the one kind of array that JAX moves and stacks, but refuses to compute with.
    # Without it, adding two gradients leaf by leaf would silently train other rows.
    _no_arithmetic: jax.Array
    _entries: tuple[Entries | None, ...]  # None for a stack that no feature reads
    _layout: Layout

    __array_ufunc__ = None  # With this, a NumPy scalar leaves `c * grad` to `__rmul__`.

    def __repr__(self) -> str:
        return f"SparseGradient({self._layout})"

    def __add__(self, other: "SparseGradient") -> "SparseGradient":
        if isinstance(other, int) and other == 0:  # Python's `sum` starts with it.
            return self
        if not isinstance(other, SparseGradient):
            return NotImplemented
        terms = [entries_of(each, self._layout) for each in (self, other)]
        return self._with(_merge(terms, layout=self._layout, request=Request(None)))

    __radd__ = __add__

    def __mul__(self, factor: ArrayLike) -> "SparseGradient":
        return self._with(_scale(self._entries, _check_factor(factor), divide=False))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "SparseGradient":
        return self._with(_scale(self._entries, _check_factor(divisor), divide=True))

    def sum(self, *, implementation: ImplementationName | None = None) -> "SparseGradient":
        """Merges the gradients that `scan` or `vmap` has stacked.

        Args:
            implementation: As for `embedding_bag_sparse_grad`.

        Returns:
            Their sum over all the leading axes.
        """
        request = Request.of(implementation)
        return _of_entries(
            _merge([self._entries], layout=self._layout, request=request), self._layout
        )

    def norm(self) -> jax.Array:
        """The L2 norm over all tables, for clipping.

        Returns:
            A scalar, equal to the norm of the dense gradient. It overflows only if that does.

        Raises:
            ValueError: If several gradients are stacked.
        """
        return _norm(entries_of(self, self._layout), layout=self._layout)

    def of_table(self, table: int) -> tuple[jax.Array, jax.Array]:
        """One table's part, in the form that `embedding_bag_sparse_grad` gives.

        Args:
            table: Its number.

        Returns:
            `(rows, values)`: int32 [C] and [C, D]. Each touched row appears once. The other entries
            have row V and zero values.

        Raises:
            ValueError: If there is no such table, or several gradients are stacked.
        """
        layout, number = self._layout, checks.check_table_number(table, self._layout)
        (stack, first_row), (count, width, dtype, _) = layout.places[number], layout.tables[number]
        if (entries := entries_of(self, layout)[stack]) is None:
            return jnp.zeros(0, jnp.int32), jnp.zeros((0, width), floats.accumulator_dtype(dtype))
        rows = entries[0] - first_row
        is_used = in_table(rows, count)
        return jnp.where(is_used, rows, count), jnp.where(is_used[:, None], entries[1], 0)

    def _with(self, entries: tuple[Entries | None, ...]) -> "SparseGradient":
        return SparseGradient(self._no_arithmetic, entries, self._layout)


def _of_entries(entries: tuple[Entries | None, ...], layout: Layout) -> SparseGradient:
    return SparseGradient(jax.random.key(0, impl="threefry2x32"), entries, layout)


exports.register_pytree(
    SparseGradient,
    version=1,
    to_fields=lambda static: static[0].to_fields(),
    from_fields=lambda fields: (Layout.from_fields(fields),),
)


def entries_of(gradient: object, layout: Layout) -> tuple[Entries | None, ...]:
    """Checks that `gradient` is one gradient of tables with this layout, and returns its arrays."""
    if not isinstance(gradient, SparseGradient):
        raise TypeError(f"grad must come from tables.sparse_grad; got {type(gradient).__name__}")
    if gradient._layout != layout:
        raise ValueError(f"grad is for other tables: {layout.difference(gradient._layout)}")
    for rows, _ in filter(None, gradient._entries):
        if rows.ndim != 1:
            raise ValueError(
                f"grad is a stack of {rows.shape[:-1]} gradients; merge them with grad.sum()"
            )
    return gradient._entries


@functools.partial(jax.jit, static_argnames=("layout", "pooling", "request"))
def sparse_gradient(
    cotangent: jax.Array, batch: Batch, *, layout: Layout, pooling: Pooling, request: Request
) -> SparseGradient:
    def of_stacks(cotangent: jax.Array, batch: Batch) -> tuple[Entries | None, ...]:
        entries: list[Entries | None] = [None] * len(layout.stacks)
        for number, bags in bags_by_stack(batch, layout, pooling, request).items():
            stack = layout.stacks[number]
            part = by_feature(columns.of_stack(cotangent, stack, layout), len(stack.features))
            part = part.astype(floats.accumulator_dtype(stack.format.dtype))
            entries[number] = _sum_by_row(part, bags, stack.format.rows, pooling, request)
        return tuple(entries)

    entries = meshes.with_auto_axes(of_stacks, PartitionSpec(), cotangent, batch)
    return _of_entries(entries, layout)


def _sum_by_row(
    cotangent: jax.Array, bags: Bags, table_rows: int, pooling: Pooling, request: Request
) -> Entries:
    return compute(
        bag_operator.SPARSE_GRADIENT,
        request,
        cotangent,
        bags,
        None,
        table_rows=table_rows,
        mode=pooling.mode,
        padding_idx=pooling.bag_options.padding_idx,
        scale_grad_by_freq=False,
    )


@functools.partial(jax.jit, static_argnames=("layout", "request"))
def _merge(
    terms: Sequence[Sequence[Entries | None]], *, layout: Layout, request: Request
) -> tuple[Entries | None, ...]:
    """A merge is the gradient of bags that each hold one entry's row."""

    def merge_stack(number: int, parts: Sequence[Entries]) -> Entries:
        table = layout.stacks[number].format
        rows = jnp.concatenate([rows.reshape(-1, 1) for rows, _ in parts])
        values = jnp.concatenate([values.reshape(-1, table.width) for _, values in parts])
        return _sum_by_row(values, Bags(rows, None, None), table.rows, Pooling(), request)

    return tuple(
        None
        if parts[0] is None
        else meshes.with_auto_axes(functools.partial(merge_stack, number), PartitionSpec(), parts)
        for number, parts in enumerate(zip(*terms, strict=True))
    )


def _check_factor(factor: object) -> ArrayLike:
    scalar = inputs.as_array("a gradient's factor", factor)
    if scalar.ndim != 0 or jnp.iscomplexobj(scalar):
        raise ValueError(
            f"a gradient's factor must be a real scalar; got {scalar.dtype}{scalar.shape}"
        )
    return scalar if isinstance(scalar, jax.Array) else float(scalar)


@functools.partial(jax.jit, static_argnames="divide")
def _scale(
    entries: Sequence[Entries | None], factor: jax.Array, *, divide: bool
) -> tuple[Entries | None, ...]:
    def scale(rows: jax.Array, values: jax.Array) -> Entries:
        c = jnp.asarray(factor, values.dtype)
        return rows, floats.divide(values, c) if divide else values * c

    return tuple(None if each is None else scale(*each) for each in entries)


@functools.partial(jax.jit, static_argnames="layout")
def _norm(entries: Sequence[Entries | None], *, layout: Layout) -> jax.Array:
    used = [
        jnp.where(in_table(each[0], stack.format.rows)[:, None], each[1], 0)
        for each, stack in zip(entries, layout.stacks, strict=True)
        if each is not None
    ]
    # Squares of float32 overflow from 2^64, where clipping matters most. A power of two that brings
    # the largest value near 1 avoids that, and rounds nothing.
    largest = functools.reduce(jnp.maximum, (jnp.abs(x).max(initial=0) for x in used))
    exponent = jnp.clip(jnp.frexp(jax.lax.stop_gradient(largest))[1], -100, 100)
    unit = jnp.ldexp(jnp.ones_like(largest), exponent)
    return jnp.sqrt(sum(jnp.square(x / unit).sum(1).sum() for x in used)) * unit
