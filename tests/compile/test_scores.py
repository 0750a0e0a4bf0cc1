"""Compiles the kernels of `indexer_scores` with the real compilers, without running them."""

import functools
import os

import jax
import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from tests.compile.support import MB, compile_kernel
from tests.support import spec


@pytest.mark.parametrize(
    ("mode", "element_format", "block_size", "q_shape", "dtype"),
    [
        (1, "e4m3", 64, (4, 1, 64, 128), jnp.float32),
        (1, "e4m3", 64, (1, 131, 64, 128), jnp.float8_e4m3fn),
        (0, "e5m2", 32, (2, 3, 5, 128), jnp.float16),
        (2, "hifloat8", 256, (2, 8, 32, 256), jnp.bfloat16),
    ],
    ids=["decode 16384", "prefill", "MXFP8", "HiFloat8"],
)
def test_the_kernel_reads_the_cache_without_copying_it(
    target, mode, element_format, block_size, q_shape, dtype
):
    batch, _, _, width = q_shape
    options = {"quant_mode": mode, "element_format": element_format}
    blocks = 2**32 // width // block_size
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(blocks, block_size, width, **options))
    table_and_lengths = spec((batch, 16384 // block_size), jnp.int32), spec((batch,), jnp.int32)
    operands = spec(q_shape, dtype), spec(q_shape[:3]), cache, *table_and_lengths
    if not target.is_gpu and not os.environ.get("JAO_COMPILE_UNTRIED"):
        pytest.skip(
            "this kernel has never been compiled for a TPU; set JAO_COMPILE_UNTRIED=1 to try"
        )
    if target.is_gpu and target.name != "h100":
        with pytest.raises(jao.UnsupportedError, match="needs a Hopper GPU"):
            compile_kernel(target, jao.indexer_scores, *operands)
        return
    # Shared memory allows two blocks on a multiprocessor, and so do this many registers.
    program, tiling = compile_kernel(target, jao.indexer_scores, *operands, registers=255)
    assert program.temporary_bytes < 32 * MB
    if target.is_gpu:
        assert "cp.async.bulk.tensor" in program.ptx[0]
        assert "wgmma.mma_async" in program.ptx[0]
        assert "wgmma.mma_async instructions are serialized" not in program.assembler_report
        assert program.resident_blocks >= 2
        assert program.resident_blocks * tiling.keys * width >= 2**15  # bytes in flight


def test_the_top_k_never_holds_all_scores(target):
    if target.name != "h100":
        pytest.skip("only this chip's kernel has been compiled")
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(2048, 64, 128))
    operands = spec((1, 4096, 64, 128), jnp.bfloat16), spec((1, 4096, 64)), cache
    table_and_lengths = spec((1, 2048), jnp.int32), spec((1,), jnp.int32)
    best = functools.partial(jao.lightning_indexer, top_k=2048, implementation=target.kernel)
    temporary_bytes = target.compile(best, *operands, *table_and_lengths).temporary_bytes
    assert temporary_bytes < 512 * MB  # The scores would take 2048.


def test_xla_does_not_copy_the_cache(target):
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(2**17, 64, 128))
    operands = spec((4, 1, 64, 128)), spec((4, 1, 64)), cache
    table_and_lengths = spec((4, 512), jnp.int32), spec((4,), jnp.int32)
    if target.is_gpu:
        pytest.skip("XLA tunes a GPU's matrix products on the device itself")
    assert (
        target.compile(jao.indexer_scores, *operands, *table_and_lengths).temporary_bytes < 256 * MB
    )
