"""The shapes, dtypes and attributes of CANN's own tests, with random values in their ranges."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.bag.support import assert_like_oracle
from tests.support import XLA_AND_CPU, cann_cases

pytestmark = pytest.mark.thorough

CASES = cann_cases("embedding_bag_cases.json")


def draw_array(rng, described):
    dtype = jnp.dtype(described["dtype"])
    low, high = map(float, described["range"])
    if jnp.issubdtype(dtype, jnp.integer):
        high = min(high, np.iinfo(dtype).max)
        return rng.integers(low, high, described["shape"], endpoint=True).astype(dtype)
    if low == high:
        return np.full(described["shape"], low, dtype)
    return rng.uniform(low, high, described["shape"]).astype(dtype)


@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.parametrize("case", CASES)
def test_canns_case(case, implementation):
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
