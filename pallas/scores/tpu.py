"""Scores the keys of a paged cache, whose pages the pipeline fetches by their numbers."""

import functools
from collections.abc import Callable
from typing import Any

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
    operands: ScoreOperands,
    *,
    interpret: bool,
) -> jax.Array:
    """float32 [B, Sq, keys]. `decode` turns a tile of the cache into bfloat16."""
    batch, groups, pieces, queries, heads, strip = operands.q.shape
    keys, rows = operands.factors.shape[-1], tiling.queries * heads
    pages_per_span, pages_per_sequence = tiling.keys // tiling.page, keys // tiling.page

    def body(numbers: Any, longest: Any, q: Any, weights: Any, limits: Any, *refs: Any) -> None:
        factors, *pages, scores = refs
        start = pl.program_id(2) * tiling.keys
        is_seen = start < longest[pl.program_id(0)]

        @pl.when(is_seen)
        def _() -> None:
            values = jnp.concatenate([decode(page[...]) for page in pages])

            def products(group: int) -> jax.Array:
                part = values[:, group * strip : (group + 1) * strip]
                sums = [
                    lax.dot_general(
                        q[group, piece],
                        part,
                        (((1,), (1,)), ((), ())),
                        precision=lax.Precision.DEFAULT,
                        preferred_element_type=jnp.float32,
                    )
                    for piece in reversed(range(pieces))  # the smallest first
                ]
                return functools.reduce(jnp.add, sums) * factors[group : group + 1]

            logits = functools.reduce(jnp.add, map(products, range(groups)))
            terms = jnp.where(logits < 0, 0, logits) * weights[...]
            totals = terms.reshape(tiling.queries, heads, tiling.keys).sum(1)
            positions = start + lax.broadcasted_iota(jnp.int32, totals.shape, 1)
            scores[...] = jnp.where(positions < limits[...], totals, -np.inf)

        @pl.when(~is_seen)
        def _() -> None:
            scores[...] = jnp.full(scores.shape, -np.inf, jnp.float32)

    def page_spec(k: int) -> Any:
        def place(b: Any, i: Any, j: Any, pages: Any, _: Any) -> Any:
            return pages[b * pages_per_sequence + j * pages_per_span + k], 0

        return pl.BlockSpec((tiling.page, groups * strip), place)

    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(batch, queries // tiling.queries, keys // tiling.keys),
        in_specs=[
            pl.BlockSpec((None, groups, pieces, rows, strip), lambda b, i, j, *_: (b, 0, 0, i, 0)),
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
        operands.q.reshape(batch, groups, pieces, -1, strip),
        operands.weights.reshape(batch, -1, 1),
        operands.limits[:, :, None],
        operands.factors,
        *[operands.codes] * pages_per_span,
    )
