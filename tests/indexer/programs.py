"""The cache write and its readers, described for the tests that cover every operator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import EXACT, Tolerance
from tests.core.programs import (
    EXTENTS,
    FLOATS,
    Operand,
    OperatorUnderTest,
    Probe,
    Program,
    ShapeCall,
    every_case,
    exact_values,
    integers,
    nonempty_cases,
    normal,
)
from tests.indexer import oracle
from tests.support import spec

BLOCK_SIZE, HEAD_DIM, HEADS, TOP_K = 4, 32, 3, 6


# Which check cases the kernels support.


def write_supported(*arrays, max_head_dim):
    *stored, x, _ = arrays
    is_latent = len(stored) == 1  # The kernels write a LatentCache of any width.
    return is_latent or x.shape[-1] <= max_head_dim


def scores_supported(q, weights, codes, scales, *lists, block_multiple, head_dims):
    has_8_bit_keys = codes.shape[-1] == q.shape[-1]
    fits = codes.shape[1] % block_multiple == 0 and q.shape[-1] in head_dims
    return nonempty_cases(q, *lists) and has_8_bit_keys and fits


SCORE_KERNELS = {
    "cpu": nonempty_cases,
    "cuda": functools.partial(scores_supported, block_multiple=8, head_dims=(64, 128, 256)),
    "tpu": functools.partial(scores_supported, block_multiple=32, head_dims=(128, 256)),
}


# Programs for export and sharding.


def cache_operands(sizes, mode=1):
    """The codes and scales of a cache in mode 1 (FP8) or mode 3 (FP4, two codes in a byte)."""
    slots = (sizes.rows, BLOCK_SIZE, 1)
    codes = integers((*slots, HEAD_DIM // 2 if mode == 3 else HEAD_DIM), 0x60, np.uint8)
    shape = (*slots, 1)
    if mode == 1:
        return [codes, Operand(shape, np.float32, lambda rng: rng.random(shape) / 16)]
    return [codes, Operand(shape, np.uint8, lambda rng: rng.integers(120, 124, shape))]


def by_slot(*arrays):
    """Copies of a cache's arrays, with one row for each slot."""
    return [x.reshape(-1, x.shape[-1]).copy() for x in arrays]


def as_cache(codes, scales):
    return jao.IndexerCache.from_arrays(codes, scales, element_format="e4m3")


def expected_keys(codes, scales):
    return oracle.dequantise(*by_slot(codes, scales), 1, "e4m3")


def write_program(mode, element_format):
    def expected(codes, scales, x, slots):
        stored = by_slot(codes, scales)
        for array, new in zip(stored, oracle.quantise(x, mode, element_format), strict=True):
            array[slots[slots >= 0]] = new[slots >= 0]
        return stored[0].reshape(codes.shape), stored[1].reshape(scales.shape)

    def operands(sizes):
        def draw_slots(rng):
            """They are distinct, and negative for the tokens that the cache has no room for."""
            capacity = sizes.rows * BLOCK_SIZE
            return capacity - 1 - rng.permutation(max(capacity, sizes.count))[: sizes.count]

        return [
            *cache_operands(sizes, mode),
            normal((sizes.count, HEAD_DIM), np.float16, split=True),
            Operand((sizes.count,), np.int32, draw_slots, split=True),
        ]

    function = functools.partial(
        jao.indexer_quant_cache, quant_mode=mode, element_format=element_format
    )
    return Program(f"write, mode {mode}", function, expected, operands, EXACT, may_gather=True)


READ = Program(
    "read",
    lambda codes, scales, slots: as_cache(codes, scales).read(slots),
    lambda codes, scales, slots: expected_keys(codes, scales)[slots],
    lambda sizes: [
        *cache_operands(sizes),
        integers((sizes.batch, sizes.length), sizes.rows * BLOCK_SIZE, split=True),
    ],
)


def score_operands(sizes):
    """The queries, their heads' weights, the cache, the block table and the lengths."""
    return [
        normal((sizes.batch, sizes.length, HEADS, HEAD_DIM), split=True),
        normal((sizes.batch, sizes.length, HEADS), split=True),
        *cache_operands(sizes),
        integers((sizes.batch, sizes.width), sizes.rows, split=True),
        integers((sizes.batch,), sizes.width * BLOCK_SIZE + 1, split=True),
    ]


def scores_and_gradients(q, weights, codes, scales, *lists):
    """The scores, and the gradients of the sum of the visible ones."""

    def scores(q, weights):
        return jao.indexer_scores(q, weights, as_cache(codes, scales), *lists)

    y, pull_back = jax.vjp(scores, q, weights)
    return y, pull_back(jnp.isfinite(y).astype(y.dtype))


def expected_scores_and_gradients(q, weights, codes, scales, block_table, lengths):
    blocks = expected_keys(codes, scales).reshape(-1, BLOCK_SIZE, HEAD_DIM)
    keys = blocks[block_table].reshape(len(q), -1, HEAD_DIM)
    logits = np.einsum("bqhd,bkd->bqhk", q, keys)
    causal_limits = lengths[:, None] - np.arange(q.shape[1])[::-1]
    visible = np.arange(keys.shape[1]) < causal_limits[..., None]
    active = (logits > 0) & visible[:, :, None]
    scores = np.where(visible, np.einsum("bqh,bqhk->bqk", weights, logits * active), -np.inf)
    return scores, np.einsum("bqh,bqhk,bkd->bqhd", weights, active, keys), (logits * active).sum(3)


def top_k(q, weights, codes, scales, *lists, implementation=None):
    cache = as_cache(codes, scales)
    return jao.lightning_indexer(
        q, weights, cache, *lists, top_k=TOP_K, implementation=implementation
    )


def expected_top_k(*arrays):
    scores = expected_scores_and_gradients(*arrays)[0]
    scores = np.pad(scores, [(0, 0), (0, 0), (0, TOP_K)], constant_values=-np.inf)
    order = np.argsort(-scores, kind="stable")[..., :TOP_K]
    return np.where(np.isfinite(np.take_along_axis(scores, order, 2)), order, -1)


# Rows of the support table.


def write_probes():
    cache = jao.IndexerCache.empty(2, 64, 128)
    for dtype in FLOATS:
        arrays = [cache, exact_values(dtype, 2, 128), np.int32([0, 5])]
        yield Probe("indexer_quant_cache", dtype, jao.IndexerCache.write, arrays)


def reader_probes(row, function):
    keys = exact_values(np.float32, 128, 128)
    cache = jao.IndexerCache.empty(2, 64, 128).write(keys, np.arange(128))
    for dtype in FLOATS:
        q, weights = exact_values(dtype, 1, 1, 8, 128), exact_values(dtype, 1, 1, 8)
        yield Probe(row, dtype, function, [q, weights, cache, np.int32([[1, 0]]), np.int32([100])])


# Calls for infer_shapes.


def draw_codes(draw):
    return spec((draw(EXTENTS) + 1, draw(EXTENTS) + 1, 1, HEAD_DIM), jnp.float8_e4m3fn)


def draw_write_call(draw):
    codes, tokens = draw_codes(draw), draw(EXTENTS)
    arrays = {
        "cache": codes,
        "cache_scale": spec((*codes.shape[:3], draw(EXTENTS) + 1)),
        "x": spec((tokens, HEAD_DIM)),
        "slot_mapping": spec((tokens,), jnp.int32),
    }
    return ShapeCall(jao.indexer_quant_cache, arrays, {})


def draw_reader_call(draw, reader, **attributes):
    def function(cache, **arguments):
        scales = jnp.zeros((*cache.shape[:3], 1))
        return reader(cache=jao.IndexerCache.from_arrays(cache, scales), **arguments)

    batch, queries = draw(EXTENTS), draw(EXTENTS)
    arrays = {
        "q": spec((batch, queries, HEADS, HEAD_DIM)),
        "weights": spec((batch, queries, HEADS)),
        "cache": draw_codes(draw),
        "block_table": spec((batch, draw(EXTENTS)), jnp.int32),
        "lengths": spec((batch,), jnp.int32),
        "query_lengths": spec((batch,), jnp.int32),
    }
    return ShapeCall(function, arrays, attributes)


# Abstract, so that importing this module does not start a JAX backend.
EXAMPLE_CACHE = jax.eval_shape(lambda: jao.IndexerCache.empty(2, 4, 32))

OPERATORS = [
    OperatorUnderTest(
        "indexer_quant_cache",
        kernels={
            "cpu": every_case,
            "cuda": functools.partial(write_supported, max_head_dim=256),
            "tpu": functools.partial(write_supported, max_head_dim=512),
        },
        programs=[write_program(1, "e4m3"), write_program(3, "e2m1"), READ],
        probes=write_probes,
        draw_shape_call=draw_write_call,
        shape_examples=[
            (
                {"cache": (-1, 4, 1, 32), "cache_scale": (-2,)},
                {"cache": (-1, 4, 1, 32), "cache_scale": (-2,)},
            )
        ],
    ),
    OperatorUnderTest(
        "indexer_scores",
        kernels=SCORE_KERNELS,
        gpu_kernel_has_barriers=True,
        programs=[
            Program(
                "scores",
                scores_and_gradients,
                expected_scores_and_gradients,
                score_operands,
                Tolerance(ulps=8, absolute=1e-3),
            )
        ],
        probes=functools.partial(reader_probes, "indexer_scores", jao.indexer_scores),
        draw_shape_call=lambda draw: draw_reader_call(draw, jao.indexer_scores),
        shape_examples=[
            (
                {"q": (-1, 1, 4, 32), "cache": EXAMPLE_CACHE, "block_table": (2, 3)},
                {"y": (2, 1, 12)},
            )
        ],
    ),
    OperatorUnderTest(
        "lightning_indexer",
        kernels=SCORE_KERNELS,
        gpu_kernel_has_barriers=True,
        programs=[Program("top k", top_k, expected_top_k, score_operands)],
        probes=functools.partial(
            reader_probes, "lightning_indexer", functools.partial(jao.lightning_indexer, top_k=4)
        ),
        draw_shape_call=lambda draw: draw_reader_call(
            draw, jao.lightning_indexer, top_k=draw(EXTENTS) + 1
        ),
        shape_examples=[
            ({"q": (-2,), "lengths": (3,), "top_k": 9}, {"y": (3, -1, 9)}),
            ({"q": (-2,), "query_lengths": (3,), "top_k": 9}, {"y": (3, -1, 9)}),
        ],
        shape_errors=[
            ({"q": (2, 1, 4, 32), "query_lengths": (3,), "top_k": 9}, "query_lengths must agree")
        ],
    ),
]
