"""The `bench` command: times each workload against its baselines, or at a larger size."""

import dataclasses
import datetime
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType

import jax

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.core.errors import UnsupportedError, reason_of
from jax_ascend_ops.core.explain import Explanation, explain
from jax_ascend_ops.core.types import PyTree
from jax_ascend_ops.harness import baselines, bench_report, device_timing, timing
from jax_ascend_ops.harness.bench_report import Report, Result
from jax_ascend_ops.harness.info import describe_machine
from jax_ascend_ops.harness.monitor import Monitor
from jax_ascend_ops.harness.suite import (
    InputSets,
    Repeatable,
    RequestedImplementation,
    Suite,
    Workload,
    on_accelerator,
)
from jax_ascend_ops.testing.outcome import compiled_implementations, describe_error

# Names of the parts of a measurement, other than those of what is timed.
HOST_REFERENCE, TIMING, PROFILER = "reference on the host", "timing", "profiler"
_REHEARSALS = 10


@dataclasses.dataclass(frozen=True)
class Settings:
    """How `bench` measures.

    Attributes:
        rounds: How many times each function takes its turn at being timed.
        torch_compile: Whether torch.compile is a baseline. It takes seconds to compile each case.
        scale: If not 1, each case is compared with itself at this many times its size, and not
            with the baselines.
        checked: Whether each implementation's result is also compared with the reference's.
    """

    rounds: int
    torch_compile: bool = True
    scale: int = 1
    checked: bool = False


def _explain(
    workload: Workload, implementation: RequestedImplementation, arrays: Sequence[jax.Array]
) -> Explanation:
    return explain(functools.partial(workload.ours, implementation=implementation), *arrays)


def automatic_choice(workload: Workload, arrays: Sequence[jax.Array]) -> str:
    """The implementations that the workload's calls get on this machine, joined with "+"."""
    return "+".join(dict.fromkeys(call.implementation for call in _explain(workload, None, arrays)))


def bench(suites: Iterable[Suite], settings: Settings) -> Report:
    """Prints each workload's row as it finishes, and returns the report that `--json` saves."""
    torch = baselines.torch_for_this_device()
    report = _start_report(torch, settings)
    for suite in suites:
        results = []
        for workload in suite.workloads:
            monitor, result = Monitor(), None
            try:
                if settings.scale == 1:
                    result = measure(suite.operator, workload, torch, settings, monitor)
                else:
                    result = _measure_scaling(suite.operator, workload, settings)
                failure = "; ".join(f"{part}: {text}" for part, text in monitor.failures.items())
            except Exception as error:  # One broken workload must not lose the others.
                failure = describe_error(error)
            if failure:
                report["failures"][workload.name] = failure
                print(f"{workload.name:<42} FAILED {failure[:500]}", flush=True)
            if result is None or not bench_report.is_complete(result):
                continue
            for name, reason in result.get("skipped", {}).items():
                if name not in compiled_implementations():
                    print(f"skipping {name} for {workload.name}: {reason}")
            results.append(result)
            if settings.scale == 1:
                rows = bench_report.baselines_rows(result, report["copy_bytes_per_second"])
            else:
                rows = bench_report.scaling_row(result)
            print(rows, flush=True)
        report["results"] += results
        if settings.scale == 1:
            bench_report.print_summary(suite.operator, results)
            for name, prepare in suite.host_work.items():
                report["host_seconds"] |= timing.median_seconds({name: prepare()}, settings.rounds)
                print(bench_report.row_start(name, "(Python)", report["host_seconds"][name]))
    return report


def _start_report(torch: ModuleType | None, settings: Settings) -> Report:
    """Measures the memory bandwidth, prints the table's heading, and returns an empty report."""
    bandwidth = timing.copy_bandwidth(
        functools.partial(timing.elapsed_seconds, rounds=settings.rounds)
    )
    pytorch = "no PyTorch" if torch is None else f"PyTorch {torch.__version__}"
    print(f"{describe_machine()}, {pytorch}; a plain copy moves {bandwidth / 1e9:.1f} GB/s")
    print(bench_report.BASELINES_HEADING if settings.scale == 1 else bench_report.SCALING_HEADING)
    version = None if torch is None else str(torch.__version__)
    today = datetime.date.today().isoformat()
    return bench_report.empty_report(today, describe_machine(), version, bandwidth)


def _compile(
    workload: Workload, implementation: RequestedImplementation, inputs: InputSets
) -> tuple[Repeatable, int]:
    """Returns the function to time, and the bytes of temporary memory that it needs."""
    program = workload.program(implementation).lower(*inputs[0]).compile()
    memory = program.memory_analysis()
    temporary_bytes = 0 if memory is None else memory.temp_size_in_bytes
    return timing.cycling_call(program, inputs, workload.donated), temporary_bytes


def _untimed_result(operator: str, workload: Workload, inputs: InputSets) -> Result:
    return Result(
        operator=operator,
        case=workload.name,
        operators=sorted({call.operator for call in _explain(workload, "xla", inputs[0])}),
        compile_seconds=0.0,
        implementation=automatic_choice(workload, inputs[0]),
        bytes_moved=workload.bytes_moved,
        temporary_bytes=0,
        has_peers=workload.plain is not None,
        seconds={},
    )


def _compile_ours(workload: Workload, inputs: InputSets, result: Result) -> Repeatable:
    """Compiles the automatic choice, and enters what that costs in `result`."""
    jax.clear_caches()  # The compile time must not benefit from earlier work.
    start = time.perf_counter()
    ours, result["temporary_bytes"] = _compile(workload, None, inputs)
    result["compile_seconds"] = time.perf_counter() - start
    return ours


def _measure_scaling(operator: str, workload: Workload, settings: Settings) -> Result:
    inputs, larger = workload.inputs(), workload.inputs(settings.scale)
    result = _untimed_result(operator, workload, inputs)
    functions = {"ours": _compile_ours(workload, inputs, result)}
    functions["scaled"], result["scaled_temporary_bytes"] = _compile(workload, None, larger)
    result["scale"] = settings.scale
    result["seconds"] = timing.elapsed_seconds(functions, settings.rounds)
    return result


def measure(
    operator: str,
    workload: Workload,
    torch: ModuleType | None,
    settings: Settings,
    monitor: Monitor,
) -> Result:
    """Times the workload and its baselines in turns. Whatever fails is left out of the result."""
    inputs, expected = workload.inputs(), None
    result = _untimed_result(operator, workload, inputs)
    if settings.checked:
        expected = monitor.attempt(HOST_REFERENCE, lambda: workload.expected(inputs[0]))
    functions = _implementations(workload, inputs, expected, result, monitor)
    functions |= _baselines(workload, inputs, torch, settings, result, monitor)
    time_all = functools.partial(timing.elapsed_seconds, functions, settings.rounds)
    seconds = result["seconds"] = monitor.attempt(TIMING, time_all, timed=True) or {}
    result["empty_call_seconds"] = seconds.pop("empty call", None)
    if bare := [seconds.pop(name) for name in list(seconds) if name.startswith("bare ")]:
        result["bare_matmul_seconds"] = min(bare)
    matmul_seconds = seconds.pop("matmul", None)
    if workload.operations and matmul_seconds and "ours" in seconds:
        result["flops"] = workload.operations / seconds["ours"]
        result["matmul_flops"] = timing.MATMUL_OPERATIONS / matmul_seconds
    if busy := profile({name: functions[name] for name in seconds}, settings.rounds, monitor):
        result["busy_seconds"] = busy
    elif seconds and local_device().platform == "cuda":
        result.setdefault("skipped", {})[PROFILER] = "it failed, or missed some of the GPU's work"
    return result


def profile(
    functions: dict[str, Repeatable], rounds: int, monitor: Monitor
) -> dict[str, float] | None:
    """The time for which each function keeps a GPU busy, or None if the profiler cannot tell."""
    if not functions or local_device().platform != "cuda":
        return None
    busy_seconds = functools.partial(device_timing.busy_seconds, functions, rounds)
    return monitor.attempt(PROFILER, busy_seconds, timed=True)


def rehearse(function: Repeatable, monitor: Monitor) -> None:
    """Repeats a kernel, so that a rare hang shows in its own part and not when all are timed."""
    if on_accelerator():
        monitor.execute(functools.partial(function, _REHEARSALS))


def _implementations(
    workload: Workload, inputs: InputSets, expected: PyTree | None, result: Result, monitor: Monitor
) -> dict[str, Repeatable]:
    """The automatic choice as "ours", and each other one, to show whether the choice was right."""

    def prepare(part: str, name: RequestedImplementation) -> Repeatable | None:
        try:
            if name is None:
                function = _compile_ours(workload, inputs, result)
            elif all(call.implementation != name for call in _explain(workload, name, inputs[0])):
                raise UnsupportedError("no call in this workload reaches it")
            else:
                function, _ = _compile(workload, name, inputs)
        except UnsupportedError as reason:
            result.setdefault("skipped", {})[part] = reason_of(reason)
            return None
        actual = monitor.execute(function)
        # A wrong result is still timed, since the fault may be in the tolerance.
        if expected is not None and (mismatch := workload.mismatch(actual, expected)):
            monitor.fail(part, f"wrong result: {mismatch}")
        rehearse(function, monitor)
        return function

    chosen = result["implementation"]
    functions: dict[str, Repeatable] = {}
    for name in (None, *(each for each in compiled_implementations() if each != chosen)):
        part = name or chosen
        if function := monitor.attempt(part, functools.partial(prepare, part, name)):
            functions[name or "ours"] = function
    return functions


def _baselines(
    workload: Workload,
    inputs: InputSets,
    torch: ModuleType | None,
    settings: Settings,
    result: Result,
    monitor: Monitor,
) -> dict[str, Repeatable]:
    functions: dict[str, Repeatable] = {}

    def add(name: str, prepare: Callable[..., Repeatable], *arguments: object) -> None:
        def run_once() -> None:
            function = prepare(*arguments)
            monitor.execute(function)
            functions[name] = function

        monitor.attempt(name, run_once)

    def add_torch(prefix: str, torch: ModuleType, workload: Workload) -> None:
        with_compile = settings.torch_compile and not prefix
        found, errors = baselines.torch_baselines(
            torch, workload, inputs, with_compile=with_compile
        )
        functions.update({prefix + name: function for name, function in found.items()})
        for name, error in errors.items():
            result.setdefault("skipped", {})[prefix + name] = error

    variants = {"": workload}
    if "bare matmul" in workload.targets and on_accelerator():
        variants["bare "] = baselines.bare_matmul(workload)
    for prefix, variant in variants.items():
        add(f"{prefix}jnp", baselines.jnp_baseline, variant, inputs)
        if torch is not None:
            monitor.attempt(f"{prefix}torch", functools.partial(add_torch, prefix, torch, variant))
    if not on_accelerator():
        add("empty call", timing.empty_call, inputs)
    if workload.operations:
        add("matmul", timing.float32_matmul)
    return functions
