"""Compiles the Hopper kernel of `sparse_attention` with the real compiler, without running it."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from tests.compile.support import MB, compile_kernel
from tests.support import spec

ENTRIES, BLOCK_SIZE = 2048, 64
SLOTS = 2**23  # So every cache has more than 2³¹ elements.


def attend(q, k, indices, block_table, sinks, *, implementation):
    options = {"scale": 0.1352, "value_dim": 512, "sinks": sinks, "return_lse": True}
    return jao.sparse_attention(
        q, k, None, indices, block_table=block_table, **options, implementation=implementation
    )


@pytest.mark.parametrize(
    ("keys", "q_shape", "dtype"),
    [
        ("latent", (128, 2, 128, 576), jnp.bfloat16),
        ("latent", (8, 1, 16, 576), jnp.bfloat16),
        ("paged", (8, 1, 64, 576), jnp.bfloat16),
        ("paged", (256, 1, 8, 576), jnp.bfloat16),
        ("plain", (2, 512, 128, 512), jnp.bfloat16),
        ("plain", (64, 1, 32, 512), jnp.float16),
    ],
    ids=["decode", "16 heads", "few queries", "8 heads", "V4 prefill", "float16"],
)
def test_the_kernel_gathers_from_the_cache_without_copying_it(target, keys, q_shape, dtype):
    if not target.is_gpu:
        pytest.skip("there is no TPU kernel")
    batch, queries, heads, width = q_shape
    rows = (batch, SLOTS // batch) if keys == "plain" else (SLOTS // BLOCK_SIZE, BLOCK_SIZE)
    k = spec((*rows, 1, width), dtype)
    if keys == "latent":
        k = jax.eval_shape(lambda: jao.LatentCache.empty(*rows))
    table = None if keys == "plain" else spec((batch, 512), jnp.int32)
    indices = spec((batch, queries, ENTRIES), jnp.int32)
    operands = spec(q_shape, dtype), k, indices, table, spec((heads,))
    if target.name != "h100":
        with pytest.raises(jao.UnsupportedError, match="needs a Hopper GPU"):
            compile_kernel(target, attend, *operands)
        return
    # Shared memory allows one block on a multiprocessor, so it may have all the registers.
    program, tiling = compile_kernel(target, attend, *operands, registers=255)
    (ptx,) = program.ptx
    assert program.temporary_bytes < 32 * MB
    assert "wgmma.mma_async instructions are serialized" not in program.assembler_report
    assert f"wgmma.mma_async.sync.aligned.m64n{min(heads, 64)}k16" in ptx  # No head is padding.
    if len(tiling.columns) > 1:
        # The warpgroups share out the registers that the block starts with.
        assert program.registers == [168]
        assert "setmaxnreg" not in program.assembler_report
    # Keys are read 16 bytes at a time.
    assert re.search(r"cp\.async\.cg\.shared\.global .*, 16,", ptx)
    assert ("ld.global.nc.v2.b64" in ptx) == (keys == "latent")
