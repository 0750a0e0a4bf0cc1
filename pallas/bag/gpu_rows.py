"""How a thread of the bag's GPU kernel reads its part of a table's row."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.pallas.backends.gpu.lanes import Groups, element_numbers, to_float32, widen
from jax_ascend_ops.pallas.bag.arithmetic import Packing

_TWO_TO_THE_23 = 0x4B000000  # The bits of the float whose lowest bit is worth 1.


@dataclasses.dataclass(frozen=True)
class FloatRows:
    """A thread has one tile, which is one load.

    Attributes:
        part: Which of its row's vectors each thread has.
        zero_if_skipped: As in `load_rows`.
    """

    groups: Groups
    table: jax.Ref
    part: jax.Array
    load_bytes: int
    zero_if_skipped: bool

    @property
    def vector(self) -> int:
        """The elements of a tile."""
        return self.load_bytes // self.table.dtype.itemsize

    @property
    def columns(self) -> list[jax.Array]:
        """The first column of each tile."""
        return [self.part * self.vector]

    def load(self, rows: jax.Array) -> list[jax.Array]:
        how = {"zero_if_skipped": self.zero_if_skipped}
        return [self.groups.load(self.table, rows, self.columns[0], self.vector, **how)]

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
        tiles = [
            self.groups.load(self.table, rows, at, n // 4, dtype=jnp.int32) for at, n in places
        ]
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
        return [self.packing.dequantise(self._codes(word), scale, bias) for word in words]

    def _codes(self, word: jax.Array) -> jax.Array:
        """As float32. A GPU converts bytes at a fraction of the rate at which it subtracts."""
        bits = 32 // self.vector
        codes = (widen(word, self.vector) >> element_numbers(self.vector) * bits) & (2**bits - 1)
        return lax.bitcast_convert_type(codes | _TWO_TO_THE_23, jnp.float32) - 2.0**23
