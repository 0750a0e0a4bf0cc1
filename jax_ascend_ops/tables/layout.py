"""Where each table is stored: the static part of `EmbeddingTables`, its gradient and its state.

Pickles name this module, `Layout`, `Table` and their fields, so none of them can be renamed. How
tables are assigned to stacks must not change either, since checkpoints hold only the stacks.
"""

import dataclasses
import functools
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.bag.packing import Packing

# A stack stays under the bag's 2^30 rows, with room to be padded for any number of devices.
MAX_STACK_ROWS = 2**30 - 2**16


class Table(NamedTuple):
    """One table's shape and format. A quantised one has `bits`, and the dtype "uint8"."""

    rows: int
    width: int
    dtype: str
    bits: int | None = None

    def __str__(self) -> str:
        return f"{self.rows} x {self.width} {self.packing or self.dtype}"

    @property
    def packing(self) -> Packing | None:
        return None if self.bits is None else Packing(self.bits)

    @property
    def stored_width(self) -> int:
        """The last extent of its array: D, or the bytes of a quantised row."""
        return self.width if self.packing is None else self.packing.row_bytes(self.width)


class Place(NamedTuple):
    """Where a table starts."""

    stack: int
    first_row: int


class Stack(NamedTuple):
    """Tables that are stored in one array.

    Attributes:
        format: Their common width and dtype, and their rows in all, without any padding.
        tables: Their numbers, from top to bottom.
        features: The features that read them, in ascending order.
    """

    format: Table
    tables: tuple[int, ...]
    features: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The tables, and which of them each feature reads. All else follows from those."""

    tables: tuple[Table, ...]
    feature_table_map: tuple[int, ...]

    def __str__(self) -> str:
        tables = ", ".join(map(str, self.tables[:4])) + ", ..." * (len(self.tables) > 4)
        return f"{len(self.tables)} tables for {self.num_features} features: {tables}"

    @property
    def num_features(self) -> int:
        return len(self.feature_table_map)

    @functools.cached_property
    def places(self) -> tuple[Place, ...]:
        """Each table goes below the last one of its format, or starts a stack if that is full."""
        places: list[Place] = []
        ends: dict[Table, Place] = {}
        stacks = 0
        for table in self.tables:
            kind = table._replace(rows=0)
            place = ends.get(kind)
            if place is None or place.first_row + table.rows > MAX_STACK_ROWS:
                place, stacks = Place(stacks, 0), stacks + 1
            places.append(place)
            ends[kind] = place._replace(first_row=place.first_row + table.rows)
        return tuple(places)

    @functools.cached_property
    def stacks(self) -> tuple[Stack, ...]:
        tables: dict[int, list[int]] = {}
        features: dict[int, list[int]] = {}
        for number, place in enumerate(self.places):
            tables.setdefault(place.stack, []).append(number)
        for feature, number in enumerate(self.feature_table_map):
            features.setdefault(self.places[number].stack, []).append(feature)
        return tuple(
            Stack(
                self.tables[members[0]]._replace(rows=sum(self.tables[t].rows for t in members)),
                tuple(members),
                tuple(features.get(stack, ())),
            )
            for stack, members in tables.items()
        )

    @functools.cached_property
    def feature_rows(self) -> np.ndarray:
        """[F]: how many rows each feature's table has."""
        return np.array([self.tables[t].rows for t in self.feature_table_map])

    @functools.cached_property
    def column_bounds(self) -> np.ndarray:
        """[F + 1]: the first column of each feature in y, and then y's width."""
        return np.cumsum([0, *(self.tables[t].width for t in self.feature_table_map)])

    @property
    def width(self) -> int:
        return int(self.column_bounds[-1])

    @functools.cached_property
    def result_dtype(self) -> np.dtype:
        """The tables' dtype if they share one, and otherwise float32."""
        dtypes = {"float32" if table.bits else table.dtype for table in self.tables}
        return jnp.dtype(dtypes.pop() if len(dtypes) == 1 else "float32")

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells apart layouts that store rows differently. Checkpoints hold it, so it must stay."""
        stored = [
            (table.rows, table.width, table.bits, *place)
            for table, place in zip(self.tables, self.places, strict=True)
        ]
        return f"{zlib.crc32(json.dumps(stored).encode()):08x}"

    def rows_of(self, table: int) -> slice:
        """A table's rows within its stack."""
        first = self.places[table].first_row
        return slice(first, first + self.tables[table].rows)

    def difference(self, other: "Layout") -> str:
        """Says how an unequal layout differs from this one, for an error message."""
        for number, (ours, theirs) in enumerate(zip(self.tables, other.tables, strict=False)):
            if ours != theirs:
                return f"its table {number} is {theirs}, not {ours}"
        if len(self.tables) != len(other.tables):
            return f"it has {len(other.tables)} tables, not {len(self.tables)}"
        return f"its feature_table_map is {other.feature_table_map}, not {self.feature_table_map}"

    def to_fields(self) -> dict[str, Any]:
        """For JSON."""
        return {"tables": self.tables, "feature_table_map": self.feature_table_map}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Layout":
        return cls(tuple(map(Table._make, fields["tables"])), tuple(fields["feature_table_map"]))

    def __getstate__(self) -> dict[str, Any]:
        return self.to_fields()  # A pickle leaves out the cached properties.
