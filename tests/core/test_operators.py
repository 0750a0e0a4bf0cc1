"""Every public operator is described in a `tests/<family>/programs.py`, and described correctly."""

import functools
import inspect

import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core.implementations import COMPILED_KERNELS
from jax_ascend_ops.harness.cases import all_suites
from tests.core.operators import OPERATORS, check_cases, has_empty_array, must_support, numpy_arrays
from tests.support import cpu_kernels, needs_gpu_kernels, spec

each_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)


def test_every_public_operator_is_described():
    """An operator is a public function that takes `implementation`."""
    public = [
        name
        for module in (jao, jao.elewise)
        for name in module.__all__
        if inspect.isfunction(function := getattr(module, name))
        and "implementation" in inspect.signature(function).parameters
    ]
    functions = [operator for operator in OPERATORS if operator.method is None]
    described = [name for operator in functions for name in (operator.name, *operator.variants)]
    assert sorted(described) == sorted(public)
    for method in filter(None, (operator.method for operator in OPERATORS)):
        assert "implementation" in inspect.signature(method).parameters


def test_the_described_operators_are_those_with_check_cases():
    assert {operator.name for operator in OPERATORS} == {suite.operator for suite in all_suites()}


@each_operator
def test_no_shared_test_is_left_without_input(operator):
    assert operator.programs
    cases = [case for case in check_cases(operator) if not has_empty_array(case)]
    assert cases
    for platform in operator.kernels:
        kernel = COMPILED_KERNELS[platform].name
        assert any(must_support(operator, kernel, case) for case in cases), kernel
    if operator.transformed_like:
        (substitute,) = (each for each in OPERATORS if each.name == operator.transformed_like)
        assert substitute.transformed_like is None
        assert substitute.kernels.keys() == operator.kernels.keys()


@pytest.mark.parametrize(
    ("kernel", "device"),
    [
        pytest.param("pallas_cpu", "cpu", marks=cpu_kernels),
        pytest.param("pallas_gpu", "h100", marks=needs_gpu_kernels),
        ("pallas_tpu", "v5e"),
    ],
)
@each_operator
@pytest.mark.thorough
def test_a_kernel_declines_exactly_the_cases_that_its_family_expects(operator, kernel, device):
    """The other tests run a kernel only on the cases that it is declared to support."""
    for case in check_cases(operator):
        types = [spec(x.shape, x.dtype) for x in numpy_arrays(case)]
        function = functools.partial(case.function, implementation=kernel)
        try:
            jao.explain(function, *types, device=device)
        except jao.UnsupportedError as error:
            assert not must_support(operator, kernel, case), f"{case.name}: {error}"
        else:
            assert must_support(operator, kernel, case), f"{case.name} is now supported"
