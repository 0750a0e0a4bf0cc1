"""What the tests of the commands share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.core.dispatch import operator_p
from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.harness.cases import all_suites
from jax_ascend_ops.harness.monitor import Monitor
from jax_ascend_ops.harness.suite import Workload, generator
from jax_ascend_ops.harness.trial import steps
from jax_ascend_ops.harness.trial.report import Report, source_digests
from jax_ascend_ops.testing.comparison import Tolerance
from tests.support import ROOT

RELEASED_TUNING = ROOT / "tests/data/tuning_v1.json"

SMALL_SINE = Workload(
    "small",
    make=lambda rng, scale: [[jax.device_put(np.arange(4 * scale, dtype=np.float32))]],
    ours=jao.elewise.sin,
    plain=jnp.sin,
    torch=lambda torch, x: torch.sin(x),
    bytes_moved=32,
    tolerance=Tolerance(ulps=5),
    headline=True,
    tuned=True,
)


def run_step(suites, step):
    """Runs a step of a trial in this process, and fills in its result and failures."""
    monitor = Monitor()
    monitor.record, monitor.failures = step.result.update, step.failures
    steps.jobs(lambda: suites)[step.name](monitor)
    return step


def report_of(steps):
    """A made-up trial of the current code."""
    name = "NVIDIA H100 PCIe"
    return Report("2030-01-01", name, "cuda", name, {}, source_digests(), steps)


def calls_in(function, *operands):
    """The operator calls in `function(*operands)`, internal steps included. Nothing is compiled."""
    equations = equations_of(jax.make_jaxpr(function)(*operands).jaxpr)
    return [each.params["call"] for each in equations if each.primitive is operator_p]


@functools.cache
def calls_of_case(case):
    """The distinct calls of a check case and of its gradient, under the automatic choice."""

    def program(*arrays):
        gradients = case.gradient(*arrays, implementation=None) if case.differentiable else ()
        return case.function(*arrays, implementation=None), gradients

    return list(dict.fromkeys(calls_in(program, *case.make(generator(case.name, 0)))))


def calls_of_all_cases():
    cases = [case for suite in all_suites() for case in suite.cases]
    return list(dict.fromkeys(call for case in cases for call in calls_of_case(case)))
