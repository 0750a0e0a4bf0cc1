"""The cases of `python -m jax_ascend_ops check` pass, for every operator."""

import jax
import pytest

from jax_ascend_ops.core.implementations import IMPLEMENTATIONS
from jax_ascend_ops.harness.cases import all_suites
from jax_ascend_ops.harness.check import check_case
from tests.core.operators import for_each_operator, has_empty_array
from tests.support import ACCELERATOR_KERNELS, CPU_KERNEL, XLA_AND_CPU, assert_matches


def all_cases(operator, implementation, cases):
    return cases


def cases_for_a_kernel(operator, implementation, cases):
    cases = [case for case in cases if not has_empty_array(case)]
    if not IMPLEMENTATIONS[implementation].interpreted:
        return cases
    return [case for case in cases if not case.is_too_large_to_interpret]


@for_each_operator(XLA_AND_CPU, all_cases, by_default=["xla", "pallas_cpu"])
def test_xla_and_the_cpu_kernel_agree_with_the_reference(operator, case, implementation):
    """All three must also work for users who have turned implicit promotion off."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        outcome = check_case(case, implementation)
    assert outcome.status == "passed", outcome.detail


@for_each_operator(ACCELERATOR_KERNELS, cases_for_a_kernel, sample=1)
def test_gpu_and_tpu_kernels_agree_with_the_reference(operator, case, implementation):
    outcome = check_case(case, implementation)
    if outcome.status == "declined" and not IMPLEMENTATIONS[implementation].interpreted:
        # The families declare what an H100 and a v5e support. This chip may be an older one.
        pytest.skip(outcome.detail)
    assert outcome.status == "passed", outcome.detail


def test_a_large_case_is_not_interpreted():
    cases = [case for suite in all_suites() for case in suite.cases]
    large = [case for case in cases if case.is_too_large_to_interpret]
    assert {check_case(case, "interpret_tpu").status for case in large} == {"declined"}


@for_each_operator([CPU_KERNEL], lambda operator, implementation, cases: cases[:1])
@pytest.mark.thorough
def test_the_cpu_kernel_runs_at_compile_time(operator, case, implementation):
    arrays = case.arrays()
    jax.clear_caches()  # so that the operator is traced again, inside the context
    with jax.ensure_compile_time_eval():
        results = case.function(*arrays, implementation=implementation)
    assert_matches(results, case.function(*arrays, implementation="reference"), case.tolerance)
