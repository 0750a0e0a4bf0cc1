"""Runs jobs in a worker process, so that one that crashes or hangs does not stop the rest.

After a bad address or a deadlock in a kernel, only a new process can use the device again. So the
worker is replaced after every failure.
"""

import contextlib
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeAlias

from jax_ascend_ops.testing.outcome import describe_error

# Takes its share of the remaining seconds. Returns a description of its failure, or None.
Job: TypeAlias = Callable[[float], str | None]
# Returns the same named jobs every time. Each worker calls it, so it must be picklable.
JobLister: TypeAlias = Callable[[], Sequence[tuple[str, Job]]]

_START_UP = "start-up"  # A worker that never lists its jobs is reported under this name.
_START_UP_SECONDS = 90


class Summary(NamedTuple):
    """The jobs by name: those that passed, those that failed and why, and those left undone."""

    passed: list[str]
    failed: dict[str, str]
    not_reached: list[str]


class _WorkerLost(Exception):
    """The worker crashed or hangs. The message says which."""


class _OutOfTime(Exception):
    """The deadline came too soon to tell whether the worker hangs."""


def _run_jobs(list_jobs: JobLister, first: int, deadline: float, pipe: Connection) -> None:
    """The worker. Sends the names of all jobs, then each job's result up to the first failure."""
    jobs = list_jobs()
    pipe.send([name for name, _ in jobs])
    for number, (_, job) in enumerate(jobs[first:], first):
        try:
            failure = job((deadline - time.time()) / (len(jobs) - number))
        except Exception as error:
            failure = describe_error(error)
        sys.stdout.flush()
        pipe.send(failure)
        if failure is not None:
            return


class _Worker:
    """A process that runs the jobs from number `first` on."""

    def __init__(self, list_jobs: JobLister, first: int, deadline: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._deadline = deadline
        self._pipe, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_run_jobs, args=(list_jobs, first, deadline, sender))
        self._process.start()
        sender.close()  # Otherwise the pipe would stay open after the worker has died.

    def receive(self, timeout: float) -> Any:
        """The worker's next message. Raises `_WorkerLost` or `_OutOfTime` if none comes."""
        wait = max(min(timeout, self._deadline - time.time()), 0)
        try:
            if self._pipe.poll(wait):
                return self._pipe.recv()
        except EOFError:
            self._process.join(5)
            raise _WorkerLost(f"the process exited with status {self._process.exitcode}") from None
        if wait > timeout / 2:
            raise _WorkerLost(f"timed out after {wait:.0f} s")
        raise _OutOfTime

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def supervise(list_jobs: JobLister, seconds: float, job_timeout: float) -> Summary:
    """Runs the jobs in order, for at most `seconds` in all and `job_timeout` seconds each."""
    deadline, summary = time.time() + seconds, Summary([], {}, [])
    while time.time() < deadline:
        first = len(summary.passed) + len(summary.failed)
        with contextlib.closing(_Worker(list_jobs, first, deadline)) as worker:
            try:
                summary.not_reached[:] = worker.receive(_START_UP_SECONDS)[first:]
            except _WorkerLost as error:
                summary.failed[_START_UP] = str(error)
                break
            except _OutOfTime:
                if first == 0:
                    summary.failed[_START_UP] = f"the process did not start in {seconds:.0f} s"
                break
            _record_until_failure(worker, summary, job_timeout)
        if not summary.not_reached:
            break
    return summary


def _record_until_failure(worker: _Worker, summary: Summary, job_timeout: float) -> None:
    """Moves jobs out of `summary.not_reached` as the worker finishes them."""
    while summary.not_reached:
        try:
            failure = worker.receive(job_timeout)
        except _WorkerLost as error:
            failure = str(error)
        except _OutOfTime:
            return
        name = summary.not_reached.pop(0)
        if failure is not None:
            summary.failed[name] = failure
            return
        summary.passed.append(name)
