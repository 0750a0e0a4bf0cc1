"""The baselines of the benchmark: plain jnp under jit, eager PyTorch, torch.compile and FBGEMM."""

import dataclasses
import functools
import importlib
import importlib.util
import itertools
from types import ModuleType

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.harness import timing
from jax_ascend_ops.harness.suite import InputSets, Repeatable, Timed, Workload

NAMES = ("jnp", "torch", "torch.compile", "FBGEMM")


def jnp_baseline(workload: Workload, inputs: InputSets) -> Repeatable:
    # It is compiled ahead of time, as ours is, so that both have the same dispatch overhead.
    program = workload.plain_program().lower(*inputs[0]).compile()
    return timing.cycling_call(program, inputs, workload.donated)


def bare_matmul(workload: Workload) -> Workload:
    """The workload with baselines that only multiply its first two arrays."""
    return dataclasses.replace(
        workload, plain=lambda a, b, *_: a @ b, torch=lambda torch, a, b, *_: a @ b
    )


def torch_for_this_device() -> ModuleType | None:
    """PyTorch, if it is installed and can compute on the device that JAX uses."""
    if importlib.util.find_spec("torch") is None:
        return None
    torch, platform = importlib.import_module("torch"), local_device().platform
    is_usable = platform == "cpu" or (platform == "cuda" and torch.cuda.is_available())
    return torch if is_usable else None


def torch_baselines(
    torch: ModuleType, workload: Workload, inputs: InputSets, *, with_compile: bool
) -> tuple[dict[str, Repeatable], dict[str, str]]:
    """The PyTorch baselines that work on this machine, and the errors of the others, by name."""
    if workload.torch is None and not workload.peers:
        return {}, {}
    # PyTorch reads the same buffers as JAX, so that their placement in memory favours neither.
    tensors = [[torch.from_dlpack(x) for x in arrays] for arrays in inputs]
    functions = {name: prepare(torch, tensors) for name, prepare in workload.peers.items()}
    if workload.torch is not None:
        state = [x.clone() for x in tensors[0][: workload.donated]]
        sets = itertools.cycle([state + each[workload.donated :] for each in tensors])
        eager = workload.torch
        functions["torch"] = lambda: eager(torch, *next(sets))
        if with_compile:
            # Without a reset, PyTorch falls back to eager mode after a few shapes of one function.
            torch.compiler.reset()
            compiled = torch.compile(eager, dynamic=False)
            functions["torch.compile"] = lambda: compiled(torch, *next(sets))
    on_gpu = local_device().platform == "cuda"

    def run(function: Timed, times: int = 1) -> object:
        for _ in range(times):
            result = function()
        if on_gpu:
            torch.cuda.synchronize()
        return result

    baselines: dict[str, Repeatable] = {}
    errors = {}
    for name, function in functions.items():
        if function is None:
            continue
        try:
            run(function)
        except torch.OutOfMemoryError:  # `trial` tries again with fewer processes.
            raise
        except RuntimeError as error:  # For example, torch.compile finds no C++ compiler.
            errors[name] = str(error).partition("\n")[0]
        else:
            baselines[name] = functools.partial(run, function)
    return baselines, errors
