"""The TPU kernel across its tilings, and what it shares with the GPU's, against float64 loops."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.bag.support import (
    assert_gradients_like_oracle,
    assert_like_oracle,
    draw_bags,
    draw_gradient_call,
    weights_if_sum,
)
from tests.support import ACCELERATOR_KERNELS, TPU_KERNELS, spec, tiled

pytestmark = pytest.mark.usefixtures("no_races")


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", TPU_KERNELS)
@pytest.mark.parametrize(
    ("mode", "rows", "dtype"),
    [("sum", 10, np.float32), ("max", 19, jnp.bfloat16), ("mean", 16, jnp.bfloat16)],
)
def test_tpu_bags_across_blocks_windows_and_the_ring(implementation, mode, rows, dtype):
    lengths = [0, 1, 3, 4, 5, 0, 9, 1, *[0] * 8, 2, 17, 0]
    table, indices, bounds = draw_bags(lengths, rows, 128, dtype)
    # The real compiler does not accept blocks and windows this small.
    small = {"bags_per_block": 8, "window": 4} if implementation == "interpret_tpu" else {}
    assert_like_oracle(
        table,
        indices,
        bounds[:-1],
        mode=mode,
        padding_idx=2,
        per_sample_weights=weights_if_sum(mode, indices.size, dtype),
        implementation=tiled(implementation, rows_in_flight=4, **small),
    )


def test_the_tpu_kernel_is_supported_but_never_chosen():
    operands = spec((1000, 128)), spec((16, 4), jnp.int32)
    (automatic,) = jao.explain(jao.embedding_bag, *operands, device="v5e")
    assert automatic.implementation == "xla"
    assert "has not been compiled for a TPU" in automatic.declined["pallas_tpu"]
    named = functools.partial(jao.embedding_bag, implementation="pallas_tpu")
    assert jao.explain(named, *operands, device="v5e")[0].implementation == "pallas_tpu"


@pytest.mark.thorough
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
def test_kernels_in_64_bit_mode(implementation):
    table, indices, bounds = draw_bags([3, 0, 2], 5, 128)
    assert_like_oracle(table, indices, bounds[:-1], mode="max", implementation=implementation)
    with pytest.raises(jao.UnsupportedError, match="float64"):
        jao.embedding_bag(table.astype(np.float64), [[0]], implementation=implementation)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
def test_the_gradient_of_a_kernels_maximum(implementation):
    call = draw_gradient_call("max", np.float32, rows=9, by_frequency=True, width=128)
    assert_gradients_like_oracle(*call, implementation)
