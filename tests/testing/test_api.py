"""The public functions of `jao.testing`."""

import functools

import jax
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


@pytest.mark.parametrize(
    "tolerance", [1e-2, np.float32(1e-2), jnp.bfloat16(1e-2), {np.float32: 1e-2}], ids=str
)
def test_a_number_is_a_tolerance_that_masks_do_not_widen(tolerance):
    def agrees(factor, **options):
        def logits(factor):
            return np.float32([0.5 * factor, -2 * factor, -1e9, 3 * factor])

        return testing.compare(lambda: logits(factor), against=lambda: logits(1), **options).ok

    assert not agrees(1.009)
    assert agrees(1.009, tolerance=tolerance)
    assert not agrees(1.011, tolerance=tolerance)
    assert agrees(1, tolerance=0)
    assert not agrees(1 + 2**-22, tolerance=0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.negative(x),
        jnp.negative,
        jax.jit(lambda x: -x),
        jax.vmap(lambda x: -x),
        functools.partial(jnp.multiply, -1),
        jao.fuse(lambda x: -x),
        lambda *args, **kwargs: np.negative(*args, **kwargs),
    ],
    ids=["function", "ufunc", "jit", "vmap", "partial", "fuse", "kwargs"],
)
def test_a_plain_function_against_a_plain_reference(fn):
    testing.assert_agree(fn, TABLE, against=np.negative)
    with pytest.raises(AssertionError, match="5 of 6 elements differ"):
        testing.assert_agree(fn, TABLE, against=np.abs)
    with pytest.raises(TypeError, match="against must be the function to compare it with"):
        testing.compare(fn, TABLE)


def test_a_wrapper_that_adds_implementation_is_not_plain():
    @functools.wraps(jnp.sin)
    def sine(x, implementation):
        return jao.elewise.sin(x, implementation=implementation)

    assert testing.compare(sine, TABLE, against=np.sin).outcomes["xla"].status == "passed"


def test_a_numpy_reference_is_narrowed_only_as_jax_would_narrow_it():
    def agrees(actual, expected):
        return testing.compare(lambda: actual, against=lambda: expected).ok

    assert agrees([jnp.float32(1 / 3), jnp.arange(3)], [np.float64(1 / 3), np.arange(3)])
    assert agrees(jnp.float32(1 / 3), 1 / 3)
    assert not agrees(jnp.bfloat16(1), np.float64(1))
    assert not agrees(jnp.int32(5), np.int64(2**32 + 5))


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
        ({"implementations": np.sin}, "implementations must be one name or several"),
        ({"implementation": "xla"}, "implementation='xla' would run in place of"),
        ({"tolerance": "1e-3"}, "must be a Tolerance"),
        ({"tolerance": {np.float32: True}}, "must be a Tolerance"),
        ({"tolerance": -1}, "tolerance must be finite, and 0 or more; got -1"),
        ({"tolerance": np.nan}, "tolerance must be finite"),
        ({"mode": "min"}, "mode must be"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        testing.compare(jao.embedding_bag, TABLE, INDICES, **options)
