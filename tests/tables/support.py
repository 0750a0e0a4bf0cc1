"""Inputs and assertions that the tables' test modules share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.support import assert_matches
from tests.tables import oracle

CLOSE = Tolerance(ulps=2, absolute=2e-5)


class Model(NamedTuple):
    """`tables` has a triple (V, D, dtype) for each."""

    tables: tuple
    feature_table_map: tuple

    def arrays(self):
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape).astype(dtype) for *shape, dtype in self.tables]

    def make(self, **placement):
        return jao.EmbeddingTables.from_arrays(self.arrays(), self.feature_table_map, **placement)

    def batch(self, seed=0, *, samples=4, length=3, lowest=0):
        """A cotangent, indices and offsets. The last three indices are in no bag, and no table."""
        rng, bags = np.random.default_rng(seed), len(self.feature_table_map) * samples
        size = bags * length
        offsets = np.sort(np.append(rng.integers(0, size + 1, bags - 1), [0, size]))
        rows, widths, _ = zip(*(self.tables[t] for t in self.feature_table_map), strict=True)
        indices = rng.integers(lowest, np.repeat(rows, np.diff(offsets[::samples])))
        cotangent = rng.standard_normal((samples, sum(widths)), np.float32)
        return cotangent, np.int32([*indices, 10**6, -7, 0]), np.int32(offsets)

    def gradients(self, *batch, **options):
        return oracle.gradients(self.arrays(), self.feature_table_map, *batch, **options)


# One stack, in which the second table is shared and the third is read by no feature.
ALIKE = Model(((11, 16, "f4"), (30, 16, "f4"), (2, 16, "f4"), (5, 16, "f4")), (1, 0, 3, 1))
# Three stacks whose features interleave, and one that no feature reads.
MIXED = Model(
    ((9, 6, "f4"), (14, 3, jnp.bfloat16), (1, 6, "f4"), (4, 2, "f4"), (7, 9, "f2")), (2, 1, 4, 0, 1)
)


def weights_for(indices):
    return np.linspace(-1, 2, len(indices), dtype=np.float32)


def assert_trained_like(tables, state, trainer, tolerance=CLOSE):
    """Checks every table and every array of state that the oracle knows."""
    assert_matches(tables.to_arrays(), trainer.tables, tolerance)
    assert state.count == trainer.steps
    for number in range(len(trainer.tables)):
        for name, slot in state.of_table(number).items():
            if not name.endswith("correction"):
                expected = trainer.slot(number, name, slot.shape).astype(slot.dtype)
                assert_matches(slot, expected, Tolerance(ulps=16, absolute=tolerance.absolute))


def densify(grad, tables):
    """A `SparseGradient` as NumPy arrays. It checks that no row appears twice."""
    arrays = []
    for number, shape in enumerate(tables.shapes):
        rows, values = jax.device_get(grad.of_table(number))
        is_used = rows < shape[0]
        assert len(set(rows[is_used])) == is_used.sum() and not values[~is_used].any()
        arrays.append(np.zeros(shape, values.dtype))
        arrays[-1][rows[is_used]] = values[is_used]
    return arrays
