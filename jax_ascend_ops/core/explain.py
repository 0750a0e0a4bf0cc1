"""`explain`: what will run, and why."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import named_device
from jax_ascend_ops.core.dispatch import inline_mark_p, operator_p
from jax_ascend_ops.core.operator import Call


@dataclasses.dataclass(frozen=True)
class ExplainedCall:
    """One operator call.

    Attributes:
        operator: The operator's name.
        signature: The name with shapes, dtypes and attributes.
        implementation: What will run.
        tiling: How it cuts up the work; None if it does not. For reading, not a stable interface.
        declined: For each other candidate, why it will not run.
    """

    operator: str
    signature: str
    implementation: str
    tiling: Any
    declined: dict[str, str]

    def __str__(self) -> str:
        lines = [self.signature, f"  runs: {self.implementation}"]
        if self.tiling is not None:
            lines.append(f"  tiling: {self.tiling}")
        lines += [f"  not {name}: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)


class Explanation(tuple[ExplainedCall, ...]):
    """The operator calls of a function in program order. Prints as a report."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no operator calls"


def explain(fn: Callable[..., Any], *args: Any, device: str | None = None) -> Explanation:
    """Says for each operator call in `fn(*args)` what will run, its tiling, and why others won't.

    Nothing is computed or compiled.

    Args:
        fn: Any JAX function.
        *args: Its arguments. Arrays may be given as `jax.ShapeDtypeStruct`.
        device: None for this machine's, or "cpu", "t4", "l4", "a100", "h100", "v5e" or "v6e".

    Raises:
        UnsupportedError: If a call names an implementation that could not run it on `device`.
    """
    target = named_device(device)
    leaves, structure = jax.tree.flatten(args)
    array_types = (jax.Array, jax.ShapeDtypeStruct, np.ndarray)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, array_types)}

    def of_arrays(traced: dict[int, Any]) -> Any:
        return fn(*jax.tree.unflatten(structure, [traced.get(i, x) for i, x in enumerate(leaves)]))

    jaxpr = jax.make_jaxpr(of_arrays)(arrays).jaxpr
    spread = is_spread(jaxpr, arrays.values())
    explained = []
    for call, partitioned in _calls(jaxpr, spread):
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


def is_spread(jaxpr: Any, arrays: Iterable[Any]) -> bool:
    """Whether the program's arguments, or anything that it declares, lie on several devices."""
    shardings = [getattr(array, "sharding", None) for array in arrays]
    for equation in equations_of(jaxpr):
        params = equation.params
        shardings += [params.get("sharding"), *params.get("in_shardings", ())]
        shardings += params.get("out_shardings", ())
    return any(getattr(sharding, "num_devices", 1) > 1 for sharding in shardings)


def _calls(jaxpr: Any, spread: bool) -> Iterator[tuple[Call, bool]]:
    """Yields each call, and whether XLA will split it over several devices."""
    for equation in equations_of(jaxpr):
        is_call = equation.primitive in (operator_p, inline_mark_p)
        if is_call and equation.params["call"].operator.explained:
            mesh = equation.outvars[0].aval.sharding.mesh
            unsplit = [size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes]
            partitioned = spread if mesh.empty else any(size > 1 for size in unsplit)
            yield equation.params["call"], partitioned


def equations_of(jaxpr: Any) -> Iterator[Any]:
    """Those of its inner jaxprs too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_of(inner)
