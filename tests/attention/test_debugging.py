"""JAX's debugging modes have no objection to valid input, and still find a real NaN."""

import jax
import numpy as np
import pytest
from jax.experimental import checkify

from tests.attention.support import LATENT, PAGED_GQA, Problem

pytestmark = pytest.mark.thorough


def checked(function, *arguments, checks=checkify.all_checks):
    error, result = jax.jit(checkify.checkify(function, checks))(*arguments)
    error.throw()
    return result


def with_float_checks(function, *arguments):
    """JAX's index checks fail to trace a gather inside the reference's `jax.checkpoint`."""
    return checked(function, *arguments, checks=checkify.float_checks)


def op_by_op(function, *arguments):
    with jax.debug_nans(True), jax.disable_jit():
        return function(*arguments)


@pytest.mark.parametrize(
    ("form", "implementation", "debugged"),
    [
        (PAGED_GQA, None, checked),
        (PAGED_GQA, None, op_by_op),
        (PAGED_GQA, "reference", with_float_checks),
    ],
)
def test_both_passes(form, implementation, debugged):
    """There are skipped entries, queries that keep nothing, and unused table entries."""
    problem = Problem.draw(form)
    problem.block_table[2, 1:] = -1, 99, 2**31 - 1
    problem.sinks[:2] = -np.inf, np.inf
    results = debugged(lambda x: x.both_passes(implementation), problem.stored())
    problem.assert_correct(results)


def test_debug_nans_passes_over_a_stale_nan_and_finds_a_kept_one():
    problem = Problem.draw(LATENT).with_nan_in_all_that_is_skipped()
    problem.q = np.nan_to_num(problem.q)
    stored = problem.stored()
    with jax.debug_nans(True):
        problem.assert_correct({"out": stored.attend()[0]})
        with pytest.raises(FloatingPointError):
            stored.attend(indices=np.zeros_like(problem.indices))
