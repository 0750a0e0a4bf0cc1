"""What `sparse_attention` accepts, what its arguments default to, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.attention import oracle
from tests.attention.support import BLOCK_SIZE, LATENT, NUM_BLOCKS, PAGED_MLA, Problem, tolerance
from tests.sampling import sample_cases
from tests.support import assert_matches, spec, thorough

CLOSE = tolerance(np.float32)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def zeros(*shape):
    return np.zeros(shape, np.int32)


VALID = {
    "q": ones(2, 3, 4, 8),
    "k": ones(2, 6, 2, 8),
    "v": ones(2, 6, 2, 5),
    "indices": zeros(2, 3, 7),
    "scale": 1.0,
}
PAGED = {"block_table": zeros(2, 3)}
CACHE = jax.eval_shape(lambda: jao.LatentCache.empty(2, 4, 128, 8))
STACK = jax.tree.map(lambda x: spec((3, *x.shape), x.dtype), CACHE)
WITH_CACHE = PAGED | {"q": ones(2, 3, 4, 136), "k": CACHE, "v": None}


def trace(**changes):
    """Abstract arrays are traced, and all others stay concrete."""
    arguments = VALID | changes
    abstract = {
        name: x
        for name, x in arguments.items()
        if isinstance(x, jax.ShapeDtypeStruct | jao.LatentCache)
    }
    return jax.eval_shape(lambda x: jao.sparse_attention(**arguments | x), abstract)


def test_the_calls_that_the_errors_start_from_are_valid():
    assert trace().shape == trace(**PAGED, value_dim=5).shape == (2, 3, 4, 5)
    assert trace(**WITH_CACHE).shape == (2, 3, 4, 128)
    assert trace(v=None, value_dim=8, scale=np.float16(-2)).shape == (2, 3, 4, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({name: zeros(2)}, f"{name} must be float32") for name in ("q", "k", "v", "sinks")),
        *(
            ({name: ones(2)}, f"{name} must have an integer dtype")
            for name in ("indices", "block_table", "lengths", "query_lengths")
        ),
        ({"k": None}, "k must be an array"),
        ({"k": jax.eval_shape(lambda: ones(2, 6, 2, 8, dtype=jnp.float8_e4m3fn))}, "k must be fl"),
        *(({"scale": x}, "scale must be a real number") for x in (spec(()), [1.0], True, 1j)),
        ({"scale": None}, "scale must be given"),
        ({"value_dim": 5.0}, "value_dim must be an integer"),
        ({"causal": "yes"}, "causal must be True or False"),
        ({"return_lse": None}, "return_lse must be True or False"),
    ],
)
def test_a_wrong_type(changes, message):
    with pytest.raises(TypeError, match=message):
        trace(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({name: ones(2, 3)}, f"{name} must have 4 axes") for name in "qkv"),
        ({"indices": zeros(2, 3)}, "indices must have 3 axes"),
        ({"block_table": zeros(2)}, "block_table must have 2 axes"),
        ({"lengths": 3}, "lengths must have 1 ax"),
        ({"sinks": 0.0}, "sinks must have 1 ax"),
        ({"indices": zeros(1, 3, 7)}, "batch sizes of q, indices, k, v"),
        ({"k": ones(1, 6, 2, 8), "v": ones(1, 6, 2, 5)}, "batch sizes"),
        ({"lengths": [1]}, "batch sizes of .*lengths"),
        ({"block_table": zeros(3, 3)}, "batch sizes of .*block_table"),
        ({"query_lengths": [1]}, r"query_lengths must have shape \(2,\)"),
        ({"indices": zeros(2, 4, 7)}, "numbers of queries of q, indices"),
        ({"v": ones(2, 5, 2, 5)}, "numbers of keys of k, v"),
        ({"v": ones(2, 6, 1, 5)}, "numbers of heads of k, v"),
        ({"sinks": ones(2)}, "numbers of heads of q, sinks"),
        ({"q": ones(2, 3, 3, 8)}, "multiple of k's 2; got 3"),
        ({"q": ones(2, 3, 4, 7)}, "last extents of q, k"),
        (PAGED | {"v": ones(3, 6, 2, 5)}, "block counts of k, v"),
        (PAGED | {"v": ones(2, 5, 2, 5)}, "block sizes of k, v"),
        (PAGED | {"k": ones(2, 0, 2, 8), "v": ones(2, 0, 2, 5)}, "block size of k must be from 1"),
        ({"k": ones(2, 6, 0, 8), "v": ones(2, 6, 0, 5)}, "heads of k must be from 1"),
        ({"q": ones(2, 3, 4, 0), "k": ones(2, 6, 2, 0)}, "last extent of q must be from 1"),
        ({"v": ones(2, 6, 2, 0)}, "last extent of v must be from 1"),
        ({"q": spec((2, 3, 2**16 + 2, 8))}, "heads of q must be from 0 to 65536"),
        ({"v": spec((2, 6, 2, 2**16 + 1))}, "last extent of v must be from 1 to 65536"),
        ({"indices": spec((2, 3, 2**24 + 1), np.int32)}, "indices must be from 0 to 16777216"),
        ({"k": spec((2, 2**30, 2, 8)), "v": None, "value_dim": 1}, "number of keys in k"),
        ({"block_table": spec((2, 2**29), np.int32)}, "a row of block_table spans"),
        ({"v": None}, "with v=None, value_dim must"),
        ({"v": None, "value_dim": 9}, "at most the 8 elements of a key; got 9"),
        ({"v": None, "value_dim": 0}, "value_dim must be"),
        ({"value_dim": 4}, "last extent of v and value_dim"),
        *(({"scale": x}, "finite float32") for x in (np.nan, -np.inf, 1e39)),
        ({"lengths": [6, 7]}, "lengths must .*7"),
        ({"lengths": [-1, 0]}, "lengths must .*-1"),
        ({"lengths": np.int64([2**32, 0])}, "lengths must .*4294967296"),
        (PAGED | {"lengths": [18, 19]}, "lengths must .*19"),
        ({"query_lengths": [3, 4]}, "query_lengths must .*4"),
        ({"query_lengths": [-1, 3]}, "query_lengths must .*-1"),
        (WITH_CACHE | {"block_table": None}, "needs v=None and block_table"),
        (WITH_CACHE | {"v": ones(2, 4, 1, 5)}, "needs v=None and block_table"),
        (WITH_CACHE | {"q": ones(2, 3, 4, 128)}, "last extents of q, k"),
        (WITH_CACHE | {"k": STACK}, "stack"),
        (WITH_CACHE | {"block_table": zeros(2, 3) + 2}, "block_table's entries .*2"),
        ({"implementation": "fast"}, "implementation must be None or one of"),
    ],
)
def test_a_wrong_shape_or_value(changes, message):
    with pytest.raises(ValueError, match=message):
        trace(**changes)


@pytest.mark.parametrize("block", [-1, 2, 2**32])
@pytest.mark.parametrize(
    ("options", "is_kept"),
    [
        ({}, True),
        ({"lengths": [18, 7]}, True),
        ({"lengths": [18, 6]}, False),
        ({"lengths": [18, 8], "causal": True}, True),
        ({"lengths": [18, 7], "causal": True}, False),
        ({"lengths": [18, 7], "causal": True, "query_lengths": [3, 2]}, True),
        ({"query_lengths": [3, 1]}, False),
    ],
)
def test_a_concrete_block_outside_the_cache_raises_only_under_a_kept_position(
    block, options, is_kept
):
    indices = zeros(2, 3, 7)
    indices[1, 1, 4] = 6
    arguments = {"indices": indices, "block_table": [[0, block, block], [1, block, 0]], **options}
    if is_kept:
        with pytest.raises(ValueError, match=f"under kept positions .*{block}"):
            trace(**arguments)
    else:
        trace(**arguments)


def test_64_bit_numpy_integers_do_not_wrap():
    problem = Problem.draw(PAGED_MLA)
    for name in ("indices", "block_table", "lengths", "query_lengths"):
        setattr(problem, name, getattr(problem, name).astype(np.int64))
    problem.indices[:, :, :2] = 2**32 + 1, 1 - 2**32
    problem.block_table[2, 1:] = 2**32 + 1  # The sequence ends before these.
    problem.assert_correct(dict(zip(("out", "lse"), problem.attend(), strict=True)))


@pytest.mark.thorough
@sample_cases(1, ("dtype",), [(np.int8,), (np.uint8,), (np.uint32,)])
def test_other_integer_dtypes(dtype):
    """A slot does not fit into 8 bits here."""
    problem = Problem.draw(PAGED_MLA)
    problem.k = np.concatenate([np.full_like(problem.k, np.nan)] * 5 + [problem.k])
    problem.block_table += 5 * NUM_BLOCKS
    assert problem.block_table.min() * BLOCK_SIZE > 255
    for name in ("indices", "block_table", "lengths", "query_lengths"):
        setattr(problem, name, getattr(problem, name).astype(dtype))
    problem.assert_correct(dict(zip(("out", "lse"), problem.attend(), strict=True)))


def test_by_default_all_keys_and_queries_count_and_there_is_no_sink_and_no_lse():
    k, v = np.log([1, 2, 5]).reshape(1, 3, 1, 1), np.reshape([8.0, 16, 32], (1, 3, 1, 1))
    out = jao.sparse_attention(np.ones((1, 2, 1, 1)), k, v, [[[2, 0, 1], [1, 3, 1]]], scale=1)
    assert_matches(out, np.float32([25, 16]).reshape(1, 2, 1, 1), CLOSE)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", [None, "xla"])
@sample_cases(1, ("value_dim", "scale"), [(100, -0.25), (260, 0.1), (256, 0)])
def test_a_latent_cache_with_another_value_dim_and_any_scale(implementation, value_dim, scale):
    problem = Problem.draw(LATENT).with_nan_in_all_that_is_skipped()
    options = problem.options | {"value_dim": value_dim, "scale": scale}
    arrays = problem.q, problem.stored().k, None, problem.indices
    out = jao.sparse_attention(*arrays, **options, implementation=implementation)
    expected, _ = oracle.attend(problem.q, problem.k, None, problem.indices, **options)
    assert_matches(out, expected.astype(np.float32), CLOSE)


@pytest.mark.parametrize(
    "empty",
    ["keys", *map(thorough, ("batch", "queries", "heads", "entries", "table", "blocks"))],
)
def test_an_empty_extent(empty):
    def extent(name, size):
        return 0 if name == empty else size

    shape = extent("batch", 2), extent("queries", 3), extent("heads", 4)
    is_paged = empty != "keys"
    table = zeros(shape[0], extent("table", 2)) if is_paged else None
    k = ones(extent("blocks", 2), extent("keys", 6), 2, 8)
    indices = zeros(*shape[:2], extent("entries", 7)) - (empty == "blocks")

    @jax.jit
    def both_passes(q, k, sinks):
        options = {"scale": 1, "value_dim": 5, "block_table": table, "return_lse": True}
        results, pull_back = jax.vjp(
            lambda q, k, sinks: jao.sparse_attention(q, k, None, indices, sinks=sinks, **options),
            *(q, k, sinks),
        )
        return results, pull_back(jax.tree.map(jnp.ones_like, results))

    arrays = ones(*shape, 8), k, ones(shape[2])
    expected = (0 * ones(*shape, 5), -np.inf * ones(*shape)), [0 * x for x in arrays]
    assert_matches(both_passes(*arrays), expected)
