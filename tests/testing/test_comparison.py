"""The comparison of two results, on which `jao.testing`, `check` and these tests all rely."""

import numpy as np
import pytest

from jax_ascend_ops.testing.comparison import EXACT, Tolerance, compare


def mismatch(actual, expected, tolerance=EXACT):
    return compare(np.float32(actual), np.float32(expected), tolerance).mismatch


def test_a_mismatch_says_how_many_where_and_by_how_much():
    assert mismatch([[1, 2.5], [7, np.nan]], [[1, 2], [3, 4]]) == (
        "result: 3 of 4 elements differ, first at [0, 1] (got 2.5, expected 2.0), "
        "largest difference 4 at [1, 0] (got 7.0, expected 3.0), 1 of them with NaN or infinity"
    )


def test_shapes_and_dtypes_must_match():
    assert "got float32[1], expected float32[2]" in mismatch([1], [1, 1])
    assert compare(np.int32([0]), np.float32([0]), Tolerance(absolute=1)).mismatch


def test_special_values():
    assert mismatch([np.nan, np.inf], [-np.nan, np.inf]) is None
    assert mismatch([-0.0], [0.0])
    assert mismatch([np.inf], [-np.inf], Tolerance(absolute=1))
    assert mismatch([np.nan], [1], Tolerance(absolute=np.inf))


def test_the_terms_of_a_tolerance_add_up():
    assert mismatch([1 + 2**-22], [1], Tolerance(ulps=2)) is None
    assert mismatch([1 + 2**-22], [1], Tolerance(ulps=1))
    assert mismatch([1 + 2**-22], [1], Tolerance(ulps=1, absolute=2**-23)) is None
    assert mismatch([2, -8, np.inf], [1, -8, np.inf], Tolerance(of_largest=1 / 8)) is None
    assert mismatch([2, -8, np.inf], [1, -8, np.inf], Tolerance(of_largest=1 / 9))


@pytest.mark.parametrize("value", [-1, np.nan])
def test_a_tolerance_is_never_negative_or_nan(value):
    with pytest.raises(ValueError, match="ulps must be 0 or more"):
        Tolerance(ulps=value)


def test_dict_keys_must_match_but_sequence_types_need_not():
    found = compare({"b": 1, "c": 2}, {"a": 1, "b": 2}, EXACT).mismatch
    assert found == "got result['b'], expected result['a']"
    assert compare([1, 2], (1, 2), EXACT).mismatch is None
    assert compare([1], (1, 2), EXACT).mismatch == "1 results, expected 2"
