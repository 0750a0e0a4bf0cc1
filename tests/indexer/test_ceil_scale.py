"""Mode 3 with `ceil_scale`, which follows vLLM's rule for scales."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.indexer import oracle
from tests.indexer.support import assert_writes_like_oracle, keys_of_every_magnitude
from tests.support import (
    ACCELERATOR_KERNELS,
    XLA_AND_CPU,
    assert_matches,
    spec,
    thorough,
)

pytestmark = pytest.mark.usefixtures("no_races")


def keys_around_each_step(element_format, dtype, every=1):
    """Groups of 32 whose largest element just fits a scale, or is the float below or above that."""
    limits, unsigned = jnp.finfo(dtype), f"u{np.dtype(dtype).itemsize}"
    steps = np.ldexp(oracle.FP4[element_format][-1], np.arange(-130, 128))
    steps = steps[(steps > 8 * float(limits.smallest_subnormal)) & (steps < float(limits.max))]
    bits = steps[::every].astype(dtype).view(unsigned)
    largest = np.concatenate([bits - 1, bits, bits + 1]).view(dtype)
    largest = np.append(largest, np.array(limits.max, dtype)).astype(np.float64)
    fractions = np.random.default_rng(0).uniform(-1, 1, (len(largest), 64))
    fractions[:, [3, 40]] = 1, -1
    return (largest[:, None] * fractions).astype(dtype)


def assert_writes_with_ceil_scale(x, element_format, implementation):
    slots = np.arange(len(x))
    count = len(x) + -len(x) % 4
    assert_writes_like_oracle(x, slots, count, 3, element_format, implementation, ceil_scale=True)


@pytest.mark.parametrize("implementation", ["reference", *XLA_AND_CPU])
@pytest.mark.parametrize(
    ("element_format", "dtype"),
    [
        ("e2m1", np.float32),
        thorough("e2m1", np.float16),
        thorough("e1m2", jnp.bfloat16),
        thorough("e1m2", np.float16),
    ],
)
def test_every_magnitude_and_each_step_of_the_scale(element_format, dtype, implementation):
    parts = keys_of_every_magnitude(1000, 64, dtype), keys_around_each_step(element_format, dtype)
    assert_writes_with_ceil_scale(np.concatenate(parts), element_format, implementation)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
@pytest.mark.parametrize(
    ("element_format", "dtype"), [("e2m1", jnp.bfloat16), ("e1m2", np.float32)]
)
def test_the_accelerators_kernels(element_format, dtype, implementation):
    near_steps = keys_around_each_step(element_format, dtype, every=32)
    x = np.concatenate([keys_of_every_magnitude(24, 64, dtype), near_steps])
    assert_writes_with_ceil_scale(x, element_format, implementation)


def test_vllms_float32_arithmetic_gives_the_same_bytes_for_every_bfloat16():
    """vLLM quantises bfloat16 keys, and its conversion to E2M1 rounds as ml_dtypes' does."""
    largest = np.arange(0x7F80, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    x = (largest[:, None] * np.linspace(-1, 1, 32, dtype=np.float32)).astype(jnp.bfloat16)
    amax = np.maximum(largest, np.float32(6 * 2.0**-126))[:, None]
    exponent = np.ceil(np.log2(amax * np.float32(1 / 6))).astype(np.int32)
    codes = np.ldexp(x.astype(np.float32), -exponent).astype(jnp.float4_e2m1fn).view(np.uint8)

    x, options = x.reshape(-1, 128), {"quant_mode": 3, "ceil_scale": True}
    cache = jao.IndexerCache.from_vllm(np.zeros((1, len(x), 68), np.uint8), **options)
    packed = cache.write(x, np.arange(len(x))).to_vllm()
    parts = (codes[:, ::2] | codes[:, 1::2] << 4).ravel(), (exponent + 127).astype(np.uint8).ravel()
    assert_matches(packed.ravel(), np.concatenate(parts))


@pytest.mark.parametrize(("ceil_scale", "expected"), [(False, 6), (True, 8)])
def test_a_value_that_canns_rule_clips(ceil_scale, expected):
    cache = jao.IndexerCache.empty(1, 1, 32, quant_mode="mxfp4", ceil_scale=ceil_scale)
    assert cache.write(np.full((1, 32), 7.75), [0]).read([0]).tolist() == [[expected] * 32]


@pytest.mark.parametrize(("ceil_scale", "chosen"), [(False, "pallas_tpu"), (True, "xla")])
def test_the_tpu_kernel_is_chosen_only_for_the_rule_that_has_been_compiled(ceil_scale, chosen):
    options = {"quant_mode": 3, "ceil_scale": ceil_scale}
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(4, 64, 128, **options))
    operands = cache, spec((64, 128)), spec((64,), jnp.int32)
    assert jao.explain(jao.IndexerCache.write, *operands, device="v5e")[0].implementation == chosen
