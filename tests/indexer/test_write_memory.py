"""The cache write updates in place, and neither leaks memory nor compiles again."""

import gc
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.indexer.support import write_arguments
from tests.support import (
    XLA_AND_CPU,
    on_cpu_only,
    spec,
    thorough,
)


@pytest.mark.parametrize("donate", [False, True])
def test_donation(donate):
    arguments = write_arguments() | {
        "cache": jnp.array(np.zeros((2, 4, 1, 64), np.uint8)),
        "element_format": "e4m3",
    }
    address = arguments["cache"].unsafe_buffer_pointer()
    cache, _ = jao.indexer_quant_cache(**arguments, donate=donate)
    assert arguments["cache"].is_deleted() == donate
    assert (cache.unsafe_buffer_pointer() == address) == donate


@on_cpu_only
@pytest.mark.parametrize("mode", [thorough(0), 1, thorough(3)])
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
    assert usage()[1] - resident < 2**21  # Under 250 bytes a step, whose keys take 2048.
    assert cache.read([10_006, 10_007])[:, 0].tolist() == [1, 0]


@pytest.mark.slow
def test_a_slot_past_2_gib():
    cache, slots = jao.IndexerCache.empty(2**18 + 1, 64, 128), np.array([2**24 + 63, 63])
    cache = cache.write(np.float32([[1], [2]]).repeat(128, 1), slots, donate=True)
    assert cache.read([*slots, 2**24])[:, -1].tolist() == [1, 2, 0]
