"""The `bench` command: times each workload against its baselines, or at a larger size."""

import dataclasses
import datetime
import functools
import time
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType

import jax

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.core.errors import UnsupportedError
from jax_ascend_ops.core.explain import explain
from jax_ascend_ops.harness import baselines, bench_report, device_timing, timing
from jax_ascend_ops.harness.bench_report import Report, Result
from jax_ascend_ops.harness.info import describe_machine
from jax_ascend_ops.harness.suite import InputSets, RequestedImplementation, Suite, Timed, Workload
from jax_ascend_ops.testing.outcome import compiled_implementations, describe_error


@dataclasses.dataclass(frozen=True)
class Settings:
    """How `bench` measures.

    Attributes:
        rounds: How many times each function takes its turn at being timed.
        torch_compile: Whether torch.compile is a baseline. It takes seconds to compile each case.
        scale: If not 1, each case is compared with itself at this many times its size, and not
            with the baselines.
    """

    rounds: int
    torch_compile: bool = True
    scale: int = 1


def automatic_choice(workload: Workload, arrays: Sequence[jax.Array]) -> str:
    """The implementations that the workload's calls get on this machine, joined with "+"."""
    calls = explain(functools.partial(workload.ours, implementation=None), *arrays)
    return "+".join(dict.fromkeys(call.implementation for call in calls))


def bench(suites: Iterable[Suite], settings: Settings, report: Report | None = None) -> Report:
    """Prints each workload's row as it finishes, and returns the report that `--json` saves.

    Args:
        report: The report of an earlier call, to add the new results to.
    """
    torch = baselines.torch_for_this_device()
    report = report or _start_report(torch, settings)
    for suite in suites:
        results = []
        for workload in suite.workloads:
            try:
                result = _measure(suite.operator, workload, torch, settings)
            except Exception as error:  # One broken kernel must not lose the other measurements.
                failure = report["failures"][workload.name] = describe_error(error)
                print(f"{workload.name:<42} FAILED {failure[:500]}", flush=True)
                continue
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
    bandwidth = timing.copy_bandwidth(functools.partial(median_seconds, rounds=settings.rounds))
    pytorch = "no PyTorch" if torch is None else f"PyTorch {torch.__version__}"
    print(f"{describe_machine()}, {pytorch}; a plain copy moves {bandwidth / 1e9:.1f} GB/s")
    print(bench_report.BASELINES_HEADING if settings.scale == 1 else bench_report.SCALING_HEADING)
    return Report(
        format=bench_report.FORMAT,
        version=bench_report.FORMAT_VERSION,
        date=datetime.date.today().isoformat(),
        machine=describe_machine(),
        torch=None if torch is None else str(torch.__version__),
        copy_bytes_per_second=bandwidth,
        results=[],
        failures={},
        host_seconds={},
    )


def median_seconds(functions: Mapping[str, Timed], rounds: int) -> dict[str, float]:
    """The median time of each function: on a GPU by its own clock, and elsewhere by the host's."""
    if local_device().platform == "cuda":
        if seconds := device_timing.median_seconds(functions, rounds):
            return seconds
        print("the profiler missed some of the GPU's work, so these times are by the host's clock")
    return timing.median_seconds(functions, rounds)


def _compile(
    workload: Workload, implementation: RequestedImplementation, inputs: InputSets
) -> tuple[Timed, int]:
    """Returns the function to time, and the bytes of temporary memory that it needs."""
    program = workload.program(implementation).lower(*inputs[0]).compile()
    memory = program.memory_analysis()
    temporary_bytes = 0 if memory is None else memory.temp_size_in_bytes
    return timing.cycling_call(program, inputs, workload.donated), temporary_bytes


def _measure(
    operator: str, workload: Workload, torch: ModuleType | None, settings: Settings
) -> Result:
    inputs = workload.inputs()
    jax.clear_caches()  # The compile time must not benefit from earlier workloads.
    start = time.perf_counter()
    ours, temporary_bytes = _compile(workload, None, inputs)
    result = Result(
        operator=operator,
        case=workload.name,
        compile_seconds=time.perf_counter() - start,
        implementation=automatic_choice(workload, inputs[0]),
        bytes_moved=workload.bytes_moved,
        temporary_bytes=temporary_bytes,
        has_peers=workload.plain is not None,
        seconds={},
    )
    functions = {"ours": ours}
    if settings.scale != 1:
        larger = workload.inputs(settings.scale)
        functions["scaled"], result["scaled_temporary_bytes"] = _compile(workload, None, larger)
        result["scale"] = settings.scale
        result["seconds"] = median_seconds(functions, settings.rounds)
        return result

    # The implementation that was not chosen is timed too, to show whether the choice was right.
    for other in [name for name in compiled_implementations() if name != result["implementation"]]:
        try:
            functions[other], _ = _compile(workload, other, inputs)
        except UnsupportedError:
            continue
    functions["jnp"] = baselines.jnp_baseline(workload, inputs)
    if torch is not None:
        functions |= baselines.torch_baselines(
            torch, workload, inputs, with_compile=settings.torch_compile
        )
    if local_device().platform == "cpu":
        functions["empty call"] = timing.empty_call(inputs)
    if workload.operations:
        functions["matmul"] = timing.float32_matmul()
    seconds = result["seconds"] = median_seconds(functions, settings.rounds)
    result["empty_call_seconds"] = seconds.pop("empty call", None)
    if workload.operations:
        result["flops"] = workload.operations / seconds["ours"]
        result["matmul_flops"] = timing.MATMUL_OPERATIONS / seconds.pop("matmul")
    return result
