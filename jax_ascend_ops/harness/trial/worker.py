"""A worker: a process that runs steps, and tells the supervisor what it is about to risk.

Its messages are tuples:
    ("ready", machine)         It has opened the device.
    ("doing", part, deadline)  A crash now belongs to `part`, and so does silence past `deadline`.
    ("waiting", timed)         It wants to start or to stop timing. The reply is more parts to skip.
    ("failed", part, text)
    ("record", fields)         These belong in the step's result.
    ("finished",)
"""

import faulthandler
import functools
import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from multiprocessing.connection import Connection
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jax_ascend_ops.harness import host
from jax_ascend_ops.harness.info import describe_machine
from jax_ascend_ops.harness.monitor import Monitor, T
from jax_ascend_ops.harness.trial.report import WHOLE_STEP
from jax_ascend_ops.testing.outcome import describe_error

Job: TypeAlias = Callable[["WorkerMonitor"], None]
# Returns the job of each step by the step's name. Every worker calls it, so it must be picklable.
JobLister: TypeAlias = Callable[[], Mapping[str, Job]]


class Timeouts(NamedTuple):
    """The seconds after which a worker counts as hung.

    Attributes:
        part: For its start, or one part of a step, such as compiling and trying one program.
            A part that only times gets half of it.
        execution: For one call of a compiled program.
    """

    part: float = 120
    execution: float = 25


class WorkerMonitor(Monitor):
    """Reports each part of one step, and skips those that have failed before."""

    def __init__(self, pipe: Connection, timeouts: Timeouts, skipped: Collection[str]) -> None:
        super().__init__()
        self._pipe, self._timeouts, self._skipped = pipe, timeouts, set(skipped)
        self._part, self._is_timing = WHOLE_STEP, False

    def attempt(self, part: str, work: Callable[[], T], *, timed: bool = False) -> T | None:
        if part in self._skipped:
            return None
        if timed != self._is_timing:
            faulthandler.cancel_dump_traceback_later()
            self._pipe.send(("waiting", timed))
            self._skipped |= self._pipe.recv()
            self._is_timing = timed
        outer, self._part, result = self._part, part, None
        self._announce(self._timeouts.part / 2 if timed else self._timeouts.part)
        try:
            result = work()
        except Exception as error:
            self.fail(part, f"{describe_error(error)}\n{traceback.format_exc()}")
        _exit_if_device_is_lost()
        self._part = outer
        self._announce(self._timeouts.part)
        return result

    def execute(self, compiled: Callable[[], T]) -> T:
        self._announce(self._timeouts.execution)
        result = compiled()
        self._announce(self._timeouts.part)
        return result

    def fail(self, part: str, description: str) -> None:
        super().fail(part, description)
        self._pipe.send(("failed", part, description))

    def record(self, **fields: object) -> None:
        """Adds to the step's result at once, so that a later crash does not lose it."""
        self._pipe.send(("record", fields))

    def _announce(self, seconds: float) -> None:
        self._pipe.send(("doing", self._part, time.time() + seconds))
        # This works while a call holds the GIL, and also if the supervisor has been killed.
        faulthandler.dump_traceback_later(seconds, exit=True)


def _exit_if_device_is_lost() -> None:
    """After a bad address in a kernel every CUDA call fails, and only a new process can go on."""
    try:
        np.asarray(-jax.device_put(np.ones(1, np.float32)))
    except Exception:
        traceback.print_exc()
        print("this process can no longer use the device", file=sys.stderr, flush=True)
        os._exit(1)


def serve(list_jobs: JobLister, timeouts: Timeouts, log: str, pipe: Connection) -> None:
    """Runs the job of each `(step's name, parts to skip)` that arrives. Output goes to `log`."""
    with open(log, "ab") as file:
        for descriptor in (1, 2):  # Compilers and drivers write to these directly.
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    faulthandler.dump_traceback_later(timeouts.part, exit=True)
    # By default the first process would take most of a GPU's memory from the others and PyTorch.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_traceback_filtering", "off")
    host.enable()
    jobs = list_jobs()
    pipe.send(("ready", describe_machine()))
    while True:
        faulthandler.cancel_dump_traceback_later()
        name, skipped = pipe.recv()
        monitor = WorkerMonitor(pipe, timeouts, skipped)
        monitor.attempt(WHOLE_STEP, functools.partial(jobs[name], monitor))
        gc.collect()  # This frees the step's arrays before another worker needs the memory.
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        sys.stdout.flush()
        pipe.send(("finished",))
