"""Runs steps in several worker processes, and replaces any worker that crashes or hangs.

Workers compile and check side by side. Timing needs the machine to itself, so it goes in waves:
once one worker is ready to time, no new step starts, and when all have stopped they time in turn.
"""

import contextlib
import multiprocessing
import pathlib
import re
import signal
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Literal

from jax_ascend_ops.harness.bench import PROFILER
from jax_ascend_ops.harness.trial.report import WHOLE_STEP, Step
from jax_ascend_ops.harness.trial.worker import JobLister, Timeouts, serve

# A worker that hangs ends itself, with a dump of its stack. It is killed if that takes longer.
_GRACE_SECONDS = 3
_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|failed to allocate|ALLOC_FAILED|killed by SIGKILL", re.IGNORECASE
)
_SECONDS_TO_TIME = 6  # About what one waiting worker needs.
_MAX_FAILED_STARTS = 2
_POLL_SECONDS = 1


class CannotStart(Exception):
    """No worker can open the device. The message has the last one's output."""


class _Worker:
    """One process, and what the supervisor knows of it."""

    def __init__(self, list_jobs: JobLister, timeouts: Timeouts, folder: str) -> None:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as log:
            self._log = pathlib.Path(log.name)
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        arguments = list_jobs, timeouts, log.name, other_end
        self.process = context.Process(target=serve, args=arguments)
        self.process.start()
        other_end.close()  # Otherwise the pipe would stay open after the worker has died.
        self.is_ready = False
        self.state: Literal["working", "wants to time", "timing", "wants to work"] = "working"
        self.step: Step | None = None
        self.part, self.started, self.deadline = WHOLE_STEP, 0.0, 0.0

    @property
    def is_active(self) -> bool:
        return self.step is not None and self.state in ("working", "timing")

    def send(self, message: object, seconds: float) -> None:
        """Lets it go on, and gives it `seconds` to answer."""
        self.deadline = time.time() + seconds
        with contextlib.suppress(OSError):  # If it has died, the next read shows that.
            self.pipe.send(message)

    def take_output(self) -> str:
        """What it has printed since the last call."""
        with self._log.open("r+", errors="replace") as log:
            text = log.read()
            log.truncate(0)
        return text

    def with_output(self, failure: str) -> str:
        output = self.take_output()
        return f"{failure}\nThe process printed:\n{output}" if output else failure

    def cause_of_loss(self) -> str:
        if time.time() >= self.deadline:
            return "timed out"
        self.process.join(_GRACE_SECONDS)
        if (status := self.process.exitcode or 0) < 0:
            return f"the process was killed by {signal.Signals(-status).name}"
        return f"the process exited with status {status}"

    def close(self) -> None:
        self.process.kill()
        self.process.join(_GRACE_SECONDS)  # A process may be stuck in a driver for good.
        self.pipe.close()


class Supervisor(contextlib.AbstractContextManager["Supervisor"]):
    """Fills in the outcomes of steps until `deadline`, a `time.time()`.

    Attributes:
        size: The most workers to use at once.
        skipped: The parts that every step leaves out.
    """

    def __init__(self, list_jobs: JobLister, deadline: float, timeouts: Timeouts) -> None:
        self.size = 1
        self.skipped: set[str] = set()
        self._list_jobs, self._deadline, self._timeouts = list_jobs, deadline, timeouts
        self._logs = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._workers: list[_Worker] = []
        self._pending: list[Step] = []
        self._machine: str | None = None
        self._failed_starts = 0
        self._ran_out_of_memory: set[str] = set()

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.process.kill()  # They take a while to die, so all begin before any is awaited.
        for worker in list(self._workers):
            self._retire(worker)
        self._logs.cleanup()

    def run(
        self,
        steps: list[Step],
        rank: Callable[[Step], tuple[int, ...]] = lambda step: (),
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Runs the steps that are "not tried", the one of lowest `rank` first.

        Raises:
            CannotStart: If no worker can open the device any more.
        """
        self._pending = [step for step in steps if step.status == "not tried"]
        while (left := self._deadline - time.time()) > 0:
            self._schedule(rank)
            if not (active := [each for each in self._workers if each.is_active]):
                return
            on_progress()
            readable = wait([each.pipe for each in active], min(_POLL_SECONDS, left))
            for worker in active:
                if worker.pipe in readable:
                    self._receive(worker)
                elif time.time() >= worker.deadline + _GRACE_SECONDS and not worker.pipe.poll():
                    self._lose(worker, worker.cause_of_loss())

    def _schedule(self, rank: Callable[[Step], tuple[int, ...]]) -> None:
        """Lets the next worker time, or else sets all to work."""
        busy = [each for each in self._workers if each.step]
        if waiting := [each for each in busy if each.state == "wants to time"]:
            if self._deadline - time.time() < _SECONDS_TO_TIME * len(waiting):
                # What is compiled would be lost at the deadline. The others' steps stay untried.
                for worker in [each for each in busy if each.state == "working"]:
                    self._retire(worker)
            if not any(each.is_active for each in busy):
                waiting[0].state = "timing"
                waiting[0].send(self.skipped, self._timeouts.part)
            return
        if any(each.state == "timing" for each in busy):
            return
        for worker in busy:
            if worker.state == "wants to work":
                worker.state = "working"
                worker.send(self.skipped, self._timeouts.part)
        idle = [each for each in self._workers if not each.step]
        while idle and len(self._workers) > self.size:
            self._retire(idle.pop())
        while (step := min(self._untaken(), key=rank, default=None)) is not None:
            if not idle and len(self._workers) >= self.size:
                return
            if not idle:
                idle.append(_Worker(self._list_jobs, self._timeouts, self._logs.name))
                self._workers += idle
            worker = idle.pop()
            worker.step, worker.state, worker.part = step, "working", WHOLE_STEP
            worker.started = time.time()
            step.unfinished += 1
            worker.send((step.name, {*step.failures, *self.skipped}), self._timeouts.part)

    def _untaken(self) -> list[Step]:
        taken = {id(worker.step) for worker in self._workers}
        return [x for x in self._pending if x.status == "not tried" and id(x) not in taken]

    def _receive(self, worker: _Worker) -> None:
        step = worker.step
        assert step is not None
        try:
            message = worker.pipe.recv()
        except (EOFError, OSError):
            self._lose(worker, worker.cause_of_loss())
            return
        match message:
            case "ready", machine:
                self._machine = self._machine or machine
                # If JAX cannot open an accelerator, it falls back to the CPU with only a warning.
                if machine != self._machine:
                    self._lose(worker, f"the process got {machine} instead of {self._machine}")
                else:
                    worker.is_ready, self._failed_starts = True, 0
            case "doing", part, deadline:
                worker.part, worker.deadline = part, deadline
            case "waiting", timed:
                worker.state = "wants to time" if timed else "wants to work"
            case "failed", part, text:
                if self._retries_with_more_memory(step, text):
                    self._retire(worker)
                else:
                    self._fail(step, part, worker.with_output(text))
            case "record", fields:
                step.result |= fields
            case ("finished",):
                outcome: Literal["declined", "passed"] = "passed"
                if "declined" in step.result:
                    outcome = "declined"
                step.status = "failed" if step.failures else outcome
                worker.take_output()
                self._release(worker)

    def _lose(self, worker: _Worker, cause: str) -> None:
        """Records why the worker is gone. Its step runs again, without the part that failed."""
        step = worker.step
        assert step is not None
        self._retire(worker)
        if not worker.is_ready:  # The step is not to blame. Perhaps the device takes fewer workers.
            self._failed_starts += self.size == 1
            self.size = max(self.size - 1, 1)
            if self._failed_starts >= _MAX_FAILED_STARTS:
                raise CannotStart(f"{cause}\n{worker.take_output()}")
        elif not self._retries_with_more_memory(step, text := worker.with_output(cause)):
            self._fail(step, worker.part, text)
            if worker.part == WHOLE_STEP:
                step.status = "failed"

    def _fail(self, step: Step, part: str, text: str) -> None:
        step.failures[part] = f"{step.failures[part]}\n{text}" if part in step.failures else text
        if part == PROFILER:  # It would fail in the same way in every other step.
            self.skipped.add(part)

    def _retries_with_more_memory(self, step: Step, failure: str) -> bool:
        """Whether other workers may be to blame. If so, the first such failure halves them."""
        is_first = step.name not in self._ran_out_of_memory
        if not (is_first and _OUT_OF_MEMORY.search(failure)):
            return False
        if not self._ran_out_of_memory:
            self.size = max(self.size // 2, 1)
        self._ran_out_of_memory.add(step.name)
        return True

    def _release(self, worker: _Worker) -> None:
        if step := worker.step:
            step.seconds = round(step.seconds + time.time() - worker.started, 2)
            step.unfinished -= 1
        worker.step = None

    def _retire(self, worker: _Worker) -> None:
        worker.close()
        self._release(worker)
        self._workers.remove(worker)
