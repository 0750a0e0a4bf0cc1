"""`sparse_attention`."""

from collections.abc import Callable
from typing import Any

import jax

from jax_ascend_ops.attention import checks, operator
from jax_ascend_ops.attention.cache import LatentCache
from jax_ascend_ops.attention.operands import LatentKeys
from jax_ascend_ops.core import inputs
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import Array, ArrayLike
from jax_ascend_ops.indexer.checks import check_not_stacked
from jax_ascend_ops.indexer.sequences import check_query_lengths


@with_shape_rule(checks.shape_rule)
def sparse_attention(
    q: ArrayLike,
    k: ArrayLike | LatentCache,
    v: ArrayLike | None,
    indices: ArrayLike,
    *,
    scale: float,
    value_dim: int | None = None,
    block_table: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    query_lengths: ArrayLike | None = None,
    causal: bool = False,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attends from each query to the keys in its list (CANN's SparseFlashAttention).

        s_j = scale · (q · k_j)      lse = ln Σ exp(s_j)
        out = Σ exp(s_j) · v_j / (exp(lse) + exp(sink))

    The sums run over the list's kept entries, and are float32 (float64 for a float64 q). Head h
    reads the key head `h // (H / G)`. It is differentiable in `q`, `sinks` and float `k` and `v`.

    Args:
        q: The queries, `[B, Sq, H, Dk]`, in float16, bfloat16, float32 or float64.
        k: The keys, floats `[B, Skv, G, Dk]`, where G divides H. With `block_table`, floats
            `[blocks, size, G, Dk]` or a `LatentCache`.
        v: The values, shaped as k but for their width Dv. None is the MLA form, in which a value
            is the first `value_dim` elements of its key.
        indices: Integers `[B, Sq, K]`: positions in the sequence, as `lightning_indexer` gives
            them. One that is negative or not below the length is skipped, wherever it stands. One
            that is listed twice counts twice.
        scale: The factor of the scores, known at trace time.
        value_dim: Dv. It defaults to the width of v, or to the `latent_dim` of a `LatentCache`.
        block_table: Integers `[B, blocks]`. Position j of sequence b is row `j % size` of block
            `block_table[b, j // size]`. Entries that no kept position reaches may hold anything.
        lengths: Integers `[B]`, the number of keys L in each sequence. None means all that k or a
            row of `block_table` spans.
        query_lengths: Integers `[B]`, how many of each sequence's first queries are real. The rest
            keep nothing. None means all Sq.
        causal: If true, the real queries are a sequence's last n tokens, and query i keeps only the
            positions below `L - n + i + 1`.
        sinks: Floats `[H]`, for each head a logit that takes part in the softmax and has no value.
        return_lse: Whether to return `lse` too.
        implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...

    Returns:
        `out`, `[B, Sq, H, Dv]` in the dtype of q; or `(out, lse)`, where `lse` is `[B, Sq, H]` in
        the dtype of the sums and leaves out the sink. A query that keeps nothing gets 0 and -inf.

    Raises:
        TypeError, ValueError: For a wrong argument, a concrete length out of range, or a concrete
            block outside the cache under a kept position. Traced values cannot raise: lengths are
            clipped, and such a block makes its query NaN.
    """
    q, indices = inputs.as_float_array("q", q), inputs.as_integer_array("indices", indices)
    v = _optional(inputs.as_float_array, "v", v)
    sinks = _optional(inputs.as_float_array, "sinks", sinks)
    block_table = _optional(inputs.as_integer_array, "block_table", block_table)
    lengths = _optional(inputs.as_integer_array, "lengths", lengths)
    keys: Array | LatentKeys[jax.Array]
    if isinstance(k, LatentCache):
        check_not_stacked(k._codes)
        if v is not None or block_table is None:
            raise ValueError(
                "a LatentCache holds the values too, so it needs v=None and block_table"
            )
        keys, key_shape = k._keys, checks.key_shape(k)
    else:
        keys = inputs.as_float_array("k", k)
        key_shape = keys.shape
    options = operator.Options(
        scale=checks.check_scale(scale),
        value_dim=checks.check_value_dim(value_dim, k, v is not None),
        block_size=k.block_size if isinstance(k, LatentCache) else None,
        causal=inputs.as_flag("causal", causal),
        return_lse=inputs.as_flag("return_lse", return_lse),
    )
    given = (
        None if x is None else x.shape for x in (v, indices, block_table, lengths, None, sinks)
    )
    checks.check_shapes(checks.Shapes._make((q.shape, key_shape, *given)), options.value_dim)
    query_lengths = check_query_lengths(query_lengths, *q.shape[:2])
    checks.check_sequences(key_shape, indices, block_table, lengths, query_lengths, options.causal)
    integers = (
        None if x is None else inputs.clip_before_narrowing(x)
        for x in (indices, block_table, lengths, query_lengths)
    )
    arguments: operator.Arguments[Any] = operator.Arguments._make((q, keys, v, *integers, sinks))
    return operator.attend(arguments, options=options, request=Request.of(implementation))


def _optional(convert: Callable[[str, object], Array], name: str, value: object) -> Array | None:
    return None if value is None else convert(name, value)
