"""Compiles the Hopper kernel of `sparse_attention` with the real compiler, without running it."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from tests.compile.support import MB, compile_kernel
from tests.support import spec

ENTRIES, BLOCK_SIZE, VALUE_DIM = 2048, 64, 512
CHUNK, THREADS = 64, 128  # The keys of a stage, and the threads of a warpgroup.
WIDE_LOAD = r"LD(G|GSTS)?\..*128"  # It reads 16 bytes of global memory for each thread.
SLOTS = 2**23  # So every cache has more than 2³¹ elements.


def attend(q, k, indices, block_table, sinks, *, implementation):
    options = {"scale": 0.1352, "value_dim": VALUE_DIM, "sinks": sinks, "return_lse": True}
    return jao.sparse_attention(
        q, k, None, indices, block_table=block_table, **options, implementation=implementation
    )


# Between them they have each kind of keys, both strategies with whole and with split lists, and
# both dtypes. The kind of keys matters only to the producer, and the rest only to the consumers.
CASES = {
    "prefill": ("latent", (2, 512, 128, 576), jnp.bfloat16),
    "few queries, 32 heads": ("latent", (8, 1, 32, 576), jnp.bfloat16),
    "few queries, V4": ("plain", (8, 1, 64, 512), jnp.float16),
    "8 heads": ("paged", (256, 1, 8, 576), jnp.bfloat16),
}


@pytest.mark.parametrize(("keys", "q_shape", "dtype"), CASES.values(), ids=CASES)
def test_the_kernel_gathers_each_row_once_while_it_multiplies(target, keys, q_shape, dtype):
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
    (code,) = program.sass_of("sparse_attention")
    assert program.temporary_bytes < 32 * MB
    assert "wgmma.mma_async instructions are serialized" not in program.assembler_report
    assert tiling.heads == min(heads, 64)  # No head is padding, and 128 heads gather twice.
    if len(tiling.columns) > 1:
        # The warpgroups share out the registers that the block starts with.
        assert program.registers == [168]
        assert "setmaxnreg" not in program.assembler_report

    # A cached key has 512 codes of one byte, and 64 rotated elements of two.
    assert_rows_are_read_once(code, tiling, width, 640 if keys == "latent" else 2 * width)
    assert_gathers_overlap_products(code)
    assert program.shared_bytes >= 2 * width * (tiling.heads + 2 * CHUNK)  # q, and two stages


def loops_with(code, pattern):
    """A wait that fails sleeps at the end of the code, and its branch back is not a loop."""
    return [loop for loop in code.loops if loop.matching(pattern) and not loop.matching("NANO")]


def assert_rows_are_read_once(code, tiling, width, row_bytes):
    """For each chunk a block loads the bytes of its rows once, and takes both products of them."""
    (producer,), consumers = loops_with(code, "LDGSTS"), loops_with(code, "HGMMA")
    gathers = producer.matching(WIDE_LOAD)
    assert len(gathers) * THREADS * 16 == CHUNK * row_bytes

    assert not any(loop.matching(f"{WIDE_LOAD}|UTMALDG") for loop in consumers)
    products = [each for loop in consumers for each in loop.matching("HGMMA")]
    shapes = (each.opcode.split(".")[1].split("x") for each in products)
    multiply_adds = sum(math.prod(map(int, shape)) for shape in shapes)
    assert multiply_adds == CHUNK * tiling.heads * (width + VALUE_DIM)


def assert_gathers_overlap_products(code):
    """The gathers have a warpgroup of their own, which the others hold up only for a free stage."""
    (producer,) = loops_with(code, "LDGSTS")
    assert not producer.matching("HGMMA")
    for loop in (producer, *loops_with(code, "HGMMA")):
        assert all(each.operands.endswith(f", {THREADS:#x}") for each in loop.matching("BAR"))

    # Loads to registers start even before that wait, and all of a chunk's are in flight at once.
    events = {
        "load": r"LDG\..*128",
        "wait for a stage": "SYNCS.PHASECHK",
        "copy": "LDGSTS",
        "wait for the copies": "DEPBAR",
        "announce": "SYNCS.ARRIVE",
    }
    order = [name for x in producer for name, op in events.items() if re.match(op, x.opcode)]
    assert order == sorted(order, key=list(events).index)
    assert order.count("wait for a stage") == order.count("announce") == 1
