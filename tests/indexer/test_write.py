"""indexer_quant_cache: its bytes, its memory and its errors."""

import functools
import gc
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.indexer import oracle as cache_oracle
from tests.support import (
    EVERY_AND_CPU,
    KERNELS,
    VECTORS,
    XLA_AND_CPU,
    assert_matches,
    on_cpu_only,
    spec,
    upstream_cases,
)

pytestmark = pytest.mark.usefixtures("no_races")


@pytest.mark.parametrize("implementation", EVERY_AND_CPU)
@pytest.mark.parametrize(
    ("round_scale", "codes", "scale"),
    [(True, [0x78, 0xF0], 0x3B800000), (False, [0x7E, 0xF6], 0x3B124925)],
)
def test_upstream_literals(implementation, round_scale, codes, scale):
    cache, scales = jao.indexer_quant_cache(
        np.full((4, 1, 1, 64), 0xFF, np.uint8).view(jnp.float8_e4m3fn),
        np.full((4, 1, 1, 1), 7, np.float32),
        np.tile(np.float16([1.0, -0.5]), (4, 32)),
        [0, -1, 2, 3],
        round_scale=round_scale,
        implementation=implementation,
    )
    assert cache.dtype == jnp.float8_e4m3fn
    written = codes * 32
    assert np.asarray(cache).view(np.uint8)[:, 0, 0].tolist() == [
        written,
        [0xFF] * 64,
        written,
        written,
    ]
    assert np.asarray(scales).view(np.uint32).ravel().tolist() == [scale, 0x40E00000, scale, scale]


def wild_keys(tokens, width, dtype):
    """Rows of every magnitude that the dtype has, with zeros, infinities and NaN among them."""
    rng, limits = np.random.default_rng(0), jnp.finfo(dtype)
    exponents = np.linspace(limits.minexp - limits.nmant, limits.maxexp - 1, tokens)[:, None]
    with np.errstate(over="ignore"):
        x = (rng.standard_normal((tokens, width)) * 2**exponents).astype(dtype)
    x[1], x[2, ::2], x[5::7, 3], x[6::9, -1] = 0, -0.0, -np.inf, np.nan
    return x


def assert_like_oracle(x, slots, count, mode, element_format, implementation, **options):
    """Writes into a cache with old contents, in rows wider than needed."""
    codes, scales = cache_oracle.quantise(x, mode, element_format, **options)
    rng = np.random.default_rng(1)
    cache = rng.integers(0, 0x70, (count // 4, 4, 1, codes.shape[1] + 2), np.uint8)
    stored = rng.integers(0, 99, (count // 4, 4, 1, x.shape[1] // 32 + 1))
    stored = stored.astype(np.uint8 if mode in (0, 3) else np.float32)
    write = functools.partial(
        jao.indexer_quant_cache,
        quant_mode=mode,
        element_format=element_format,
        implementation=implementation,
        **options,
    )
    got = jax.block_until_ready(jax.jit(write)(cache, stored, x, slots))
    cache, stored, used = cache.copy(), stored.copy(), (slots >= 0) & (slots < count)
    cache.reshape(count, -1)[slots[used], :-2] = codes[used]
    if scales is not None:
        stored.reshape(count, -1)[slots[used], : scales.shape[1]] = scales[used]
    assert_matches(*(cache_oracle.with_one_nan(each, element_format) for each in (got[0], cache)))
    assert_matches(got[1], stored)


@pytest.mark.parametrize(
    ("mode", "element_format", "dtype", "options"),
    [
        (0, "e4m3", np.float32, {}),
        (0, "e5m2", np.float16, {}),
        (1, "e4m3", np.float32, {}),
        (1, "e5m2", jnp.bfloat16, {}),
        (1, "e4m3", np.float16, {"round_scale": False}),
        (1, "hifloat8", np.float32, {"round_scale": False}),
        (2, "hifloat8", np.float32, {"x_scale": -3e30}),
        (3, "e2m1", np.float32, {}),
        (3, "e1m2", jnp.bfloat16, {}),
    ],
)
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_every_magnitude(mode, element_format, dtype, options, implementation):
    x, slots = wild_keys(3000, 64, dtype), np.random.default_rng(2).permutation(3200)[:3000] - 100
    assert_like_oracle(x, slots, 3000, mode, element_format, implementation, **options)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(
    ("mode", "element_format", "dtype"),
    [
        (0, "e4m3", jnp.bfloat16),
        pytest.param(1, "e5m2", np.float16, marks=pytest.mark.thorough),
        pytest.param(3, "e2m1", np.float32, marks=pytest.mark.thorough),
    ],
)
def test_kernels_lose_no_write_when_tokens_share_a_tile(
    implementation, mode, element_format, dtype
):
    """Three GPU blocks or two TPU blocks, the last partial; each comes back to the same tiles."""
    slots = np.random.default_rng(3).permutation(np.arange(-8, 148))[:70]
    assert_like_oracle(wild_keys(70, 64, dtype), slots, 140, mode, element_format, implementation)


@pytest.mark.parametrize("implementation", KERNELS)
def test_kernels_on_an_indexer_cache(implementation):
    x, slots = wild_keys(9, 128, jnp.bfloat16), np.int32([255, 0, 1, 31, 32, 127, 128, 2, 200])
    cache = jao.IndexerCache.empty(4, 64, 128).write(x, slots, implementation=implementation)
    codes, scales = (np.asarray(each).reshape(256, -1) for each in cache.to_arrays())
    expected = cache_oracle.quantise(x, 1, "e4m3")
    assert_matches(codes[slots], expected[0].view(codes.dtype))
    assert_matches(scales[slots], expected[1])
    assert not np.delete(codes.view(np.uint8), slots, 0).any()


def test_a_traced_slot_given_twice_harms_no_other():
    cache = jax.jit(jao.IndexerCache.write)(
        jao.IndexerCache.empty(1, 4, 32),
        np.float32([[1], [2], [4]]).repeat(32, 1),
        np.int32([1, 3, 1]),
    )
    assert cache.read([0, 2, 3])[:, 0].tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    ("mode", "dtype", "first_byte"),
    [
        (" MXFP8", jnp.float8_e5m2, 0x78),
        ("mxfp4", jnp.float4_e2m1fn, 6),
        ("HiFloat8", jnp.float8_e4m3fn, 8),
    ],
)
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_typed_caches_and_mode_names(mode, dtype, first_byte, implementation):
    scale_dtype = np.float32 if mode == "HiFloat8" else jnp.float8_e8m0fnu
    old = np.zeros((1, 2, 1, 34), dtype), np.ones((1, 2, 1, 1), scale_dtype)
    new = jao.indexer_quant_cache(
        *old, np.ones((1, 32), np.float16), [1], quant_mode=mode, implementation=implementation
    )
    assert [(x.shape, x.dtype) for x in new] == [(x.shape, x.dtype) for x in old]
    assert np.asarray(new[0]).view(np.uint8).ravel().tolist() == [0] * 34 + [first_byte] * 32 + [
        0,
        0,
    ]


def fresh():
    return {
        "cache": jnp.zeros((2, 4, 1, 64), jnp.float8_e4m3fn),
        "cache_scale": jnp.zeros((2, 4, 1, 1)),
        "x": np.ones((2, 64), np.float16),
        "slot_mapping": np.array([0, 7]),
    }


BYTES = np.zeros((2, 4, 1, 64), np.uint8)
FOREIGN_KERNEL = "pallas_gpu" if jax.default_backend() == "tpu" else "pallas_tpu"
BAD = [
    ({"quant_mode": 4}, ValueError, r"quant_mode 4 \(hifloat4\) is not supported"),
    ({"quant_mode": "hifloat4"}, ValueError, "hifloat4. is not supported"),
    ({"quant_mode": "int8"}, ValueError, "quant_mode must be 0 to 3"),
    ({"quant_mode": 3}, TypeError, "cache must be uint8 or float4_e2m1fn in quant_mode 3"),
    ({"quant_mode": 0}, TypeError, "cache_scale must be uint8 or float8_e8m0fnu"),
    ({"quant_mode": 0, "cache_scale": BYTES[..., :1]}, ValueError, "at least 2 columns"),
    ({"quant_mode": 2, "x_scale": 0}, ValueError, "x_scale must be a finite"),
    ({"cache": BYTES}, ValueError, "a uint8 cache in quant_mode 1 needs element_format"),
    ({"cache": BYTES, "element_format": "e2m1"}, ValueError, "one of e4m3, e5m2, hifloat8"),
    ({"element_format": "e5m2"}, ValueError, "but the cache is float8_e4m3fn"),
    ({"cache_scale": np.zeros((8, 1))}, ValueError, "cache_scale must have shape"),
    ({"cache_scale": np.zeros((4, 2, 1, 1))}, ValueError, "the same blocks"),
    ({"x": np.ones((2, 96), np.float16)}, ValueError, "at least 96 elements; got 64"),
    ({"x": np.ones((2, 48), np.float16)}, ValueError, "a multiple of 32"),
    ({"x": np.ones((2, 8224), np.float16)}, ValueError, "from 32 to 8192; got 8224"),
    ({"x": np.ones(64, np.float16)}, ValueError, "x must have shape"),
    ({"x": np.ones((2, 64), np.int8)}, TypeError, "x must be float16"),
    ({"slot_mapping": [[0, 1]]}, ValueError, r"slot_mapping must have shape \(2,\)"),
    ({"slot_mapping": [0, 8]}, ValueError, "slot 8, past the end of a cache of 8"),
    ({"slot_mapping": [0, 2**32]}, ValueError, "slot 4294967296, past the end"),
    ({"slot_mapping": [3, 3]}, ValueError, "slot 3 more than once"),
    ({"implementation": "cuda"}, ValueError, "implementation must be"),
    ({"implementation": FOREIGN_KERNEL}, jao.UnsupportedError, "it needs platform"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_input_raises_before_anything_is_donated(change, error, message):
    arguments = fresh()
    with pytest.raises(error, match=message):
        jao.indexer_quant_cache(**(arguments | change), donate=True)
    assert not arguments["cache"].is_deleted()
    assert not arguments["cache_scale"].is_deleted()


def test_no_tokens_and_hugely_negative_slots_write_nothing():
    no_tokens = {"x": np.ones((0, 64)), "slot_mapping": [], "implementation": "interpret_tpu"}
    for change in (no_tokens, {"slot_mapping": [-(2**32), -1]}):
        written = jao.indexer_quant_cache(**(fresh() | change))
        assert_matches(written, (fresh()["cache"], fresh()["cache_scale"]))


def test_there_is_no_gradient():
    def loss(x, stop):
        return (jao.indexer_quant_cache(**(fresh() | {"x": stop(x)}))[1].sum() * x).sum()

    x = jnp.full((2, 64), 448.0)
    with pytest.raises(TypeError, match="indexer_quant_cache has no gradient"):
        jax.grad(loss)(x, lambda x: x)
    assert (jax.grad(loss)(x, jax.lax.stop_gradient) == 2).all()


@pytest.mark.parametrize("donate", [False, True])
def test_donation(donate):
    arguments = fresh() | {"cache": jnp.array(BYTES), "element_format": "e4m3"}
    address = arguments["cache"].unsafe_buffer_pointer()
    cache, _ = jao.indexer_quant_cache(**arguments, donate=donate)
    assert arguments["cache"].is_deleted() == donate
    assert (cache.unsafe_buffer_pointer() == address) == donate


@on_cpu_only
@pytest.mark.parametrize("mode", [0, 1, 3])
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_a_large_cache_is_not_copied(mode, implementation):
    own = jax.eval_shape(lambda: jao.IndexerCache.empty(2**14, 64, 128, quant_mode=mode))
    arrays = [spec((2**14, 64, 1, x.shape[1] + 1), x.dtype) for x in jax.tree.leaves(own)]

    def write(own, arrays, *tokens):
        options = {"quant_mode": mode, "element_format": own.element_format}
        named = {"implementation": implementation}
        return own.write(*tokens, **named), jao.indexer_quant_cache(
            *arrays, *tokens, **options, **named
        )

    tokens = spec((64, 128), jnp.bfloat16), spec((64,), jnp.int32)
    program = jax.jit(write, donate_argnums=(0, 1)).lower(own, arrays, *tokens).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's /proc")
@pytest.mark.thorough
def test_10000_decode_steps_keep_memory_flat_and_compile_once():
    cache, x = jao.IndexerCache.empty(250, 64, 128), np.ones((8, 128), np.float16)
    compilations = []

    def count(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            compilations.append(event)

    def usage():
        gc.collect()
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
        return len(jax.live_arrays()), pages * os.sysconf("SC_PAGE_SIZE")

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        for step in range(10_000):
            cache = jax.block_until_ready(cache.write(x, np.arange(8) + step, donate=True))
            if step == 500:
                arrays, resident = usage()
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert len(compilations) == 1
    assert usage()[0] == arrays
    assert usage()[1] - resident < 2**21  # under 250 bytes a step; its keys alone are 2048
    assert cache.read([10_006, 10_007])[:, 0].tolist() == [1, 0]


@pytest.mark.slow
def test_a_slot_past_2_gib():
    cache, slots = jao.IndexerCache.empty(2**18 + 1, 64, 128), np.array([2**24 + 63, 63])
    cache = cache.write(np.float32([[1], [2]]).repeat(128, 1), slots, donate=True)
    assert cache.read([*slots, 2**24])[:, -1].tolist() == [1, 2, 0]


def run_upstream_vector(case, implementation):
    with np.load(VECTORS / "indexer_quant_cache.npz") as archive:
        names = ("x", "slot_mapping", "cache_in", "scale_in", "cache_out", "scale_out")
        x, slots, cache, scales, *expected = (archive[f"{case['id']}/{name}"] for name in names)
    element_format = case["cache_dtype"].split("_")[-1].removesuffix("fn")
    options = {name: case[name] for name in ("quant_mode", "round_scale", "x_scale")}
    write = functools.partial(
        jao.indexer_quant_cache,
        element_format=element_format,
        implementation=implementation,
        **options,
    )
    if "out_of_range_slots" in case["tags"]:
        write = jax.jit(write)  # concrete ones would raise
    scales = scales.view(np.float32) if scales.itemsize == 4 else scales
    got = write(cache, scales, x.view(jnp.dtype(case["x_dtype"])), slots)
    got = [np.asarray(got[0]), np.asarray(got[1]).view(expected[1].dtype)]
    if "nan_codes" in case["tags"]:
        got[0], expected[0] = (
            cache_oracle.with_one_nan(x[0], element_format) for x in (got, expected)
        )
    assert_matches(got, expected)


@pytest.mark.parametrize("case", upstream_cases("indexer_quant_cache.json"))
@pytest.mark.thorough
@pytest.mark.parametrize("implementation", XLA_AND_CPU)
def test_upstream_vector(case, implementation):
    run_upstream_vector(case, implementation)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("case", upstream_cases("indexer_quant_cache.json"))
@pytest.mark.thorough
def test_upstream_vector_on_a_kernel(case, implementation):
    width = case["x_shape"][-1]
    if width == 8192 or ("gpu" in implementation and case["quant_mode"] == 3 and width % 64):
        with pytest.raises(jao.UnsupportedError, match=r"keys of up to|a warp stores"):
            run_upstream_vector(case, implementation)
    else:
        run_upstream_vector(case, implementation)
