"""Problems for the Hopper matmul kernel, which is called directly, and their exact results."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core.casts import cast_tile
from jax_ascend_ops.pallas.matmul import gpu
from jax_ascend_ops.pallas.matmul.tiling import MatmulProblem, gpu_matmul
from tests.support import spec

BF16, INT8, E4M3, E5M2 = jnp.bfloat16, np.int8, jnp.float8_e4m3fn, jnp.float8_e5m2


@dataclasses.dataclass(frozen=True)
class Form:
    """`max(x1 @ x2 * column * row + matrix, -5)`, less twice the second product if it has one.

    Attributes:
        layout: The last axis of x1 and that of x2.
        columns: Where each product starts in a packed weight, or zeros for separate weights.
        matrix: The dtype of the matrix that the epilogue adds, or None.
    """

    m: int
    n: int
    k: int
    dtype: type = BF16
    layout: str = "kk"
    columns: tuple = (0,)
    batch: tuple = ()
    matrix: type | None = None
    results: tuple = (np.float32,)

    def __str__(self):
        dtype, matrix = np.dtype(self.dtype), self.matrix and np.dtype(self.matrix)
        parts = (*self.batch, self.m, self.n, self.k), dtype, self.layout, self.columns, matrix
        return "-".join(map(str, parts)).replace(" ", "")

    @property
    def problem(self):
        ones = (1,) * len(self.batch)
        operands = [spec((*self.batch, self.m, 1)), spec((*ones, 1, self.n), BF16)]
        if self.matrix:
            operands.append(spec((*self.batch, self.m, self.n), self.matrix))
        return MatmulProblem(
            batch=self.batch,
            x1_batch=self.batch,
            x2_batch=ones,
            m=self.m,
            n=self.n,
            k=self.k,
            dtype=np.dtype(self.dtype),
            transpose_x1=self.layout[0] != "k",
            transpose_x2=self.layout[1] == "k",
            full_precision=False,
            epilogue_operands=tuple(operands),
            result_dtypes=tuple(map(np.dtype, self.results)),
            x2_columns=self.columns,
            x2_width=max(self.columns) + self.n,
        )

    @property
    def specs(self):
        """x1, a list of the distinct weights, and a list of the epilogue's operands."""
        problem, weights = self.problem, 1 if any(self.columns) else len(self.columns)
        x2s = [spec(problem.x2_shape, self.dtype)] * weights
        return spec(problem.x1_shape, self.dtype), x2s, list(problem.epilogue_operands)

    def tiling(self, **knobs):
        return gpu_matmul(self.problem, 132, **knobs)

    def kernel(self, epilogue=None, *, interpret, **knobs):
        problem = self.problem

        def stored(sums, *operands):
            y = _formula(jnp, *([cast_tile(x, np.float32) for x in xs] for xs in (sums, operands)))
            return [cast_tile(y, dtype) for dtype in problem.result_dtypes]

        call = functools.partial(gpu.matmul, epilogue or stored, problem, self.tiling(**knobs))
        return lambda x1, x2s, operands: call(
            x1, self._for_each_product(x2s), operands, interpret=interpret
        )

    def inputs(self):
        """Small integers, with which every sum is exact, in the 14 bits of FP8's sums too."""
        rng, (x1, x2s, operands) = np.random.default_rng(0), self.specs

        def draw(x):
            return rng.integers(-3, 4, x.shape).astype(x.dtype)

        return draw(x1), list(map(draw, x2s)), list(map(draw, operands))

    def expected(self, x1, x2s, operands):
        x1, x2s, operands = jax.tree.map(lambda x: x.astype(np.float64), (x1, x2s, operands))
        x1 = x1 if self.layout[0] == "k" else x1.swapaxes(-1, -2)
        x2s = [x.swapaxes(-1, -2) if self.layout[1] == "k" else x for x in x2s]
        sums = [
            x1 @ x2[..., start : start + self.n]
            for x2, start in zip(self._for_each_product(x2s), self.columns, strict=True)
        ]
        y = _formula(np, sums, operands).reshape(-1, self.m, self.n)
        return [(y.clip(-128, 127) if dtype == INT8 else y).astype(dtype) for dtype in self.results]

    def _for_each_product(self, x2s):
        return x2s * len(self.columns) if any(self.columns) else x2s


def _formula(xp, sums, operands):
    column, row, *matrix = operands
    y = xp.maximum(sum(matrix, sums[0] * column * row), -5)
    return y - 2 * sums[1] if len(sums) > 1 else y


EVERY_WIDTH = (np.float32, BF16, INT8)
GATED = [
    Form(136, 136, 136, layout="kn", columns=(0, 136)),
    Form(128, 192, 192, layout="kn", columns=(0, 0)),
    Form(128, 128, 128, layout="mn", columns=(128, 0)),
    Form(70, 67, 72, np.float16, columns=(0, 67)),
    Form(64, 68, 64, layout="kn", columns=(0, 68)),
]
EIGHT_BIT = [
    Form(136, 144, 272, E4M3, columns=(0, 144)),
    Form(128, 256, 384, E5M2),
    Form(128, 128, 384, INT8, columns=(0, 0)),
    Form(70, 67, 130, INT8, "mn", columns=(0, 67)),
    Form(64, 72, 100, E4M3, results=(BF16,)),
]
ODD = [
    Form(131, 145, 136, results=EVERY_WIDTH),
    Form(131, 208, 72, layout="kn", matrix=np.float32, results=EVERY_WIDTH),
    Form(136, 200, 67, layout="mn", matrix=BF16, results=(BF16, INT8)),
    Form(67, 80, 72, batch=(3,), matrix=INT8, results=(INT8,)),
    Form(67, 67, 67, layout="mn", matrix=BF16),
]
SMALLEST = [
    Form(128, 64, 64, layout="kn", results=EVERY_WIDTH),
    Form(1, 1, 1),
    Form(2, 8, 8, layout="kn", columns=(0, 8), matrix=BF16, results=(BF16,)),
    Form(8, 65, 16, INT8, results=(BF16,)),
    Form(3, 2, 16, E4M3, columns=(0, 2)),
    Form(129, 32, 8, layout="kn", matrix=np.float32),
]
