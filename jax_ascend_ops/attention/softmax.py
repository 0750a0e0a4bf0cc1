"""What the backward pass needs of each head's softmax, from `out` and `lse` alone.

With P_j = exp(s_j - lse), and `share` the weight that the sink leaves to the keys:

    ds_j = P_j · (share · dout · v_j - offset)        dv_j = P_j · share · dout
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ascend_ops.attention.operands import AttentionResults
from jax_ascend_ops.core.pieces import Pieces, scan_pieces, widens_bfloat16_slices

_PIECE_ELEMENTS = 2**19


class SoftmaxTerms(NamedTuple):
    """Each is [B, Sq, H], and 0 for a head that keeps nothing, whatever its cotangents hold.

    Attributes:
        d_sinks: This query's term of the sinks' gradient.
    """

    lse: jax.Array
    share: jax.Array
    offset: jax.Array
    d_sinks: jax.Array

    @classmethod
    def of(
        cls,
        sinks: jax.Array,
        results: AttentionResults[jax.Array],
        cotangents: AttentionResults[jax.Array],
    ) -> "SoftmaxTerms":
        """The terms of all queries, for a CPU kernel.

        They are found in pieces, because XLA would widen all of `out` and its cotangent to float32.
        """
        batch, queries, heads, width = results.out.shape
        return scan_pieces(
            Pieces.within(_PIECE_ELEMENTS, batch, queries, per_query=heads * width),
            lambda _, piece: (None, cls.of_piece(sinks, *piece.by_query)),
            None,
            cls._make(jnp.zeros_like(results.lse) for _ in cls._fields),
            (results, cotangents),
            bfloat16_as_bits=widens_bfloat16_slices("cpu"),
        )[1]

    @classmethod
    def of_piece(
        cls,
        sinks: jax.Array,
        results: AttentionResults[jax.Array],
        cotangents: AttentionResults[jax.Array],
    ) -> "SoftmaxTerms":
        """The terms of so few queries that their `out` may be copied."""
        is_empty = results.lse == -jnp.inf
        delta = (results.out.astype(sinks.dtype) * cotangents.out.astype(sinks.dtype)).sum(-1)
        lse, delta, d_lse = (
            jnp.where(is_empty, 0, x) for x in (results.lse, delta, cotangents.lse)
        )
        logit = lse - sinks[None, None]
        share = jnp.where(is_empty, 0, jax.nn.sigmoid(logit))
        return cls(lse, share, share * delta - d_lse, -delta * jax.nn.sigmoid(-logit))
