"""The shapes, dtypes and attributes of CANN's own tests, with random values in their ranges."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.bag.support import MODES, assert_like_oracle
from tests.sampling import sample_product
from tests.support import cpu_kernels, upstream_cases

pytestmark = pytest.mark.thorough

CASES = upstream_cases("embedding_bag_cases.json")
PARTS = 12


def draw_array(rng, described):
    dtype = jnp.dtype(described["dtype"])
    low, high = map(float, described["range"])
    if jnp.issubdtype(dtype, jnp.integer):
        high = min(high, np.iinfo(dtype).max)
        return rng.integers(low, high, described["shape"], endpoint=True).astype(dtype)
    if low == high:
        return np.full(described["shape"], low, dtype)
    return rng.uniform(low, high, described["shape"]).astype(dtype)


def assert_case_like_oracle(case, implementation):
    rng = np.random.default_rng(0)
    weight, indices, offsets, weights = (
        case[name] and draw_array(rng, case[name])
        for name in ("weight", "indices", "offsets", "per_sample_weights")
    )
    include_last_offset = case["include_last_offset"] and offsets.size > 1
    if indices.ndim == 1:  # Make the random offsets valid.
        offsets.sort()
        offsets[0] = 0
        if include_last_offset:
            if indices.size > np.iinfo(offsets.dtype).max:
                offsets = offsets.astype(np.int32)
            offsets[-1] = indices.size
    longest = np.diff([*offsets, indices.size]).max() if indices.ndim == 1 else indices.shape[1]
    assert_like_oracle(
        weight,
        indices,
        offsets,
        mode=case["mode"],
        per_sample_weights=weights,
        include_last_offset=include_last_offset,
        padding_idx=case["padding_idx"],
        scale_grad_by_freq=case["scale_grad_by_freq"],
        absolute=1e-6 * longest * float(np.abs(weight.astype(np.float32)).max()),
        implementation=implementation,
    )


@cpu_kernels
@pytest.mark.parametrize("case", CASES)
def test_the_cpu_kernel(case):
    assert_case_like_oracle(case, "pallas_cpu")


@pytest.mark.parametrize("mode", MODES)
@sample_product(1, part=range(PARTS))
def test_xla(mode, part):
    """XLA takes over a second to compile each case, so a run takes only some of each mode's."""
    cases = [param.values[0] for param in CASES]
    if None in cases:
        pytest.skip("CANN's cases are not in ../shared/vectors")
    for case in [case for case in cases if case["mode"] == mode][part::PARTS]:
        assert_case_like_oracle(case, "xla")
