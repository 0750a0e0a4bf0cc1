"""The cache write's CPU kernel at the boundaries of its tiling, and on typed caches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.indexer import oracle
from tests.indexer.support import (
    assert_writes_like_oracle,
    keys_of_every_magnitude,
)
from tests.support import (
    assert_matches,
    cpu_kernels,
    tiled,
)

pytestmark = cpu_kernels

F32, F16, BF16 = map(np.dtype, (np.float32, np.float16, jnp.bfloat16))


@pytest.mark.parametrize(
    ("mode", "element_format", "width"),
    [(0, "e4m3", 96), (1, "e5m2", 32), (2, "hifloat8", 160), (3, "e2m1", 32), (3, "e1m2", 8192)],
)
def test_a_write_across_batches_and_blocks_with_slots_out_of_range(mode, element_format, width):
    slots = np.int32(np.random.default_rng(0).permutation(40)[:23])
    slots[[0, 6, 7, 13, 22]] = -(2**31), -1, 40, 2**31 - 1, 2**24
    forced = tiled("pallas_cpu", tokens_per_block=7, batch=3, threads=4)
    x = keys_of_every_magnitude(23, width, BF16)
    assert_writes_like_oracle(x, slots, 40, mode, element_format, forced)


@pytest.mark.parametrize(
    ("mode", "dtype", "scale_dtype"),
    [(1, jnp.float8_e4m3fn, F32), (0, jnp.float8_e5m2, jnp.float8_e8m0fnu)],
)
def test_a_typed_cache_is_written_in_place_and_keeps_every_other_bit(mode, dtype, scale_dtype):
    rng, columns = np.random.default_rng(0), 4 if mode == 0 else 1
    old = rng.integers(0, 256, (256, 64, 1, 128), np.uint8)  # It includes every NaN code.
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
    codes, scales = oracle.quantise(x.reshape(6, 128), mode, "e5m2" if mode == 0 else "e4m3")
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
