"""Each operator as a function of arrays, at any size, with what NumPy says it gives."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import EXACT, Tolerance
from tests.bag import oracle as bag_oracle
from tests.elewise import oracle as elewise_oracle
from tests.indexer import oracle as cache_oracle
from tests.support import assert_matches

CLOSE = Tolerance(ulps=8, absolute=5e-5)
F32, F16, I32, I8, U8 = np.float32, np.float16, np.int32, np.int8, np.uint8
BLOCK = 4


@dataclasses.dataclass(frozen=True)
class Program:
    """`arrays` has the shape of each argument, in letters, and how to draw it."""

    name: str
    function: Callable
    expected: Callable
    arrays: list
    tolerance: Tolerance = CLOSE

    def draw(self, **sizes):
        """The arguments, with the letters standing for `sizes`."""
        rng = np.random.default_rng(0)
        return [
            np.asarray(draw(rng, tuple(eval(f"[{shape}]", {}, sizes)), sizes))
            for shape, draw in self.arrays
        ]

    def assert_right(self, got, arrays):
        got, wanted = jax.tree.leaves(got), jax.tree.leaves(self.expected(*arrays))
        rounded = [np.asarray(y).astype(x.dtype) for x, y in zip(got, wanted, strict=True)]
        assert_matches(got, rounded, self.tolerance)


def normal(dtype=F32):
    return lambda rng, shape, sizes: rng.standard_normal(shape).astype(dtype)


def below(limit, dtype=I32):
    return lambda rng, shape, sizes: rng.integers(0, eval(limit, {}, sizes), shape).astype(dtype)


def offsets(rng, shape, sizes):
    return np.sort(np.append(rng.integers(0, sizes["n"], shape[0] - 1), 0)).astype(I32)


def slots(rng, shape, sizes):
    """Distinct, and negative where the cache has too few."""
    count = sizes["v"] * BLOCK
    return (count - 1 - rng.permutation(max(count, shape[0]))[: shape[0]]).astype(I32)


TABLE, COTANGENT = ("v, 6", normal()), ("b, 6", normal())
RAGGED, GRID = [("n", below("v")), ("b", offsets)], [("b, t", below("v"))]


def with_gradients(function, cotangent, *arrays):
    def loss(*arrays):
        y = function(*arrays)
        return (y * cotangent).sum(), y

    return jax.grad(loss, range(len(arrays)), has_aux=True)(*arrays)[::-1]


def _bag(mode, lists, label, **options):
    """All four outputs, and the table's gradient."""
    options["mode"] = mode

    def function(cotangent, table, *lists):
        y, gradient = with_gradients(
            lambda table: jao.embedding_bag(table, *lists, **options), cotangent, table
        )
        return y, tuple(jao.embedding_bag_with_aux(table, *lists, **options)), gradient

    def expected(cotangent, table, *lists):
        outputs = bag_oracle.forward(table, *lists, **options)
        return outputs[0], outputs, bag_oracle.gradients(cotangent, table, *lists, **options)[0]

    return Program(f"bag {mode}, {label}", function, expected, [COTANGENT, TABLE, *lists])


def _weighted_bag(lists, label):
    def function(cotangent, table, scales, *lists):
        def bag(table, scales):
            options = {"per_sample_weights": scales, "scale_grad_by_freq": True}
            return jao.embedding_bag(table, *lists, mode="sum", **options)

        return with_gradients(bag, cotangent, table, scales)

    def expected(cotangent, table, scales, *lists):
        options = {"mode": "sum", "per_sample_weights": scales}
        gradients = bag_oracle.gradients(
            cotangent, table, *lists, scale_grad_by_freq=True, **options
        )
        return bag_oracle.forward(table, *lists, **options)[0], gradients

    arrays = [COTANGENT, TABLE, (lists[0][0], normal()), *lists]
    return Program(f"bag with weights, {label}", function, expected, arrays)


def _sparse_gradient(mode, lists):
    def function(cotangent, table, *lists):
        rows, values = jao.embedding_bag_sparse_grad(cotangent, table, *lists, mode=mode)
        zeros = jnp.zeros_like(table)
        return zeros.at[rows].set(values, mode="drop", out_sharding=_explicit_sharding(zeros))

    def expected(*arrays):
        return bag_oracle.gradients(*arrays, mode=mode)[0]

    return Program(f"sparse gradient, {mode}", function, expected, [COTANGENT, TABLE, *lists])


def _explicit_sharding(x):
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _renormed(table, indices):
    norms = np.linalg.norm(np.asarray(table, np.float64), axis=1, keepdims=True)
    shrinks = np.isin(np.arange(len(table)), indices)[:, None] & (norms > 1.5)
    return np.where(shrinks, table * 1.5 / (norms + 1e-7), table)


def _cache_arrays(mode):
    codes = (f"v, {BLOCK}, 1, {16 if mode == 3 else 32}", below("0x60", U8))
    if mode == 1:
        return [codes, (f"v, {BLOCK}, 1, 1", lambda rng, shape, _: rng.random(shape, F32) / 16)]
    return [codes, (f"v, {BLOCK}, 1, 1", lambda rng, shape, _: rng.integers(120, 124, shape, U8))]


def _flat(*stored):
    return [x.reshape(-1, x.shape[-1]).copy() for x in stored]


def _write(mode, element_format):
    def expected(cache, scales, x, slots):
        stored = _flat(cache, scales)
        for array, new in zip(stored, cache_oracle.quantise(x, mode, element_format), strict=True):
            array[slots[slots >= 0]] = new[slots >= 0]
        return stored[0].reshape(cache.shape), stored[1].reshape(scales.shape)

    function = functools.partial(
        jao.indexer_quant_cache, quant_mode=mode, element_format=element_format
    )
    arrays = [*_cache_arrays(mode), ("n, 32", normal(F16)), ("n", slots)]
    return Program(f"write, mode {mode}", function, expected, arrays, EXACT)


def _cache(codes, scales):
    return jao.IndexerCache.from_arrays(codes, scales, element_format="e4m3")


def _keys(codes, scales):
    return cache_oracle.dequantise(*_flat(codes, scales), 1, "e4m3")


def _scores(q, weights, codes, scales, table, lengths):
    """The scores, and the gradients of the visible ones' sum."""
    keys = _keys(codes, scales).reshape(-1, BLOCK, 32)[table].reshape(len(q), -1, 32)
    logits = np.einsum("bqhd,bkd->bqhk", q, keys)
    limits = lengths[:, None] - np.arange(q.shape[1])[::-1]
    visible = np.arange(keys.shape[1]) < limits[..., None]
    active = (logits > 0) & visible[:, :, None]
    scores = np.where(visible, np.einsum("bqh,bqhk->bqk", weights, logits * active), -np.inf)
    return scores, np.einsum("bqh,bqhk,bkd->bqhd", weights, active, keys), (logits * active).sum(3)


def _our_scores(q, weights, codes, scales, *lists):
    def scores(q, weights):
        return jao.indexer_scores(q, weights, _cache(codes, scales), *lists)

    y, pull_back = jax.vjp(scores, q, weights)
    return y, pull_back(jnp.isfinite(y).astype(y.dtype))


def _best(*arrays):
    scores = np.pad(_scores(*arrays)[0], [(0, 0), (0, 0), (0, 6)], constant_values=-np.inf)
    order = np.argsort(-scores, kind="stable")[..., :6]
    return np.where(np.isfinite(np.take_along_axis(scores, order, 2)), order, -1)


_READER_ARRAYS = [
    ("b, t, 3, 32", normal()),
    ("b, t, 3", normal()),
    *_cache_arrays(1),
    ("b, k", below("v")),
    ("b", below(f"k * {BLOCK} + 1")),
]


def _elewise(name, dtypes, options):
    others = "k" if "channel" in name else "b, 1, k"
    shapes = ["b, t, k", others, others]
    draws = {I8: below("3", I8), I32: below("9")}
    arrays = [
        (shape, draws.get(dtype.type, normal(dtype)))
        for shape, dtype in zip(shapes, map(np.dtype, dtypes), strict=False)
    ]
    return Program(
        name,
        functools.partial(getattr(jao.elewise, name), **options),
        functools.partial(elewise_oracle.expected, name, **options),
        arrays,
        Tolerance(ulps=5),
    )


def _layer(x, w, bias):
    return (x @ w + bias[None]) * x


def _expected_layer(x, w, bias):
    x = np.asarray(x, np.float64)
    return _layer(x, w, bias), x @ w + bias + x @ w.T, x.T @ x, x.sum(0)


def _sine_and_gradient(x):
    return jao.elewise.sin(x), jax.grad(lambda x: jao.elewise.sin(x).sum())(x)


_LAYER_ARRAYS = [("b, 8", normal()), ("8, 8", normal()), ("8", normal())]
# The first call of each type.
_ELEWISE = {call[0]: call for call in reversed(elewise_oracle.CALLS)}
_ELEWISE["cast"] = ("cast", (F32,), {"out_tensor_type": F16})

_PROGRAMS = [
    _bag("max", RAGGED, "ragged", padding_idx=0),
    _bag("mean", RAGGED, "ragged"),
    _bag("sum", GRID, "2-D"),
    _bag("mean", GRID, "2-D", padding_idx=0),
    _bag("max", GRID, "2-D"),
    _bag("mean", [RAGGED[0], ("b + 1", offsets)], "last offset", include_last_offset=True),
    _weighted_bag(RAGGED, "ragged"),
    _weighted_bag(GRID, "2-D"),
    _sparse_gradient("mean", RAGGED),
    _sparse_gradient("max", GRID),
    Program(
        "renorm",
        functools.partial(jao.embedding_renorm, max_norm=1.5),
        _renormed,
        [TABLE, RAGGED[0]],
    ),
    _write(1, "e4m3"),
    _write(3, "e2m1"),
    Program(
        "read",
        lambda codes, scales, slots: _cache(codes, scales).read(slots),
        lambda codes, scales, slots: _keys(codes, scales)[slots],
        [*_cache_arrays(1), ("b, t", below(f"v * {BLOCK}"))],
    ),
    Program("scores", _our_scores, _scores, _READER_ARRAYS, Tolerance(ulps=8, absolute=1e-3)),
    Program(
        "top k",
        lambda q, weights, codes, scales, *lists: jao.lightning_indexer(
            q, weights, _cache(codes, scales), *lists, top_k=6
        ),
        _best,
        _READER_ARRAYS,
    ),
    Program(
        "tensor_equal",
        lambda x, y: (jao.tensor_equal(x, x + 0), jao.tensor_equal(x, y)),
        lambda x, y: (True, False),
        [("b, n", normal())] * 2,
    ),
    Program(
        "fuse",
        functools.partial(with_gradients, jao.fuse(_layer), 1.0),
        _expected_layer,
        _LAYER_ARRAYS,
    ),
    Program(
        "matmul",
        functools.partial(jao.matmul, relu=True),
        lambda x, w, bias: np.maximum(np.asarray(x, np.float64) @ w + bias, 0),
        [("b, t, k", normal()), ("k, v", normal()), ("v", normal())],
    ),
    Program(
        "sin, gradient",
        _sine_and_gradient,
        lambda x: (np.sin(np.asarray(x, np.float64)), np.cos(np.asarray(x, np.float64))),
        [("b, n", lambda rng, shape, _: F32(10 ** rng.uniform(-3, 8, shape)))],
    ),
    dataclasses.replace(
        _elewise("dynamic_quant", (F16,), {"asymmetric": True}), name="dynamic_quant, float16"
    ),
    *(_elewise(*call) for call in _ELEWISE.values()),
]
PROGRAMS = {program.name: program for program in _PROGRAMS}
