"""How the CPU's bag kernel reads one tile of a table's row, which may be quantised."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.cpu import primitives, rows
from jax_ascend_ops.pallas.backends.cpu.loops import Index
from jax_ascend_ops.pallas.backends.cpu.tiling import ColumnTiles
from jax_ascend_ops.pallas.bag.arithmetic import Packing
from jax_ascend_ops.pallas.compat import pl


class FloatRows(NamedTuple):
    """Rows of floats, which are converted to `dtype`."""

    tiles: ColumnTiles
    dtype: np.dtype

    def prefetch(self, table: jax.Ref, row: Index, tile: Index) -> None:
        rows.prefetch(self.tiles, table, row, tile)

    def load(self, table: jax.Ref, row: Index, tile: Index) -> jax.Array:
        return rows.load(self.tiles, table, row, tile).astype(self.dtype)

    def in_column_order(self, lanes: jax.Array) -> jax.Array:
        return lanes


class PackedRows(NamedTuple):
    """Quantised rows.

    `load` gives the first element of every byte, then the second of every byte, and so on. They are
    pooled in that order, so that the lanes are shuffled once for each bag and not for each row.
    """

    tiles: ColumnTiles
    packing: Packing

    @property
    def _byte_tiles(self) -> ColumnTiles:
        per_byte = self.packing.codes_per_byte
        return ColumnTiles(self.tiles.width // per_byte, self.tiles.columns // per_byte)

    def _trailer(self, table: jax.Ref, row: Index) -> jax.Ref:
        return table.at[row, pl.ds(self._byte_tiles.width, 2 * self.packing.scale_dtype.itemsize)]

    def prefetch(self, table: jax.Ref, row: Index, tile: Index) -> None:
        if self.tiles.count == 1:
            primitives.prefetch(table.at[row])
        else:
            rows.prefetch(self._byte_tiles, table, row, tile)
            primitives.prefetch(self._trailer(table, row))

    def load(self, table: jax.Ref, row: Index, tile: Index) -> jax.Array:
        dtype = self.packing.scale_dtype
        # Loaded apart, each can be broadcast straight from memory.
        scale, bias = (
            lax.bitcast_convert_type(self._trailer(table, row)[pl.ds(at, dtype.itemsize)], dtype)
            for at in (0, dtype.itemsize)
        )
        code_bytes = rows.load(self._byte_tiles, table, row, tile).astype(jnp.int32)
        planes = self.packing.decode(code_bytes, scale.astype("float32"), bias.astype("float32"))
        return lax.concatenate(planes, 0)

    def in_column_order(self, lanes: jax.Array) -> jax.Array:
        return lanes.reshape(self.packing.codes_per_byte, -1).T.reshape(-1)
