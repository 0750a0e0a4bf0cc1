"""The CPU kernels of the write, tensor_equal, dynamic_quant, sin and cos across their tilings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.pallas.backends.cpu import host
from tests import cache_oracle, test_cache_write, test_elewise, test_tensor_equal, test_trig
from tests.support import assert_matches, cpu_kernels, spec, tiled

pytestmark = cpu_kernels

F32, F16, BF16 = map(np.dtype, (np.float32, np.float16, jnp.bfloat16))


@pytest.mark.parametrize(
    ("mode", "element_format", "width"),
    [(0, "e4m3", 96), (1, "e5m2", 32), (2, "hifloat8", 160), (3, "e2m1", 32), (3, "e1m2", 8192)],
)
def test_a_write_across_batches_and_blocks_with_wild_slots(mode, element_format, width):
    slots = np.int32(np.random.default_rng(0).permutation(40)[:23])
    slots[[0, 6, 7, 13, 22]] = -(2**31), -1, 40, 2**31 - 1, 2**24
    forced = tiled("pallas_cpu", tokens_per_block=7, batch=3, threads=4)
    x = test_cache_write.wild_keys(23, width, BF16)
    test_cache_write.assert_like_oracle(x, slots, 40, mode, element_format, forced)


@pytest.mark.parametrize(
    ("mode", "dtype", "scale_dtype"),
    [(1, jnp.float8_e4m3fn, F32), (0, jnp.float8_e5m2, jnp.float8_e8m0fnu)],
)
def test_a_typed_cache_is_written_in_place_and_keeps_every_other_bit(mode, dtype, scale_dtype):
    rng, columns = np.random.default_rng(0), 4 if mode == 0 else 1
    old = rng.integers(0, 256, (256, 64, 1, 128), np.uint8)  # with every NaN among them
    arrays = jnp.array(old.view(dtype)), jnp.ones((256, 64, 1, columns), scale_dtype)
    x, slots = rng.standard_normal((2, 3, 128)).astype(BF16), np.int32([[0, 77, 16383], [5, 6, 7]])

    def steps(cache, scales, x, slots):
        def step(arrays, tokens):
            return jao.indexer_quant_cache(*arrays, *tokens, quant_mode=mode), None

        return jax.lax.scan(step, step((cache, scales), (x[0], slots[0]))[0], (x, slots))[0]

    program = jax.jit(steps, donate_argnums=(0, 1)).lower(*arrays, x, slots).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**14
    addresses = [each.unsafe_buffer_pointer() for each in arrays]
    written = program(*arrays, x, slots)
    assert [each.unsafe_buffer_pointer() for each in written] == addresses
    codes, scales = cache_oracle.quantise(x.reshape(6, 128), mode, "e5m2" if mode == 0 else "e4m3")
    old.reshape(-1, 128)[slots.ravel()] = codes
    assert_matches(np.asarray(written[0]).view(np.uint8), old)
    assert_matches(
        np.asarray(written[1]).view(scales.dtype).reshape(-1, columns)[slots.ravel()], scales
    )


def test_under_vmap_a_typed_cache_keeps_every_other_bit():
    old = np.resize(np.arange(256, dtype=np.uint8), (2, 1, 16, 1, 32))
    write = functools.partial(
        jao.indexer_quant_cache,
        x=np.ones((1, 32), F32),
        slot_mapping=[0],
        implementation="pallas_cpu",
    )
    written, _ = jax.vmap(write)(old.view(jnp.float8_e5m2), np.zeros((2, 1, 16, 1, 1), F32))
    assert_matches(np.asarray(written).view(np.uint8)[:, :, 1:], old[:, :, 1:])


@pytest.mark.parametrize(
    "dtype", [*test_tensor_equal.FLOATS, *test_tensor_equal.INTEGERS, "f8", bool]
)
@pytest.mark.usefixtures("x64")
def test_equality_sees_one_change_anywhere(dtype):
    x, forced = test_tensor_equal.draw(70, dtype), tiled("pallas_cpu", tile=8, block=20, threads=4)
    test_tensor_equal.assert_sees_one_change(x, np.repeat(np.arange(70), 2), forced)


@pytest.mark.parametrize("shape", [(), (3,), (7, 300_001)], ids=str)
def test_equality_sees_one_change_at_each_default_block(shape):
    x = test_tensor_equal.draw(shape, np.int16)
    block = test_tensor_equal.tiling_of(x, "pallas_cpu").block
    positions = test_tensor_equal.both_sides(range(0, x.size, block), x.size)
    test_tensor_equal.assert_sees_one_change(np.asarray(x), positions, "pallas_cpu")


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(F32, (7, 1)), (F16, (2, 5, 31)), (BF16, (7, 32)), (F32, (7, 1025))],
    ids=str,
)
def test_dynamic_quant_across_tiles_and_blocks(dtype, shape, asymmetric):
    x = test_elewise.draw(shape, dtype, special=False)
    x[x == 0] = 1  # as the offset of a row of zeros is 0 of either sign
    x[..., 0, -1], x[..., 1, 0], x[..., 2, :] = 4000, -4000, 2**-14
    forced = tiled("pallas_cpu", rows_per_block=3, threads=4)
    test_elewise.check("dynamic_quant", x, asymmetric=asymmetric, implementation=forced)


@pytest.mark.parametrize("size", [1, 7, 32, 33, 199, 200, 263])
def test_sin_across_tiles_and_blocks(size):
    x = np.linspace(-9, 9, size, dtype=np.float32)
    x[-1] = x[size // 3] = 1e20
    y = test_trig.run("sin", x, tiled("pallas_cpu", block=100, threads=4))
    assert test_trig.worst_ulps("sin", x, y) <= 4


def test_one_huge_angle_is_found_anywhere_in_a_block():
    """The last tile overlaps the one before, and lies in a run of its own."""
    forced, size = tiled("pallas_cpu", tile=16), 2 * 32 * 16 + 5
    for position in (0, 7, 8, 511, 512, 1012, 1013, 1023, 1024, size - 1):
        x = np.linspace(-9, 9, size, dtype=np.float32)
        x[position] = 1e20
        assert test_trig.worst_ulps("sin", x, test_trig.run("sin", x, forced)) <= 4


@pytest.mark.parametrize("name", ["sin", "cos"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_looking_up_gives_the_bits_of_computing(name, dtype):
    x = np.random.default_rng(0).permutation(np.arange(2**16 + 13).astype(np.uint16)).view(dtype)
    results = [test_trig.run(name, x, tiled("pallas_cpu", lookup_from=each)) for each in (1, 2**31)]
    assert_matches(*results)


@pytest.mark.parametrize("is_wide", [False, True])
def test_large_16_bit_arrays_are_looked_up_and_64_bit_ones_are_declined(monkeypatch, is_wide):
    monkeypatch.setattr(host, "has_512_bit_vectors", lambda: is_wide)
    explain = functools.partial(jao.explain, jao.elewise.sin)
    assert explain(spec((2**20,), F16))[0].tiling.by_lookup != is_wide
    assert not explain(spec((2**20,)))[0].tiling.by_lookup
    with jax.enable_x64():
        assert "no float64 arithmetic" in explain(spec((999,), "f8"))[0].declined["pallas_cpu"]
