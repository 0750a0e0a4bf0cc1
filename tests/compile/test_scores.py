"""Compiles the kernels of `indexer_scores` with the real compilers, without running them."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.indexer.operator import BEST_POSITIONS
from tests.compile.support import MB, compile_kernel
from tests.support import spec


def operand_types(q_shape, dtype, keys=32768, block_size=64, **options):
    """The cache has 4 GiB of codes, so that a copy of it, or of its scales, would show."""
    batch, _, _, width = q_shape
    blocks = 2**32 // width // block_size
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(blocks, block_size, width, **options))
    table_and_lengths = spec((batch, keys // block_size), jnp.int32), spec((batch,), jnp.int32)
    return spec(q_shape, dtype), spec(q_shape[:3]), cache, *table_and_lengths


def launches(program):
    entry = program.text[program.text.index("\nENTRY") :]
    return len(re.findall(r" (?:fusion|custom-call|copy|sort)\(", entry))


def sorted_lengths(program):
    return {int(n) for n in re.findall(r"= \(?\w+\[[\d,]*?(\d+)\].* sort\(", program.text)}


def assert_overlaps(program, products):
    """Checks the loop over steps of 128 keys, which has so many products, and returns it."""
    assert "wgmma.mma_async instructions are serialized" not in program.assembler_report
    (code,) = program.sass_of("scores")
    step = code.innermost_loop_with(".GMMA")
    assert step.matching("UTMALDG"), "later keys are copied from within the loop"
    # Every product but the last is waited for while the next is in flight.
    in_flight = [int(wait.operands.split()[-1], 16) for wait in step.matching("WARPGROUP.DEPBAR")]
    assert [count > 0 for count in in_flight] == [True] * (products - 1) + [False]
    return step


@pytest.mark.parametrize(
    ("q_shape", "dtype", "options", "instructions"),
    [
        ((64, 1, 64, 128), jnp.float8_e4m3fn, {}, 240),
        ((64, 1, 64, 128), jnp.float32, {}, 480),
        ((64, 1, 5, 64), jnp.float16, {"quant_mode": 0, "block_size": 32}, 300),
        ((64, 1, 8, 64), jnp.bfloat16, {"quant_mode": 2, "block_size": 256}, 280),
    ],
    ids=["FP8", "float32", "MXFP8", "HiFloat8"],
)
def test_decoding(target, q_shape, dtype, options, instructions):
    """At a copy's bandwidth, a warp of an H100 has 670 cycles for 64 keys of 128 elements."""
    operands = operand_types(q_shape, dtype, **options)
    if not target.is_gpu and not os.environ.get("JAO_COMPILE_UNTRIED"):
        pytest.skip(
            "this kernel has never been compiled for a TPU; set JAO_COMPILE_UNTRIED=1 to try"
        )
    if target.is_gpu and target.name != "h100":
        with pytest.raises(jao.UnsupportedError, match="needs a Hopper GPU"):
            compile_kernel(target, jao.indexer_scores, *operands)
        return
    program, tiling = compile_kernel(target, jao.indexer_scores, *operands, registers=255)
    assert program.temporary_bytes < (4 if target.is_gpu else 32) * MB
    if not target.is_gpu:
        return
    step = assert_overlaps(program, products=2 * (2 if options.get("quant_mode") == 0 else 1))
    assert len(step) <= 2 * instructions
    assert program.resident_blocks >= 2
    # While a block multiplies one stage, the copies of all its others are in flight.
    assert program.resident_blocks * (tiling.stages - 1) * 128 * q_shape[3] >= 2**15
    if dtype == jnp.float8_e4m3fn:
        assert step.matching("QGMMA")
        assert not step.matching("HGMMA|F2F|HADD2|LDS"), "the threads never touch a key"
        assert launches(program) == 2  # The other one works out each query's limit.
    else:
        assert not step.matching("QGMMA"), "its sums would be narrower than float32"


def assert_sorts_only_the_chosen(program):
    """For the best 2048 of rows whose first round has segments of 16384."""
    assert sorted_lengths(program) == {2048}
    assert program.spilled_bytes == 0
    code = max(program.sass_of("top_k"), key=len)
    assert len(code.matching(r"LDG\.E\.128")) == 32  # All of a thread's 128 scores.
    search = code.innermost_loop_with("SHFL|REDUX")
    assert len(search) <= 2.5 * 128
    assert not search.matching("LDG")
    assert not code.matching(r"ATOM|RED\.|REDG")


def test_prefill_chooses_both_kernels_and_never_holds_all_scores(target):
    if target.name != "h100":
        pytest.skip("only this chip's kernel has been compiled")
    operands = operand_types((1, 16384, 64, 128), jnp.float8_e4m3fn)
    program = target.compile(functools.partial(jao.lightning_indexer, top_k=2048), *operands)
    assert program.temporary_bytes < 128 * MB  # The scores would take 2048.
    step = assert_overlaps(program, products=8)  # Four queries share each tile of keys.
    assert len(step) <= 8 * 170
    assert len(program.sass_of("top_k")) == 2  # One for each round.
    assert_sorts_only_the_chosen(program)


def test_earlier_gpus_choose_the_top_k_kernel(target):
    if not target.is_gpu or target.name == "h100":
        pytest.skip("the test of prefill covers Hopper, and a TPU has no such kernel")
    select = functools.partial(compute, BEST_POSITIONS, Request(None), top_k=2048)
    program = target.compile(select, spec((4, 1, 16384)), spec((4, 1), jnp.int32))
    assert launches(program) == 2
    assert program.temporary_bytes < 4 * 16384 * 4  # The size of the scores.
    assert_sorts_only_the_chosen(program)


def test_xla_does_not_copy_the_cache(target):
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(2**17, 64, 128))
    operands = spec((4, 1, 64, 128)), spec((4, 1, 64)), cache
    table_and_lengths = spec((4, 512), jnp.int32), spec((4,), jnp.int32)
    if target.is_gpu:
        pytest.skip("XLA tunes a GPU's matrix products on the device itself")
    assert (
        target.compile(jao.indexer_scores, *operands, *table_and_lengths).temporary_bytes < 256 * MB
    )
