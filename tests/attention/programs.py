"""Sparse attention, described for the tests that cover every operator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jax_ascend_ops as jao
from tests.attention import cache_oracle, oracle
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
    normal,
)
from tests.support import spec

BLOCK_SIZE, HEADS, LATENT_DIM, ROPE_DIM = 4, 4, 128, 8


def gpu_supported(q, k, *others):
    """The MLA form in bfloat16, with keys of a multiple of 64 elements."""
    has_values = others[0].ndim == 4
    return q.dtype == jnp.bfloat16 and not has_values and q.shape[3] % 64 == 0


# Programs for export and sharding.


def list_operands(sizes, capacity):
    """The indices, the lengths and the query lengths."""
    shape = sizes.batch, sizes.length, sizes.count
    return [
        Operand(shape, np.int32, lambda rng: rng.integers(-1, capacity + 1, shape), split=True),
        Operand(shape[:1], np.int32, lambda rng: capacity - np.arange(sizes.batch), split=True),
        Operand(shape[:1], np.int32, lambda rng: sizes.length - np.arange(sizes.batch), split=True),
    ]


def training_operands(sizes):
    """The width of a value is symbolic too."""
    return [
        normal((sizes.batch, sizes.length, HEADS, 5), split=True),
        normal((sizes.batch, sizes.rows, 2, 5), split=True),
        normal((sizes.batch, sizes.rows, 2, sizes.width), split=True),
        normal((HEADS,)),
        normal((sizes.batch, sizes.length, HEADS, sizes.width), split=True),
        *list_operands(sizes, sizes.rows),
    ]


def options(lengths, query_lengths):
    return {"scale": 0.25, "lengths": lengths, "query_lengths": query_lengths, "causal": True}


def out_and_gradients(q, k, v, sinks, d_out, indices, *lengths):
    def attend(q, k, v, sinks):
        return jao.sparse_attention(q, k, v, indices, sinks=sinks, **options(*lengths))

    out, pull_back = jax.vjp(attend, q, k, v, sinks)
    return out, pull_back(d_out)


def expected_out_and_gradients(q, k, v, sinks, d_out, indices, *lengths):
    out, _ = oracle.attend(q, k, v, indices, sinks=sinks, **options(*lengths))
    return out, oracle.gradients(q, k, v, indices, d_out, sinks=sinks, **options(*lengths))


def serving_operands(sizes):
    return [
        normal((sizes.batch, sizes.length, HEADS, LATENT_DIM + ROPE_DIM), split=True),
        normal((sizes.rows * BLOCK_SIZE, LATENT_DIM + ROPE_DIM)),
        integers((sizes.batch, sizes.width), sizes.rows, split=True),
        *list_operands(sizes, sizes.width * BLOCK_SIZE),
    ]


def serve(q, keys, table, indices, *lengths):
    cache = jao.LatentCache.empty(keys.shape[0] // BLOCK_SIZE, BLOCK_SIZE, LATENT_DIM, ROPE_DIM)
    cache = cache.write(keys, jnp.arange(keys.shape[0]))
    return jao.sparse_attention(
        q, cache, None, indices, block_table=table, return_lse=True, **options(*lengths)
    )


def expected_serving(q, keys, table, indices, *lengths):
    keys = cache_oracle.dequantise(*cache_oracle.quantise(keys, LATENT_DIM))
    k = keys.reshape(-1, BLOCK_SIZE, 1, keys.shape[1])
    return oracle.attend(
        q, k, None, indices, value_dim=LATENT_DIM, block_table=table, **options(*lengths)
    )


# Rows of the support table.


def probes():
    """Each query lists one key four times, so that every weight is exact."""

    def attend(q, k, table, indices, implementation):
        keywords = {"block_table": table, "implementation": implementation}
        return jao.sparse_attention(q, k, None, indices, scale=0.5, value_dim=128, **keywords)

    def gradient(q, k, *lists, implementation):
        out, pull_back = jax.vjp(lambda q, k: attend(q, k, *lists, implementation), q, k)
        return pull_back(jnp.ones_like(out))

    lists = [np.int32([[1, 0]]), np.int32([[[70, 70, -1, 70, 70]]])]
    cache = jao.LatentCache.empty(2, 64, 128, 64)
    cache = cache.write(exact_values(np.float32, 128, 192), np.arange(128))
    for dtype in FLOATS:
        q, k = exact_values(dtype, 1, 1, 8, 192), exact_values(dtype, 2, 64, 1, 192)
        yield Probe("sparse_attention", dtype, attend, [q, k, *lists])
        yield Probe("sparse_attention, LatentCache", dtype, attend, [q, cache, *lists])
        yield Probe("sparse_attention, gradient", dtype, gradient, [q, k, *lists])


# Calls for infer_shapes.


def draw_call(draw):
    batch, queries, groups = draw(EXTENTS), draw(EXTENTS), draw(st.integers(1, 2))
    heads, width = groups * draw(EXTENTS), draw(EXTENTS) + 1
    is_paged, has_values = draw(st.booleans()), draw(st.booleans())
    rows = (draw(EXTENTS), draw(EXTENTS) + 1) if is_paged else (batch, draw(EXTENTS))
    arrays = {
        "q": spec((batch, queries, heads, width)),
        "k": spec((*rows, groups, width)),
        "indices": spec((batch, queries, draw(EXTENTS)), jnp.int32),
    }
    attributes = {"scale": 1.0, "return_lse": draw(st.booleans())}
    if has_values:
        arrays["v"] = spec((*rows, groups, draw(EXTENTS) + 1))
    else:
        attributes |= {"v": None, "value_dim": draw(st.integers(1, width))}
    if is_paged:
        arrays["block_table"] = spec((batch, draw(EXTENTS)), jnp.int32)
    if draw(st.booleans()):
        arrays |= dict.fromkeys(("lengths", "query_lengths"), spec((batch,), jnp.int32))
        arrays["sinks"] = spec((heads,))
    return ShapeCall(jao.sparse_attention, arrays, attributes)


# Abstract, so that importing this module does not start a JAX backend.
EXAMPLE_CACHE = jax.eval_shape(functools.partial(jao.LatentCache.empty, 2, 4))

OPERATORS = [
    OperatorUnderTest(
        "sparse_attention",
        kernels={"cpu": every_case, "cuda": gpu_supported},
        gpu_kernel_has_barriers=True,
        programs=[
            Program("attention", out_and_gradients, expected_out_and_gradients, training_operands),
            Program("attention to a LatentCache", serve, expected_serving, serving_operands),
        ],
        probes=probes,
        draw_shape_call=draw_call,
        shape_examples=[
            (
                {"q": (-1, 1, 8, 576), "k": EXAMPLE_CACHE, "block_table": (3, -1)},
                {"y": (3, 1, 8, 512)},
            ),
            (
                {"q": (-2,), "v": (2, -1, 1, -1), "sinks": (4,), "return_lse": True},
                {"y": (2, -1, 4, -1), "lse": (2, -1, 4)},
            ),
        ],
        shape_errors=[
            ({"q": (2, 1, 4, 8)}, "with v=None, value_dim must"),
            ({"q": (2, 1, 4, 8), "k": EXAMPLE_CACHE}, "last extents of q, k"),
        ],
    )
]
