"""The lightning indexer's scores on a TPU.

The cache is passed once for each page of a span. Each of those inputs looks up its page in a
prefetched table, so Pallas's pipeline gathers the pages.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.pallas.backends.tpu.launch import launch
from jax_ascend_ops.pallas.compat import pl, pltpu
from jax_ascend_ops.pallas.scores.operands import ScoreOperands
from jax_ascend_ops.pallas.scores.tiling import ScoreTiling


def score_keys(
    decode: Callable[[jax.Array], jax.Array],
    tiling: ScoreTiling,
    operands: ScoreOperands[jax.Array],
    *,
    interpret: bool,
) -> jax.Array:
    """Returns float32 [B, Sq, keys]. `decode` converts a tile of codes to bfloat16, unscaled."""
    batch, groups, pieces, queries, heads, group_width = operands.q.shape
    keys, rows = operands.factors.shape[-1], tiling.queries * heads
    pages_per_span, pages_per_sequence = tiling.keys // tiling.page, keys // tiling.page

    def body(
        page_table: jax.Ref,
        max_limits: jax.Ref,
        q: jax.Ref,
        weights: jax.Ref,
        limits: jax.Ref,
        factors: jax.Ref,
        *pages_and_scores: jax.Ref,
    ) -> None:
        *pages, scores = pages_and_scores
        start = pl.program_id(2) * tiling.keys
        is_visible = start < max_limits[pl.program_id(0)]

        @pl.when(is_visible)
        def _() -> None:
            values = jnp.concatenate([decode(page[...]) for page in pages])

            def products(group: int) -> jax.Array:
                part = values[:, group * group_width : (group + 1) * group_width]
                sums = [
                    lax.dot_general(
                        q[group, piece],
                        part,
                        (((1,), (1,)), ((), ())),
                        precision=lax.Precision.DEFAULT,
                        preferred_element_type=jnp.float32,
                    )
                    for piece in reversed(range(pieces))  # Adding the smallest first loses least.
                ]
                return functools.reduce(jnp.add, sums) * factors[group : group + 1]

            logits = functools.reduce(jnp.add, map(products, range(groups)))
            terms = jnp.where(logits < 0, 0, logits) * weights[...]
            totals = terms.reshape(tiling.queries, heads, tiling.keys).sum(1)
            positions = start + lax.broadcasted_iota(jnp.int32, totals.shape, 1)
            scores[...] = jnp.where(positions < limits[...], totals, -np.inf)

        @pl.when(~is_visible)
        def _() -> None:
            scores[...] = jnp.full(scores.shape, -np.inf, jnp.float32)

    def page_spec(k: int) -> object:
        """The BlockSpec of page k of each span. The grid is (sequence b, query tile i, span j)."""

        def index_map(
            b: jax.Array, i: jax.Array, j: jax.Array, page_table: jax.Ref, _: jax.Ref
        ) -> tuple[jax.Array, int]:
            return page_table[b * pages_per_sequence + j * pages_per_span + k], 0

        return pl.BlockSpec((tiling.page, groups * group_width), index_map)

    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(batch, queries // tiling.queries, keys // tiling.keys),
        in_specs=[
            pl.BlockSpec(
                (None, groups, pieces, rows, group_width), lambda b, i, j, *_: (b, 0, 0, i, 0)
            ),
            pl.BlockSpec((None, rows, 1), lambda b, i, j, *_: (b, i, 0)),
            pl.BlockSpec((None, tiling.queries, 1), lambda b, i, j, *_: (b, i, 0)),
            pl.BlockSpec((None, groups, tiling.keys), lambda b, i, j, *_: (b, 0, j)),
            *map(page_spec, range(pages_per_span)),
        ],
        out_specs=pl.BlockSpec((None, tiling.queries, tiling.keys), lambda b, i, j, *_: (b, i, j)),
    )
    out_type = jax.ShapeDtypeStruct((batch, queries, keys), jnp.float32)
    return launch(
        body, out_type, grid_spec=grid_spec, parallel=True, name="scores", interpret=interpret
    )(
        operands.pages.reshape(-1),
        operands.limits.max(1),
        operands.q.reshape(batch, groups, pieces, -1, group_width),
        operands.weights.reshape(batch, -1, 1),
        operands.limits[:, :, None],
        operands.factors,
        *[operands.codes] * pages_per_span,
    )
