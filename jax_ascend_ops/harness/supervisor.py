"""Runs jobs in another process, so that one that crashes or hangs does not stop the rest.

After a bad address or a deadlock in a kernel, only a new process can use the device again.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

# Takes its seconds, and returns what failed, or "" if nothing did.
Job = Callable[[float], str]
# Called in the worker, so it must pickle. Gives the same named jobs every time.
Lister = Callable[[], Sequence[tuple[str, Job]]]

_STARTING = "starting"
_START_SECONDS = 90


class Report(NamedTuple):
    finished: list[str]
    failed: dict[str, str]
    not_reached: list[str]


def _work(list_jobs: Lister, first: int, deadline: float, pipe: Any) -> None:
    jobs = list_jobs()
    pipe.send([name for name, _ in jobs])
    for number, (_, job) in enumerate(jobs[first:], first):
        try:
            failure = job((deadline - time.time()) / (len(jobs) - number))
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        sys.stdout.flush()
        pipe.send(failure)
        if failure:
            return


def _messages(list_jobs: Lister, first: int, deadline: float, patience: float) -> Iterator[Any]:
    """What one worker sends; then, unless it has only just run out of time, why it stopped."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(list_jobs, first, deadline, theirs))
    worker.start()
    theirs.close()
    allowed: float = _START_SECONDS
    try:
        while ours.poll(wait := max(min(allowed, deadline - time.time()), 0)):
            yield ours.recv()
            allowed = patience
        if wait > allowed / 2:
            yield f"no answer in {wait:.0f} s"
    except EOFError:
        worker.join(5)
        yield f"the process ended with status {worker.exitcode}"
    finally:
        worker.kill()
        worker.join()


def supervise(list_jobs: Lister, seconds: float, patience: float) -> Report:
    """Runs the jobs in order for at most `seconds`, and each for at most `patience`."""
    deadline, report = time.time() + seconds, Report([], {}, [_STARTING])
    while report.not_reached and time.time() < deadline:
        first = len(report.finished) + len(report.failed)
        messages: Any = _messages(list_jobs, first, deadline, patience)
        try:
            names = next(messages, f"not started in {seconds:.0f} s" if first == 0 else None)
            if not isinstance(names, list):
                report.failed.update({_STARTING: names} if names else {})
                break
            report.not_reached[:] = names[first:]
            while report.not_reached and (failure := next(messages, None)) is not None:
                name = report.not_reached.pop(0)
                if failure:
                    report.failed[name] = failure
                    break
                report.finished.append(name)
        finally:
            messages.close()
    return report._replace(not_reached=[name for name in report.not_reached if name != _STARTING])
