"""Finds every family's `programs.py`, and parametrises tests over the operators and their cases."""

import functools
import importlib

import numpy as np
import pytest

from jax_ascend_ops.core.implementations import IMPLEMENTATIONS
from jax_ascend_ops.harness.cases import all_suites
from tests import sampling
from tests.support import ROOT

_FOLDERS = sorted({path.parent.name for path in ROOT.glob("tests/*/programs.py")} - {"core"})
FAMILIES = {name: importlib.import_module(f"tests.{name}.programs").OPERATORS for name in _FOLDERS}
OPERATORS = [operator for operators in FAMILIES.values() for operator in operators]


def check_cases(operator):
    """The cases that `python -m jax_ascend_ops check` runs for the operator."""
    suites = [suite for suite in all_suites() if suite.operator == operator.name]
    return [case for suite in suites for case in suite.cases]


@functools.cache
def numpy_arrays(case):
    """Arrays of the case's shapes and dtypes. Making them does not start a JAX backend."""
    return case.make(np.random.default_rng(0))


def has_empty_array(case):
    return not all(x.size for x in numpy_arrays(case))


def must_support(operator, implementation, case):
    """Whether the family declares that the implementation supports the case."""
    platform = implementation and IMPLEMENTATIONS[implementation].platform
    if platform is None:
        return True
    return platform in operator.kernels and operator.kernels[platform](*numpy_arrays(case))


def for_each_operator(implementations, select, *, sample=None, by_default=()):
    """Parametrises a test with `operator`, `case` and `implementation`.

    The test runs for every operator and implementation that has a selected case. Only cases are
    sampled, and separately for each such pair, which `tests.sampling.sample_cases` cannot express.

    Args:
        implementations: Names, or `pytest.param`s of them.
        select: `(operator, implementation, supported_cases) ->` the cases that the test applies to.
        sample: How many of them run at `--sample-factor=1`, or None for all. The first always runs.
        by_default: The implementations on which each operator's first case is not `thorough`.
            For an operator that `is_quick`, that holds on every implementation.
    """

    def parameters(seed, factor):
        for operator in OPERATORS:
            runs = []
            cases = check_cases(operator)
            for each in implementations:
                name, marks = _name_and_marks(each)
                supported = [case for case in cases if must_support(operator, name, case)]
                selected = select(operator, name, supported)
                if sample is not None:
                    selected = _sample(selected, sample * factor, f"{seed} {operator.name} {name}")
                for case in selected:
                    is_default = case is selected[0] and (operator.is_quick or name in by_default)
                    tier = [] if is_default else [pytest.mark.thorough]
                    label = f"{operator.name}: {case.name}-{name}"
                    runs.append(pytest.param(operator, case, name, id=label, marks=[*marks, *tier]))
            # The runs of one case are adjacent, so that they share its reference results.
            yield from sorted(runs, key=lambda run: cases.index(run.values[1]))

    def decorate(test):
        test.operator_parameters = parameters
        return test

    return decorate


def _name_and_marks(implementation):
    if implementation is None or isinstance(implementation, str):
        return implementation, ()
    return implementation.values[0], implementation.marks


def _sample(cases, count, seed):
    first, others = cases[:1], cases[1:]
    drawn = sampling.draw([(case.name,) for case in others], count - 1, seed)
    return first + [others[index] for index in drawn]


def parametrise(metafunc):
    """Applies `for_each_operator`, once the seed and the factor are known."""
    if parameters := getattr(metafunc.function, "operator_parameters", None):
        option = metafunc.config.option
        seed = f"{option.sample_seed} {metafunc.definition.name}"
        runs = list(parameters(seed, option.sample_factor))
        metafunc.parametrize(("operator", "case", "implementation"), runs)


def program_parameters():
    """Every operator's programs. Those of an operator that `is_quick` are not `thorough`."""
    return [
        pytest.param(each, id=each.name, marks=[] if operator.is_quick else [pytest.mark.thorough])
        for operator in OPERATORS
        for each in operator.programs
    ]
