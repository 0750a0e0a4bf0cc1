"""A jaxpr as a flat list of steps, which can be reordered and run again."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

# Calls that decide how their body is differentiated, and the parameter that holds the body.
BODY_PARAMETERS = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the program.

    Attributes:
        constant: What it holds, if it is a literal or was closed over.
        is_literal: Whether `constant` is a scalar that is known now.
    """

    aval: Any
    producer: "Step | None" = None
    constant: Any = None
    is_literal: bool = False


@dataclasses.dataclass(eq=False)
class Step:
    """One equation, reading and writing `Value`s."""

    equation: Any
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def body(self) -> Any:
        """The jaxpr of a call in `BODY_PARAMETERS`, else None."""
        parameter = BODY_PARAMETERS.get(self.name)
        return None if parameter is None else self.equation.params[parameter]

    def bind(self, operands: Sequence[Any], **replaced_params: Any) -> Sequence[Any]:
        equation, primitive = self.equation, self.equation.primitive
        params = primitive.get_bind_params({**equation.params, **replaced_params})
        origin = equation.source_info
        names = source_info_util.current_name_stack() + origin.name_stack
        with (
            source_info_util.user_context(origin.traceback, name_stack=names),
            equation.ctx.manager,
        ):
            results = primitive.bind(*operands, **params)
        return results if primitive.multiple_results else [results]

    def __str__(self) -> str:
        if self.body is None:
            return self.name
        return f"{getattr(self.body, 'jaxpr', self.body).debug_info.func_name} ({self.name})"


@dataclasses.dataclass
class Program:
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]


class Environment(dict[Value, Any]):
    """What each value holds while a program runs."""

    def __missing__(self, value: Value) -> Any:
        if value.constant is None:
            raise KeyError(value)
        return value.constant

    def read(self, values: Iterable[Value]) -> list[Any]:
        return [self[value] for value in values]

    def write(self, values: Iterable[Value], arrays: Iterable[Any]) -> None:
        self.update(zip(values, arrays, strict=True))

    def run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self.write(step.outputs, step.bind(self.read(step.inputs)))


def flatten(
    jaxpr: Any, inputs: Sequence[Value] | None = None, *, every_call: bool = False
) -> Program:
    """The steps that `jaxpr` needs, with plain `jit` calls inlined.

    Args:
        every_call: Whether to inline the calls in `BODY_PARAMETERS` too, which loses their rules.
    """
    if inputs is None:
        inputs = [Value(variable.aval) for variable in getattr(jaxpr, "jaxpr", jaxpr).invars]
    steps: dict[Any, Step] = {}
    outputs = _inline(jaxpr, inputs, steps, every_call)
    return Program(list(inputs), live(list(steps.values()), outputs), outputs)


def live(steps: Sequence[Any], outputs: Iterable[Value]) -> list[Any]:
    """Those of `steps` that have effects or that `outputs` need."""
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs) or (
            isinstance(step, Step) and step.equation.effects
        ):
            needed.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _inline(
    closed: Any, inputs: Sequence[Value], steps: dict[Any, Step], every_call: bool
) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[variable] = Value(variable.aval, constant=constant)

    def read(atom: Any) -> Value:
        if isinstance(atom, Literal):
            return Value(atom.aval, constant=atom.val, is_literal=np.ndim(atom.val) == 0)
        return values[atom]

    for equation in jaxpr.eqns:
        step = Step(equation, list(map(read, equation.invars)), [])
        if _is_plain_jit(step):
            results = _inline(equation.params["jaxpr"], step.inputs, steps, every_call)
        elif every_call and step.body is not None:
            results = _inline(step.body, step.inputs, steps, every_call)
        else:
            step.outputs = [Value(variable.aval, step) for variable in equation.outvars]
            results = steps.setdefault(_identity(step), step).outputs
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _identity(step: Step) -> Any:
    """Equal for a product that is written twice, which XLA would compute once."""
    if step.name not in ("dot_general", "transpose"):
        return step
    return step.name, *step.inputs, *step.equation.params.items()


def _is_plain_jit(step: Step) -> bool:
    """Whether the step is a `jit` that asks for nothing but its body."""
    if step.name != "jit":
        return False
    params = step.equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
        or params["compiler_options_kvs"]
    )
