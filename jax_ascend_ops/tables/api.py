"""`EmbeddingTables`.

Pickles name this module, the class and its fields, and Orbax checkpoints name its arrays. So none
of them can be renamed.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_ascend_ops.bag.quantized import QuantizedTable
from jax_ascend_ops.core import exports, meshes
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.infer_shapes import register_shape_rule
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import ArrayLike
from jax_ascend_ops.tables import checks, pytrees, storage
from jax_ascend_ops.tables.gradient import SparseGradient, sparse_gradient
from jax_ascend_ops.tables.layout import Layout
from jax_ascend_ops.tables.lookup import lookup
from jax_ascend_ops.tables.sharding import Axes, with_devices

register_shape_rule("embedding_tables", checks.lookup_shapes)


@pytrees.register(arrays=["_stacks"], by_stack="_stacks", static=["_layout", "_row_axes"])
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EmbeddingTables:
    """A model's embedding tables, which are all looked up in one call.

    Make them with `from_arrays`, and train them with an optimiser from `jao.optim`. Tables of one
    width and dtype share an array, so compile time follows the number of those, and not of tables.
    It is a pytree, so it passes through `jit`, `grad`, `scan`, donation, `jax.export`, pickle and
    Orbax.
    """

    _stacks: tuple[jax.Array, ...]
    _layout: Layout
    _row_axes: Axes

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Each table's (V, D)."""
        return tuple((table.rows, table.width) for table in self._layout.tables)

    @property
    def feature_table_map(self) -> tuple[int, ...]:
        """The table that each feature reads."""
        return self._layout.feature_table_map

    @property
    def nbytes(self) -> int:
        """The bytes that all the tables take."""
        return sum(stack.size * stack.dtype.itemsize for stack in self._stacks)

    def __repr__(self) -> str:
        split = f"; rows split over {self._row_axes}" if self._row_axes else ""
        return f"EmbeddingTables({self._layout}{split})"

    @classmethod
    def from_arrays(
        cls,
        tables: Sequence[ArrayLike | QuantizedTable],
        feature_table_map: Sequence[int] | None = None,
        *,
        mesh: Mesh | None = None,
        axis_name: str | tuple[str, ...] | None = None,
    ) -> "EmbeddingTables":
        """Copies the tables.

        Args:
            tables: Each is [V, D] in float32, float16, bfloat16 or float64, or a `QuantizedTable`.
                Their sizes, widths and dtypes may all differ.
            feature_table_map: The table that each feature reads. Features may share one. By
                default, feature f reads table f.
            mesh, axis_name: Give both to split the rows over that axis, or those axes, of the mesh.
                Lookups and steps then never gather the tables or their optimiser's state. Any
                number of rows will do. From NumPy arrays, each process reads only its own rows.

        Returns:
            The tables.

        Raises:
            TypeError, ValueError: For a wrong dtype or shape, a feature without a table, or an axis
                that is not in the mesh.
        """
        arrays, layout = checks.check_tables(tables, feature_table_map)
        axes: Axes = ()
        sharding = None
        if mesh is not None or axis_name is not None:
            if not isinstance(mesh, Mesh):
                raise TypeError(f"mesh must be a jax.sharding.Mesh; got {type(mesh).__name__}")
            axes = meshes.check_axes(mesh, axis_name)
            sharding = NamedSharding(mesh, PartitionSpec(axes))
        return cls(storage.stack_tables(arrays, layout, sharding), layout, axes)

    def to_arrays(self) -> list[jax.Array | QuantizedTable]:
        """Copies the tables out. On a mesh this gathers them, so checkpoint the pytree instead.

        Returns:
            Each table, as `from_arrays` takes it.
        """
        arrays = storage.unstack_tables(stacks_of(self), layout=self._layout)
        return [
            array if table.bits is None else QuantizedTable(array, table.bits)
            for array, table in zip(arrays, self._layout.tables, strict=True)
        ]

    def lookup(
        self,
        indices: ArrayLike,
        offsets: ArrayLike,
        *,
        mode: Literal["sum", "mean"] = "sum",
        per_sample_weights: ArrayLike | None = None,
        skip_negative: bool = False,
        implementation: ImplementationName | None = None,
    ) -> jax.Array:
        """Pools B bags for each of the F features, as FBGEMM's table batched embeddings do.

        Bag b of feature f is `indices[offsets[f · B + b] : offsets[f · B + b + 1]]`. Sums
        accumulate in float32 and are rounded once, and an empty bag gives 0.

        Args:
            indices: Integers [N], ordered by feature and then by sample. Each counts within its own
                table. Those after the last offset are ignored; see `pad_bags`.
            offsets: Integers [F · B + 1].
            mode: "sum" or "mean".
            per_sample_weights: A factor for each index, [N]. Only allowed in sum mode.
            skip_negative: Whether a negative index is padding, instead of an error.
            implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...

        Returns:
            [B, Σ D], the features side by side, in the tables' dtype if they share one, and
            otherwise float32. `jax.grad` gives dense tables. A traced index that is outside its own
            table makes its bag NaN.

        Raises:
            TypeError, ValueError: For a wrong dtype, shape or attribute, or for indices or offsets
                whose values are known and invalid.
        """
        batch, pooling = checks.check_batch(
            self._layout,
            indices,
            offsets,
            per_sample_weights,
            mode=mode,
            skip_negative=skip_negative,
        )
        return lookup(
            stacks_of(self),
            batch,
            layout=self._layout,
            row_axes=self._row_axes,
            pooling=pooling,
            request=Request.of(implementation),
        )

    def sparse_grad(
        self,
        cotangent: ArrayLike,
        indices: ArrayLike,
        offsets: ArrayLike,
        *,
        mode: Literal["sum", "mean"] = "sum",
        per_sample_weights: ArrayLike | None = None,
        skip_negative: bool = False,
        implementation: ImplementationName | None = None,
    ) -> SparseGradient:
        """The gradient of `lookup` with respect to the tables, for only the rows that it reads.

        Use it to accumulate or clip before an optimiser's `apply`; otherwise its `step` is faster.
        All arguments after `cotangent` are those of `lookup`.

        Args:
            cotangent: [B, Σ D], the gradient of the loss with respect to y.

        Returns:
            A `SparseGradient`. A traced index that is outside its own table adds nothing to it.

        Raises:
            TypeError, ValueError: As `lookup` does, for a `cotangent` that is not a float array
                with the shape of y, or if a table is quantised.
        """
        layout = self._layout
        checks.check_trainable(layout)
        batch, pooling = checks.check_batch(
            layout, indices, offsets, per_sample_weights, mode=mode, skip_negative=skip_negative
        )
        cotangent = checks.check_cotangent(cotangent, batch, layout)
        request = Request.of(implementation)
        return sparse_gradient(cotangent, batch, layout=layout, pooling=pooling, request=request)


exports.register_pytree(
    EmbeddingTables,
    version=1,
    to_fields=lambda static: {**static[0].to_fields(), "row_axes": static[1]},
    from_fields=lambda fields: (Layout.from_fields(fields), tuple(fields["row_axes"])),
)


def stacks_of(tables: object) -> tuple[jax.Array, ...]:
    """The checked arrays of the argument `tables`."""
    if not isinstance(tables, EmbeddingTables):
        raise TypeError(
            f"tables must be EmbeddingTables; got {type(tables).__name__}. Make them with "
            "EmbeddingTables.from_arrays"
        )
    checks.check_stacks(tables._stacks, tables._layout)
    return tuple(map(with_devices, tables._stacks)) if tables._row_axes else tables._stacks
