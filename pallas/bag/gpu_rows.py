"""How a thread of the bag's GPU kernel reads its part of a table's row."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.lanes import Groups, to_float32, unpack_codes, widen
from jax_ascend_ops.pallas.bag.arithmetic import Packing
from jax_ascend_ops.pallas.bag.gpu_tiling import GpuBagTiling


@dataclasses.dataclass(frozen=True)
class FloatRows:
    """Each of a thread's tiles is one load. Those of a skipped row are arbitrary.

    Attributes:
        part: Each thread's place among those that share its row.
    """

    groups: Groups
    table: jax.Ref
    part: jax.Array
    tiling: GpuBagTiling

    @property
    def vector(self) -> int:
        """The elements of a tile."""
        return self.tiling.load_bytes // self.table.dtype.itemsize

    @property
    def columns(self) -> list[jax.Array]:
        """The first column of each tile."""
        return [self.part * self.vector + offset for offset in self._offsets]

    @property
    def _offsets(self) -> range:
        return range(0, self.table.shape[1], self.tiling.threads * self.vector)

    def load(self, rows: jax.Array) -> list[jax.Array]:
        where = self.table, rows, self.part * self.vector, self.vector
        return [self.groups.load(*where, zero_if_skipped=False, offset=x) for x in self._offsets]

    def decode(self, loaded: list[jax.Array]) -> list[jax.Array]:
        """The float32 tiles. It is apart from `load`, so that many loads can come first."""
        return [to_float32(tile, interpret=self.groups.interpret) for tile in loaded]


@dataclasses.dataclass(frozen=True)
class PackedRows:
    """`FloatRows` for a quantised table. Each 32-bit word of a thread's load becomes a tile.

    A row's last vector may reach into the scale and bias. Those tiles lie past the last column.
    """

    groups: Groups
    table: jax.Ref
    part: jax.Array
    load_bytes: int
    packing: Packing

    @property
    def vector(self) -> int:
        return 4 * self.packing.codes_per_byte

    @property
    def columns(self) -> list[jax.Array]:
        words = self.load_bytes // 4
        return [(self.part * words + k) * self.vector for k in range(words)]

    def load(self, rows: jax.Array) -> list[jax.Array]:
        """The words of codes, and then those of the scale and bias."""
        trailer = 2 * self.packing.scale_dtype.itemsize
        size = min(trailer, self.load_bytes)
        places = [(self.part * self.load_bytes, self.load_bytes)]
        places += [(self.table.shape[1] + at, size) for at in range(-trailer, 0, size)]
        how = {"dtype": jnp.int32, "zero_if_skipped": False}
        tiles = [self.groups.load(self.table, rows, at, n // 4, **how) for at, n in places]
        return [word for tile in tiles for word in self.groups.elements(tile)]

    def decode(self, loaded: list[jax.Array]) -> list[jax.Array]:
        count, dtype = self.load_bytes // 4, self.packing.scale_dtype
        words, trailer = loaded[:count], loaded[count:]
        if dtype.itemsize == 2:
            trailer = [half.astype(jnp.int16) for half in (trailer[0], trailer[0] >> 16)]
        scale, bias = (
            widen(lax.bitcast_convert_type(x, dtype).astype(jnp.float32), self.vector)
            for x in trailer
        )
        codes = (unpack_codes(x, self.vector, interpret=self.groups.interpret) for x in words)
        return [self.packing.dequantise(each, scale, bias) for each in codes]
