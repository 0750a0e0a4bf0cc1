"""Compiles the cache write's kernels with the real compilers, without running them."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.compile.sass import Code
from tests.compile.support import MB, assert_in_flight, compile_kernel
from tests.support import spec


def assert_streams(program, tiling, key_bytes, *, instructions=60, narrowest_store=4):
    """Checks the code that ordinary keys run, which exits ahead of the loop for the others."""
    (code,) = program.sass_of("cache")
    common, straight = up_to(code, "EXIT"), up_to(code, "EXIT|BRA")
    assert len(code.matching("BAR")) <= 4
    assert len(common) <= instructions * tiling.rows_in_flight
    # Each lane loads all of its share of the keys before any branch, in accesses of 16 bytes.
    assert 32 * 16 * len(straight.matching(r"LDG\.E\.128")) == tiling.rows_in_flight * key_bytes
    assert min(map(stored_bytes, code.matching("STG"))) == narrowest_store  # For all keys.
    assert_in_flight(program, tiling.tokens_per_block * key_bytes)


def up_to(code, pattern):
    end = next(at for at, each in enumerate(code) if re.match(pattern, each.opcode))
    return Code(code[: end + 1])


def stored_bytes(instruction):
    bits = re.search(r"\.[US]?(\d+)", instruction.opcode)
    return int(bits[1]) // 8 if bits else 4


@pytest.mark.parametrize(
    ("mode", "element_format", "width", "dtype", "tokens", "bounds"),
    [
        (1, "e4m3", 128, jnp.bfloat16, 16384, {}),
        (0, "e5m2", 128, jnp.bfloat16, 7, {}),
        (1, "hifloat8", 64, jnp.float32, 1000, {}),
        (2, "hifloat8", 96, jnp.bfloat16, 1000, {"narrowest_store": 8}),
        (3, "e2m1", 128, jnp.float16, 1000, {}),
        (1, "e4m3", 256, jnp.float32, 1000, {"instructions": 120}),
    ],
)
def test_cache_write_in_place_past_2_gib(
    target, mode, element_format, width, dtype, tokens, bounds
):
    options = {"quant_mode": mode, "element_format": element_format, "round_scale": width > 64}
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(2**19 + 2, 64, width, **options))
    operands = cache, spec((tokens, width), dtype), spec((tokens,), jnp.int32)
    registers = 128 if width <= 128 else 255
    program, tiling = compile_kernel(
        target, jao.IndexerCache.write, *operands, donated=1, registers=registers
    )
    assert tiling.copies is None
    if target.is_gpu:
        assert_streams(program, tiling, width * operands[1].dtype.itemsize, **bounds)
    assert program.temporary_bytes < (MB / 64 if target.is_gpu else 16 * MB)
    assert program.aliased_bytes >= jax.tree.leaves(cache)[0].size > 2**31


def test_cache_write_with_ceil_scale(target):
    if not target.is_gpu and not os.environ.get("JAO_COMPILE_UNTRIED"):
        pytest.skip("it has never been compiled for a TPU; set JAO_COMPILE_UNTRIED=1 to try")
    options = {"quant_mode": 3, "ceil_scale": True}
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(4096, 64, 128, **options))
    operands = cache, spec((1000, 128), jnp.bfloat16), spec((1000,), jnp.int32)
    program, _ = compile_kernel(target, jao.IndexerCache.write, *operands, donated=1, registers=128)
    assert program.temporary_bytes < MB


@pytest.mark.parametrize(
    ("dtype", "tokens"), [(jnp.bfloat16, 16384), (jnp.float16, 1000), (jnp.float32, 1000)]
)
def test_latent_cache_write_in_place_past_2_gib(target, dtype, tokens):
    if not target.is_gpu and not os.environ.get("JAO_COMPILE_UNTRIED"):
        pytest.skip("it has never been compiled for a TPU; set JAO_COMPILE_UNTRIED=1 to try")
    cache = jax.eval_shape(lambda: jao.LatentCache.empty(2**16 + 2, 64))
    operands = cache, spec((tokens, 576), dtype), spec((tokens,), jnp.int32)
    program, tiling = compile_kernel(target, jao.LatentCache.write, *operands, donated=1)
    if target.is_gpu:
        # The key is as wide as 4.5 of the indexer's. An A100 and a T4 cannot convert to FP8.
        bounds = {"instructions": 130 if tiling.converts_fp8 else 235, "narrowest_store": 8}
        assert_streams(program, tiling, 576 * np.dtype(dtype).itemsize, **bounds)
        assert not re.search(r" (fusion|copy|scatter|slice)\(", program.text)  # XLA does nothing.
    assert program.temporary_bytes < (MB / 64 if target.is_gpu else 4 * MB)
    assert program.aliased_bytes >= (2**16 + 2) * 64 * 656 > 2**31


def test_cache_write_to_canns_arrays(target):
    stored = spec((4096, 64, 1, 128), jnp.float8_e4m3fn), spec((4096, 64, 1, 1))
    tokens = spec((64, 128), jnp.bfloat16), spec((64,), jnp.int32)
    program, tiling = compile_kernel(target, jao.indexer_quant_cache, *stored, *tokens, donated=2)
    if target.is_gpu:
        assert program.temporary_bytes < MB
    else:
        assert "4-D cache" in tiling.copies
