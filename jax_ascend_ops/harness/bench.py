"""The benchmark: ours beside plain jitted jnp and PyTorch."""

import datetime
import functools
import importlib
import importlib.util
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.core.errors import UnsupportedError
from jax_ascend_ops.core.explain import explain
from jax_ascend_ops.harness import timing
from jax_ascend_ops.harness.check import local_kernels
from jax_ascend_ops.harness.info import describe_machine
from jax_ascend_ops.harness.suite import Suite, Workload, generator

FORMAT = "jax_ascend_ops.bench"
FORMAT_VERSION = 1


def automatic_choice(workload: Workload, arrays: Sequence[jax.Array]) -> str:
    calls = explain(functools.partial(workload.ours, implementation=None), *arrays)
    return "+".join(dict.fromkeys(call.implementation for call in calls))


def plain_contender(workload: Workload, inputs: Any) -> timing.Contender:
    converted = [workload.for_plain(*arrays) for arrays in inputs]
    program = workload.plain_program().lower(*converted[0]).compile()  # called as ours is
    return timing.in_turn(program, converted, workload.donated)


def bench(suites: Iterable[Suite], rounds: int) -> dict[str, Any]:
    """Prints a row for each workload as it finishes, and returns the report that --json saves."""
    torch = _torch_for_this_device()
    copy_rate = timing.copy_bandwidth(rounds)
    peer = "no PyTorch" if torch is None else f"PyTorch {torch.__version__}"
    print(f"{describe_machine()}, {peer}; a copy moves {copy_rate / 1e9:.1f} GB/s")
    print(
        f"{'case':<42} {'runs':<11}{'ms':>9}{'GB/s':>8}{'of copy':>9}{'temp MB':>9}"
        f"{'vs jnp':>9}{'vs torch':>10}{'compiled':>10}"
    )
    results = []
    host_seconds: dict[str, float] = {}
    for suite in suites:
        for workload in suite.workloads:
            results.append({"operator": suite.operator, **_measure(workload, torch, rounds)})
            _print_rows(results[-1], copy_rate)
        for name, work in suite.host_work.items():
            host_seconds |= timing.median_seconds({name: work}, rounds)
            print(f"{name:<42} {'python':<11}{host_seconds[name] * 1e3:>9.3f}")
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "date": datetime.date.today().isoformat(),
        "machine": describe_machine(),
        "torch": None if torch is None else str(torch.__version__),
        "copy_bytes_per_second": copy_rate,
        "results": results,
        "host_seconds": host_seconds,
    }


def _measure(workload: Workload, torch: Any, rounds: int) -> dict[str, Any]:
    inputs = workload.make(generator(workload.name, 0))

    chosen = automatic_choice(workload, inputs[0])
    ours = workload.program(None).lower(*inputs[0]).compile()
    programs = {"ours": ours}
    # On an accelerator the candidate that was passed over is timed too, to test that choice.
    kernels = local_kernels()
    for other in [name for name in ("xla", *kernels) if name != chosen] if kernels else ():
        try:
            programs[other] = workload.program(other).lower(*inputs[0]).compile()
        except UnsupportedError:
            continue
    contenders = {name: timing.in_turn(f, inputs, workload.donated) for name, f in programs.items()}
    contenders["jnp"] = plain_contender(workload, inputs)
    if torch is not None and workload.torch is not None:
        contenders |= _torch_contenders(torch, workload, inputs)
    memory = ours.memory_analysis()
    return {
        "case": workload.name,
        "implementation": chosen,
        "bytes_moved": workload.bytes_moved,
        "temporary_bytes": memory.temp_size_in_bytes,
        "seconds": timing.median_seconds(contenders, rounds),
    }


def _torch_for_this_device() -> Any:
    if importlib.util.find_spec("torch") is None:
        return None
    torch, device = importlib.import_module("torch"), local_device().platform
    return torch if device == "cpu" or (device == "cuda" and torch.cuda.is_available()) else None


def _torch_contenders(torch: Any, workload: Workload, inputs: Any) -> dict[str, timing.Contender]:
    # The very same buffers, so that where memory lies favours nobody.
    tensors = [[torch.from_dlpack(x) for x in arrays] for arrays in inputs]
    state = [x.clone() for x in tensors[0][: workload.donated]]
    sets = itertools.cycle([state + each[workload.donated :] for each in tensors])
    on_gpu = local_device().platform == "cuda"

    def run(function: Any) -> Any:
        result = function(torch, *next(sets))
        if on_gpu:
            torch.cuda.synchronize()
        return result

    contenders: dict[str, timing.Contender] = {"torch": functools.partial(run, workload.torch)}
    if workload.compile_torch:
        compiled = functools.partial(run, torch.compile(workload.torch, dynamic=False))
        try:
            compiled()
        except RuntimeError as error:  # it needs a C++ compiler, for one
            print(f"torch.compile is left out: {str(error).splitlines()[0]}")
        else:
            contenders["torch.compile"] = compiled
    return contenders


def _print_rows(result: dict[str, Any], copy_rate: float) -> None:
    seconds = result["seconds"]
    for name in [name for name in seconds if name not in ("jnp", "torch", "torch.compile")]:
        time, is_default = seconds[name], name == "ours"
        rate = (result["bytes_moved"] or 0) / time
        cells = [
            f"{result['case'] if is_default else '':<42}",
            f" {result['implementation'] if is_default else name:<11}",
            f"{time * 1e3:>9.3f}",
            f"{rate / 1e9:>8.1f}{rate / copy_rate:>9.0%}" if rate else f"{'-':>8}{'-':>9}",
            f"{result['temporary_bytes'] / 1e6:>9.1f}" if is_default else f"{'-':>9}",
            f"{seconds['jnp'] / time:>8.2f}x",
        ]
        for peer in ("torch", "torch.compile"):
            cells.append(f"{seconds[peer] / time:>9.2f}x" if peer in seconds else f"{'-':>10}")
        print("".join(cells), flush=True)
