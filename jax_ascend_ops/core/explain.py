"""`explain`: what will run, and why."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import named_device
from jax_ascend_ops.core.dispatch import inline_mark_p, operator_p
from jax_ascend_ops.core.operator import Call
from jax_ascend_ops.core.types import PyTree


@dataclasses.dataclass(frozen=True)
class ExplainedCall:
    """One operator call.

    Attributes:
        operator: The operator's name.
        signature: The name with shapes, dtypes and attributes.
        implementation: What will run.
        tiling: How the work is divided, or None. It is for reading, and is not a stable interface.
        declined: For each other candidate, why it will not run.
    """

    operator: str
    signature: str
    implementation: str
    tiling: Any
    declined: dict[str, str]

    def __str__(self) -> str:
        lines = [self.signature, f"  implementation: {self.implementation}"]
        if self.tiling is not None:
            lines.append(f"  tiling: {self.tiling}")
        lines += [f"  why not {name}: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)


class Explanation(tuple[ExplainedCall, ...]):
    """The operator calls of a function in program order. Prints as a report."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no operator calls"


def explain(fn: Callable[..., object], *args: PyTree, device: str | None = None) -> Explanation:
    """Reports which implementation each operator call in `fn(*args)` will use, and why.

    Nothing is computed or compiled.

    Args:
        fn: Any JAX function.
        *args: Its arguments. Arrays may be given as `jax.ShapeDtypeStruct`.
        device: None for this machine's, or "cpu", "t4", "l4", "a100", "h100", "v5e" or "v6e".

    Returns:
        A tuple that prints as a report, with a record for each call: `operator`, `signature`,
        `implementation`, `tiling`, and `declined`, the reason against each other candidate.

    Raises:
        UnsupportedError: If a call names an implementation that could not run it on `device`.
    """
    target = named_device(device)
    leaves, structure = jax.tree.flatten(args)
    array_types = (jax.Array, jax.ShapeDtypeStruct, np.ndarray)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, array_types)}

    def of_arrays(traced: dict[int, jax.Array]) -> object:
        return fn(*jax.tree.unflatten(structure, [traced.get(i, x) for i, x in enumerate(leaves)]))

    jaxpr = jax.make_jaxpr(of_arrays)(arrays).jaxpr
    is_multi_device = uses_several_devices(jaxpr, arrays.values())
    explained = []
    for call, partitioned in _calls(jaxpr, is_multi_device):
        choice = choose(call, target, partitioned=partitioned)
        explained.append(
            ExplainedCall(
                call.operator.name,
                str(call),
                choice.implementation.name,
                choice.tiling,
                choice.declined,
            )
        )
    return Explanation(explained)


def uses_several_devices(jaxpr: Jaxpr, arrays: Iterable[object]) -> bool:
    """Whether an argument, or a sharding that the program declares, spans several devices."""
    shardings = [getattr(array, "sharding", None) for array in arrays]
    for equation in equations_of(jaxpr):
        params = equation.params
        shardings += [params.get("sharding"), *params.get("in_shardings", ())]
        shardings += params.get("out_shardings", ())
    return any(getattr(sharding, "num_devices", 1) > 1 for sharding in shardings)


def _calls(jaxpr: Jaxpr, is_multi_device: bool) -> Iterator[tuple[Call, bool]]:
    """Yields each call, and whether XLA will split it over several devices."""
    for equation in equations_of(jaxpr):
        is_call = equation.primitive in (operator_p, inline_mark_p)
        if is_call and not equation.params["call"].operator.is_internal:
            mesh = cast(jax.core.ShapedArray, equation.outvars[0].aval).sharding.mesh
            unsplit = [size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes]
            partitioned = is_multi_device if mesh.empty else any(size > 1 for size in unsplit)
            yield equation.params["call"], partitioned


def equations_of(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations of `jaxpr` and of all jaxprs nested in it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_of(inner)
