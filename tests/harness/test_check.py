"""`check` and the run without a command: they must fail when an implementation is faulty."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.harness import cli
from jax_ascend_ops.harness.check import check_case
from jax_ascend_ops.harness.suite import Case, Suite
from jax_ascend_ops.pallas import compat
from jax_ascend_ops.pallas.backends.gpu.launch import launch
from jax_ascend_ops.pallas.compat import pl, pltpu
from jax_ascend_ops.testing.comparison import Tolerance
from tests.harness.support import SMALL_SINE
from tests.support import needs_gpu_kernels


def faulty_sine(x, *, implementation):
    y = jao.elewise.sin(x, implementation=implementation)
    return y if implementation == "reference" else y.at[2].add(1)


@pytest.mark.parametrize("command", [[], ["check", "sin", "--implementation", "xla"]])
@pytest.mark.parametrize(("function", "status"), [(jao.elewise.sin, 0), (faulty_sine, 1)])
def test_a_mismatch_is_printed_and_sets_the_exit_status(
    use_suites, capsys, command, function, status
):
    case = Case("small", function, lambda rng: [np.float32([0, 1, 2, 3])], Tolerance(ulps=5))
    use_suites(Suite("sin", [case], [dataclasses.replace(SMALL_SINE, ours=function)]))
    assert cli.main(command) == status
    assert ("1 of 4 elements differ, first at [2]" in capsys.readouterr().out) == bool(status)


def test_a_wrong_gradient_fails():
    def identity(x, *, implementation):
        return x if implementation == "reference" else jax.lax.stop_gradient(x)

    case = Case("identity", identity, lambda rng: [np.float32([1, 2])], differentiable=(0,))
    outcome = check_case(case, "xla")
    assert outcome.status == "FAILED"
    assert outcome.detail.startswith("gradient result[0]: 2 of 2 elements differ")


def gpu_copy(x, fault):
    def body(block, x_ref, y_ref):
        y_ref[0 if fault == "race" else block] = x_ref[block + (fault == "bounds")]

    return launch(body, jax.typeof(x), blocks=2, name="faulty", interpret=True)(x)


def tpu_copy(x, fault):
    def body(x_ref, y_ref, semaphore):
        start = pl.program_id(0) + (fault == "bounds")
        copy = pltpu.make_async_copy(x_ref.at[pl.ds(start, 2)], y_ref, semaphore)
        copy.start()
        if fault == "race":
            y_ref[...] = y_ref[...]
        copy.wait()

    return pl.pallas_call(
        body,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(1,),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.SemaphoreType.DMA],
        interpret=compat.tpu_interpreter(True),
    )(x)


@pytest.mark.parametrize(
    ("interpreter", "kernel"),
    [
        pytest.param("interpret_gpu", gpu_copy, marks=needs_gpu_kernels),
        ("interpret_tpu", tpu_copy),
    ],
)
def test_the_interpreters_catch_races_and_bad_addresses(interpreter, kernel):
    def copy(x, *, implementation, fault):
        return x if implementation == "reference" else kernel(x, fault)

    def outcome(fault):
        function = functools.partial(copy, fault=fault)
        case = Case("copy", function, lambda rng: [np.ones((2, 128), np.float32)])
        return check_case(case, interpreter)

    for fault in ("race", "bounds"):
        failed = outcome(fault)
        assert failed.status == "FAILED"
        assert fault in failed.detail.lower()
        assert outcome(None).status == "passed", "the interpreter must recover after a failure"
