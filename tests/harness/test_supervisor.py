"""The supervisor keeps a trial going when workers crash, hang or lose the device."""

import functools
import os
import signal
import time

import jax
import pytest

from jax_ascend_ops.harness.trial import supervisor as supervisor_module
from jax_ascend_ops.harness.trial.report import Step
from jax_ascend_ops.harness.trial.supervisor import CannotStart, Supervisor
from jax_ascend_ops.harness.trial.worker import Timeouts

pytestmark = pytest.mark.thorough


def crash():
    os.write(2, b"last words")
    os.kill(os.getpid(), signal.SIGSEGV)


def lose_the_device():
    jax.device_put = None  # As after a bad address on a GPU, every later use raises.
    raise RuntimeError("illegal address")


def faulty(monitor):
    monitor.attempt("crashes", crash)
    monitor.attempt("hangs", lambda: monitor.execute(lambda: time.sleep(600)))
    monitor.attempt("poisons", lose_the_device)
    monitor.attempt("raises", lambda: 1 / 0)
    monitor.record(last=monitor.attempt("works", lambda: 7))


def timed(seconds, monitor):
    def span():
        start = time.time()
        time.sleep(seconds)
        return start, time.time()

    kinds = False, True, False, True
    monitor.record(spans=[(kind, monitor.attempt("part", span, timed=kind)) for kind in kinds])


def list_jobs():
    return {
        "check / faulty": faulty,
        "check / endless": lambda monitor: time.sleep(600),
        "check / quick": functools.partial(timed, 0.15),
        "check / slow": functools.partial(timed, 0.3),
    }


@pytest.fixture(scope="module")
def run():
    """A function that runs steps by name. Tests share its two workers, which are slow to start."""
    with Supervisor(list_jobs, time.time() + 3600, Timeouts(execution=0.2)) as supervisor:
        supervisor.size = 2

        def run(*names):
            supervisor.run(steps := [Step("check", name) for name in names])
            return steps

        yield run


def test_near_the_deadline_a_slow_step_does_not_keep_others_from_being_timed(monkeypatch):
    monkeypatch.setattr(supervisor_module, "_SECONDS_TO_TIME", 3600)
    with Supervisor(list_jobs, time.time() + 600, Timeouts()) as supervisor:
        supervisor.size, (quick, endless) = 2, [Step("check", x) for x in ("quick", "endless")]

        def stop_once_timed():
            if quick.status == "passed":
                raise InterruptedError

        with pytest.raises(InterruptedError):
            supervisor.run([quick, endless], on_progress=stop_once_timed)
    assert (endless.status, endless.failures) == ("not tried", {})


def test_workers_prepare_side_by_side_and_time_alone(run):
    quick, slow = (step.result["spans"] for step in run("quick", "slow"))
    overlapping = {
        (kind, other_kind)
        for kind, (start, end) in quick
        for other_kind, (other_start, other_end) in slow
        if start < other_end and other_start < end
    }
    assert overlapping == {(False, False)}


def test_a_step_goes_on_without_each_part_that_failed(run):
    (step,) = run("faulty")
    assert (step.status, step.result, step.unfinished) == ("failed", {"last": 7}, 0)
    expected = {
        "crashes": ["killed by SIGSEGV", "last words", "in crash"],
        "hangs": ["timed out", "in faulty"],
        "poisons": ["illegal address", "in lose_the_device", "can no longer use the device"],
        "raises": ["ZeroDivisionError", "Traceback"],
    }
    assert step.failures.keys() == expected.keys()
    for part, texts in expected.items():
        assert [text for text in texts if text not in step.failures[part]] == []


def test_no_step_is_blamed_if_workers_cannot_start(monkeypatch):
    monkeypatch.setattr(f"{Supervisor.__module__}._MAX_FAILED_STARTS", 1)
    step = Step("check", "quick")
    supervisor = Supervisor(functools.partial(int, "no driver"), time.time() + 300, Timeouts())
    with supervisor, pytest.raises(CannotStart, match="no driver"):
        supervisor.run([step])
    assert (step.status, step.failures) == ("not tried", {})
