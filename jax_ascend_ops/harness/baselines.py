"""What we are timed against: plain jitted jnp, PyTorch eager and torch.compile."""

import functools
import importlib
import importlib.util
import itertools
from typing import Any

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.harness import timing
from jax_ascend_ops.harness.suite import Workload

NAMES = ("jnp", "torch", "torch.compile")


def plain_contender(workload: Workload, inputs: Any) -> timing.Contender:
    program = workload.plain_program().lower(*inputs[0]).compile()  # called as ours is
    return timing.in_turn(program, inputs, workload.donated)


def torch_for_this_device() -> Any:
    if importlib.util.find_spec("torch") is None:
        return None
    torch, device = importlib.import_module("torch"), local_device().platform
    return torch if device == "cpu" or (device == "cuda" and torch.cuda.is_available()) else None


def torch_contenders(
    torch: Any, workload: Workload, inputs: Any, *, compiled: bool
) -> dict[str, timing.Contender]:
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

    functions = {"torch": workload.torch}
    if compiled:
        torch.compiler.reset()  # or, after a few shapes of one function, it would run it eagerly
        functions["torch.compile"] = torch.compile(workload.torch, dynamic=False)
    contenders: dict[str, timing.Contender] = {}
    for name, function in functions.items():
        try:
            run(function)
        except RuntimeError as error:  # torch.compile needs a C++ compiler, for one
            print(f"{name} is left out of {workload.name}: {str(error).splitlines()[0]}")
        else:
            contenders[name] = functools.partial(run, function)
    return contenders
