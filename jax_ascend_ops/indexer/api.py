"""`indexer_quant_cache`, `indexer_scores` and `lightning_indexer`."""

import math

import jax

from jax_ascend_ops.core import inputs
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import Array, ArrayLike
from jax_ascend_ops.indexer import checks, operator, sequences
from jax_ascend_ops.indexer.cache import IndexerCache
from jax_ascend_ops.indexer.formats import ElementFormat
from jax_ascend_ops.indexer.quantiser import QuantMode


@with_shape_rule(checks.write_shape_rule)
def indexer_quant_cache(
    cache: ArrayLike,
    cache_scale: ArrayLike,
    x: ArrayLike,
    slot_mapping: ArrayLike,
    *,
    quant_mode: QuantMode = 1,
    round_scale: bool = True,
    x_scale: float = 1.0,
    ceil_scale: bool = False,
    element_format: ElementFormat | None = None,
    donate: bool = False,
    implementation: ImplementationName | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Quantises each key and stores it in its slot of a paged cache (CANN's IndexerQuantCache).

    Slot n is row `n % size` of block `n // size`. A key overwrites the start of its row in both
    arrays, and every other bit is kept.

    Args:
        cache: The codes, `[blocks, size, 1, W]`, with room for at least d in each row. Its dtype
            is FP8, FP4, or uint8 holding their bytes. On a CPU, FP4 is updated in place only if
            it is held as uint8.
        cache_scale: The scales, `[blocks, size, 1, columns]`. In modes 1 and 2 they are float32.
            In modes 0 and 3 they are at least d / 32 columns of E8M0, as float8_e8m0fnu or uint8.
        x: The keys, `[..., d]` with two or more axes, in float16, bfloat16 or float32. d is a
            multiple of 32, up to 8192.
        slot_mapping: Integers of shape `x.shape[:-1]`. A token with a negative slot is skipped.
        quant_mode: 0 or "mxfp8" for 8-bit codes with a scale for every 32 elements; 1 or "fp8" for
            one scale for each key; 2 or "hifloat8" for the fixed factor `x_scale`; 3 or "mxfp4"
            for 4-bit codes with a scale for every 32 elements.
        round_scale: In mode 1, whether to round each scale up to a power of two.
        x_scale: In mode 2, the factor by which x is multiplied.
        ceil_scale: In mode 3, whether to round each scale up as vLLM does, so that nothing clips,
            instead of down as CANN does.
        element_format: The format of the codes in a uint8 cache: "e4m3", "e5m2", "hifloat8",
            "e2m1" or "e1m2". Mode 1 requires it. It defaults to "e4m3" in mode 0, "hifloat8" in
            mode 2 and "e2m1" in mode 3.
        donate: Whether to update in place, which deletes `cache` and `cache_scale`. Inside your
            own `jax.jit`, donate them to that function instead.
        implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...

    Returns:
        The new `(cache, cache_scale)`, with the same shapes and dtypes. They have no gradient.

    Raises:
        TypeError, ValueError: For a wrong argument, or a concrete slot that is past the end or
            given twice. Traced slots cannot raise: one past the end is skipped, and one that is
            given twice gets unspecified contents.
    """
    codes = checks.as_stored_array("cache", cache)
    scales = checks.as_stored_array("cache_scale", cache_scale)
    quantiser = checks.check_quantiser(
        quant_mode, element_format, round_scale, x_scale, ceil_scale, codes.dtype
    )
    codes, scales = checks.restore_dtypes(codes, scales, quantiser)
    keys = checks.check_keys(x)
    checks.check_cann_arrays(codes, scales, quantiser, keys.shape[-1])
    slots = checks.check_slot_mapping(slot_mapping, keys, math.prod(codes.shape[:-1]))
    write = operator.write_in_place if inputs.as_flag("donate", donate) else operator.write_to_copy
    request = Request.of(implementation)
    return write(codes, scales, keys, slots, quantiser=quantiser, request=request)


@with_shape_rule(checks.scores_shape_rule)
def indexer_scores(
    q: ArrayLike,
    weights: ArrayLike,
    cache: IndexerCache,
    block_table: ArrayLike,
    lengths: ArrayLike,
    *,
    query_lengths: ArrayLike | None = None,
    causal: bool = True,
    compress_ratio: int = 1,
    residual: ArrayLike | None = None,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Scores each cached key for each query, as DeepSeek's lightning indexer does.

        score[b, i, j] = Σ_h weights[b, i, h] · max(0, q[b, i, h] · key[b, j])

    Key j of sequence b is row `j % block_size` of block `block_table[b, j // block_size]`. The
    arithmetic is float32, and differentiable in `q` and `weights`.

    Args:
        q: The queries, `[B, Sq, H, head_dim]`, of any float dtype. If they are FP8 codes, multiply
            `weights` by their scales. With FP8 keys too, the GPU kernel then uses FP8 tensor cores,
            whose sums keep only about 14 bits.
        weights: The weight of each head, `[B, Sq, H]`, of any float dtype.
        cache: The keys.
        block_table: Integers `[B, blocks]`. Entries beyond a sequence's length may hold anything.
        lengths: Integers `[B]`, the number of keys L in each sequence.
        query_lengths: Integers `[B]` from 0 to Sq, the number of real queries n at the start of
            each row. The rest are padding: whatever they hold, they see no key and have zero
            gradients. None means n = Sq, which is wrong for a right-padded batch.
        causal: If true, the real queries are a sequence's last n tokens, and query i sees only the
            keys `j < (L * compress_ratio + residual - n + i + 1) // compress_ratio`. If false,
            each of them sees all L keys.
        compress_ratio: How many tokens each cached key stands for, below 2^31.
        residual: How many tokens have not been compressed into a key yet: an integer or integers
            `[B]`, from 0 to `compress_ratio - 1`. None means 0.
        implementation: None to choose automatically, or "reference", "xla", "pallas_gpu", ...

    Returns:
        float32 `[B, Sq, blocks * block_size]`, with -inf where a query does not see a key.

    Raises:
        TypeError, ValueError: For a wrong argument, or a concrete length, residual or block that
            is out of range. Traced values cannot raise: lengths and residuals are clipped, and
            the keys of a block outside the cache score NaN.
    """
    arguments, options = _check_score_arguments(
        q, weights, cache, block_table, lengths, query_lengths, causal, compress_ratio, residual
    )
    return operator.score(arguments, options=options, request=Request.of(implementation))


@with_shape_rule(checks.top_k_shape_rule)
def lightning_indexer(
    q: ArrayLike,
    weights: ArrayLike,
    cache: IndexerCache,
    block_table: ArrayLike,
    lengths: ArrayLike,
    *,
    top_k: int,
    query_lengths: ArrayLike | None = None,
    causal: bool = True,
    compress_ratio: int = 1,
    residual: ArrayLike | None = None,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Finds the `top_k` keys that `indexer_scores` scores highest for each query.

    It works through the queries a piece at a time, and so never holds all their scores.

    Args:
        q: The queries, `[B, Sq, H, head_dim]`, of any float dtype.
        weights: The weight of each head, `[B, Sq, H]`, of any float dtype.
        cache: The keys.
        block_table: Integers `[B, blocks]`, the cache blocks of each sequence in order.
        lengths: Integers `[B]`, the number of keys in each sequence.
        top_k: How many positions to return for each query, up to 2^24. It may exceed the number
            of keys.
        query_lengths: Integers `[B]`, the number of real queries at the start of each row, as in
            `indexer_scores`. The others get only -1. A right-padded batch needs it.
        causal: Whether a query sees only the keys up to its own token, as in `indexer_scores`.
        compress_ratio: How many tokens each cached key stands for.
        residual: How many tokens have not been compressed into a key yet, as in `indexer_scores`.
        implementation: None to choose automatically, or "reference", "xla", "pallas_gpu", ...
            XLA selects from the scores of a TPU kernel, and of a GPU kernel if `top_k` > 8192.

    Returns:
        int32 `[B, Sq, top_k]`: positions in the sequence, not slots. The best comes first, and on
        a tie the lower position. A query that sees fewer than `top_k` keys is padded with -1, which
        comes only at the end. A NaN score ranks as +inf.

    Raises:
        TypeError, ValueError: As `indexer_scores` does, and for a `top_k` out of range.
    """
    top_k = checks.check_positive("top_k", top_k, checks.MAX_TOP_K)
    arguments, options = _check_score_arguments(
        q, weights, cache, block_table, lengths, query_lengths, causal, compress_ratio, residual
    )
    return operator.select(
        arguments, options=options, top_k=top_k, request=Request.of(implementation)
    )


def _check_score_arguments(
    q: object,
    weights: object,
    cache: object,
    block_table: object,
    lengths: object,
    query_lengths: object,
    causal: object,
    compress_ratio: object,
    residual: object,
) -> tuple[operator.ScoreArguments[Array], operator.ScoreOptions]:
    if not isinstance(cache, IndexerCache):
        raise TypeError(
            "cache must be an IndexerCache, such as IndexerCache.from_arrays makes; "
            f"got {type(cache).__name__}"
        )
    checks.check_not_stacked(cache._codes)
    q, weights = checks.as_any_float_array("q", q), checks.as_any_float_array("weights", weights)
    table = inputs.as_integer_array("block_table", block_table)
    lengths = inputs.as_integer_array("lengths", lengths)
    ratio = checks.check_positive("compress_ratio", compress_ratio, checks.MAX_COMPRESS_RATIO)
    checks.check_score_shapes(cache.head_dim, q.shape, weights.shape, table.shape, lengths.shape)
    query_lengths = sequences.check_query_lengths(query_lengths, q.shape[0], q.shape[1])
    residual = checks.check_residual(residual, q.shape[0], ratio)
    checks.check_sequences(table, lengths, cache.num_blocks, cache.block_size)
    table, lengths = inputs.clip_before_narrowing(table), inputs.clip_before_narrowing(lengths)
    causal = inputs.as_flag("causal", causal)
    return (
        operator.ScoreArguments(
            q, weights, cache._codes, cache._scales, table, lengths, query_lengths, residual
        ),
        operator.ScoreOptions(cache._quantiser, cache.block_size, causal, ratio),
    )
