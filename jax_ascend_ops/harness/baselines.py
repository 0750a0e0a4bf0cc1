"""The baselines of the benchmark: plain jnp under jit, eager PyTorch and torch.compile."""

import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable
from types import ModuleType

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.harness import timing
from jax_ascend_ops.harness.suite import InputSets, Timed, Workload

NAMES = ("jnp", "torch", "torch.compile")


def jnp_baseline(workload: Workload, inputs: InputSets) -> Timed:
    # It is compiled ahead of time, as ours is, so that both have the same dispatch overhead.
    program = workload.plain_program().lower(*inputs[0]).compile()
    return timing.cycling_call(program, inputs, workload.donated)


def torch_for_this_device() -> ModuleType | None:
    """PyTorch, if it is installed and can compute on the device that JAX uses."""
    if importlib.util.find_spec("torch") is None:
        return None
    torch, platform = importlib.import_module("torch"), local_device().platform
    is_usable = platform == "cpu" or (platform == "cuda" and torch.cuda.is_available())
    return torch if is_usable else None


def torch_baselines(
    torch: ModuleType, workload: Workload, inputs: InputSets, *, with_compile: bool
) -> dict[str, Timed]:
    """The PyTorch baselines that work on this machine, by name."""
    if workload.torch is None:
        return {}
    # PyTorch reads the same buffers as JAX, so that their placement in memory favours neither.
    tensors = [[torch.from_dlpack(x) for x in arrays] for arrays in inputs]
    state = [x.clone() for x in tensors[0][: workload.donated]]
    sets = itertools.cycle([state + each[workload.donated :] for each in tensors])
    on_gpu = local_device().platform == "cuda"

    def run(function: Callable[..., object]) -> object:
        result = function(torch, *next(sets))
        if on_gpu:
            torch.cuda.synchronize()
        return result

    functions = {"torch": workload.torch}
    if with_compile:
        # Without a reset, PyTorch falls back to eager mode after a few shapes of one function.
        torch.compiler.reset()
        functions["torch.compile"] = torch.compile(workload.torch, dynamic=False)
    baselines: dict[str, Timed] = {}
    for name, function in functions.items():
        try:
            run(function)
        except RuntimeError as error:  # For example, torch.compile finds no C++ compiler.
            print(f"skipping {name} for {workload.name}: {str(error).splitlines()[0]}")
        else:
            baselines[name] = functools.partial(run, function)
    return baselines
