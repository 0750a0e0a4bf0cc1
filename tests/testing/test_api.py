"""The public functions of `jao.testing`."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops import testing

TABLE, INDICES = np.float32([[1, 2], [3, 4], [1e-3, 0]]), np.int32([[0, 1], [2, 2]])


def test_named_implementations_pass_or_decline():
    report = testing.compare(
        jao.embedding_bag,
        TABLE,
        INDICES,
        mode="sum",
        implementations=[None, "xla", "interpret_tpu"],
    )
    statuses = {name: outcome.status for name, outcome in report.outcomes.items()}
    assert statuses == {None: "passed", "xla": "passed", "interpret_tpu": "declined"}
    assert report.ok
    assert "128" in report.outcomes["interpret_tpu"].detail
    assert report.outcomes["interpret_tpu"].detail in repr(report)
    with pytest.raises(AssertionError, match="interpret_tpu  declined"):
        testing.assert_agree(jao.embedding_bag, TABLE, INDICES, implementations=statuses.keys())
    assert not testing.compare(jao.embedding_bag, TABLE, INDICES, implementations="interpret_tpu")


def test_a_users_own_functions_are_compared_too():
    mine = {
        "right": lambda table, indices: table[indices].mean(1),
        "wrong": lambda table, indices: table[indices[:, 0]],
        "broken": lambda table, indices: table[9],
    }
    right, wrong, broken = testing.compare(
        jao.embedding_bag, TABLE, INDICES, implementations=mine
    ).outcomes.values()
    assert (right.status, wrong.status, broken.status) == ("passed", "FAILED", "FAILED")
    assert wrong.error == 1
    assert "2 of 4 elements differ, first at [0, 0]" in wrong.detail
    assert "IndexError" in broken.detail
    testing.assert_agree(jao.embedding_bag, TABLE, INDICES, against=mine["right"])
    with pytest.raises(AssertionError, match=r"xla +FAILED"):
        testing.assert_agree(jao.embedding_bag, TABLE, INDICES, against=mine["wrong"])


@pytest.mark.parametrize(
    ("dtype", "near", "far"),
    [
        (np.float32, 64.0005, 64.002),
        (np.float16, 64.125, 64.25),
        (jnp.bfloat16, 65, 66),
        (jnp.float8_e4m3fn, 64, 72),
        (np.int8, 64, 65),
        (np.complex64, 64, 64 + 1j),
    ],
)
def test_default_and_given_tolerances_by_dtype(dtype, near, far):
    def agrees(value, **options):
        def function(implementation):
            return np.array([64 if implementation == "reference" else value]).astype(dtype)

        return testing.compare(function, **options).ok

    assert agrees(near)
    assert not agrees(far)
    is_float = dtype not in (np.int8, np.complex64)
    assert agrees(far, tolerance={dtype: testing.Tolerance(absolute=8)}) or not is_float
    assert agrees(near, tolerance=testing.Tolerance()) == (near == 64)


def test_the_callers_arrays_survive_donation():
    cache, x = jao.IndexerCache.empty(2, 4, 32), np.ones((1, 32), np.float32)
    testing.assert_agree(jao.IndexerCache.write, cache, x, np.int32([3]), donate=True)
    assert not cache.read([3]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"implementations": ["triton"]}, "implementation must be None or one of"),
        ({"implementations": []}, "nothing to compare"),
        ({"against": lambda *_: None}, "nothing to compare"),
        ({"tolerance": 1e-3}, "must be a Tolerance"),
        ({"mode": "min"}, "mode must be"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        testing.compare(jao.embedding_bag, TABLE, INDICES, **options)
