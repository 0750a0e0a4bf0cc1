"""A jaxpr as a flat list of steps, which can be reordered and evaluated again."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, primitives

from jax_ascend_ops.core.operator import Call

# Which of the two a call holds depends on the primitive and on the version of JAX.
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr


class _WrapperKind(NamedTuple):
    user_name: str  # The JAX function with which users create it.
    body_parameter: str  # The parameter of the equation that holds the body.


# A *wrapper* is a call that decides how its body is differentiated. Inlining it would lose that.
_WRAPPERS = {
    primitives.custom_jvp_call_p: _WrapperKind("custom_jvp", "call_jaxpr"),
    primitives.custom_vjp_call_p: _WrapperKind("custom_vjp", "call_jaxpr"),
    primitives.remat_p: _WrapperKind("checkpoint", "jaxpr"),
}


@dataclasses.dataclass(eq=False)
class Value:
    """A variable or constant of the program.

    Attributes:
        aval: Its JAX type, usually a `ShapedArray`.
        producer: The step that computes it; None for an argument or a constant.
        constant: Its contents, if it is a literal or was closed over.
        is_literal: Whether `constant` is a scalar that is known at trace time.
    """

    aval: Any
    producer: "Step | None" = None
    constant: Any = None
    is_literal: bool = False


@dataclasses.dataclass(eq=False)
class Step:
    """One equation of a jaxpr, with `Value`s in place of its variables.

    Attributes:
        callers: The calls that it was inlined from, innermost first.
        purpose: If it stands for none of the user's ops, what a plan says of it.
    """

    equation: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    callers: tuple[JaxprEqn, ...] = dataclasses.field(default=(), kw_only=True)
    purpose: str | None = dataclasses.field(default=None, kw_only=True)

    @property
    def primitive(self) -> Primitive:
        return self.equation.primitive

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def has_effects(self) -> bool:
        return bool(self.equation.effects)

    @property
    def is_wrapper(self) -> bool:
        """Whether the step is a `checkpoint`, or a call with a custom derivative."""
        return self.primitive in _WRAPPERS

    @property
    def body_parameter(self) -> str:
        """The name of the parameter that holds a wrapper's body."""
        return _WRAPPERS[self.primitive].body_parameter

    @property
    def body(self) -> AnyJaxpr:
        """The body of a wrapper."""
        return self.params[self.body_parameter]

    def bind(self, operands: Sequence[jax.Array], **new_params: object) -> Sequence[jax.Array]:
        """Applies the primitive again, with the source location and names of the original."""
        params = self.primitive.get_bind_params({**self.params, **new_params})
        origin = self.equation.source_info
        names = source_info_util.current_name_stack() + origin.name_stack
        with (
            source_info_util.user_context(origin.traceback, name_stack=names),
            self.equation.ctx.manager,
        ):
            results = self.primitive.bind(*operands, **params)
        return results if self.primitive.multiple_results else [results]

    @property
    def operator_name(self) -> str | None:
        """The operator of this library, such as a quantiser, that the step is or directly wraps."""
        equations = _open(self.body).eqns if self.is_wrapper else [self.equation]
        calls = (each.params.get("call") for each in equations)
        return next((call.operator.name for call in calls if isinstance(call, Call)), None)

    def __str__(self) -> str:
        """The step's name in a plan, such as "add", "relu (custom_jvp)" or "dynamic_quant"."""
        if self.operator_name is not None:
            return self.operator_name
        if not self.is_wrapper:
            return self.primitive.name
        return f"{_open(self.body).debug_info.func_name} ({_WRAPPERS[self.primitive].user_name})"


@dataclasses.dataclass
class Program:
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]


class Environment(dict[Value, jax.Array]):
    """The array of each value while a program runs. Constants need no entry."""

    def __missing__(self, value: Value) -> jax.Array:
        if value.constant is None:
            raise KeyError(value)
        return value.constant

    def read(self, values: Iterable[Value]) -> list[jax.Array]:
        return [self[value] for value in values]

    def write(self, values: Iterable[Value], arrays: Iterable[jax.Array]) -> None:
        self.update(zip(values, arrays, strict=True))

    def run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self.write(step.outputs, step.bind(self.read(step.inputs)))


def flatten(
    jaxpr: AnyJaxpr, inputs: Sequence[Value] | None = None, *, inline_wrappers: bool = False
) -> Program:
    """Converts a jaxpr to steps, with plain `jit` calls inlined and dead code removed.

    Args:
        inputs: The values of its arguments, if it is the body of a step.
        inline_wrappers: Whether to inline wrappers too, which loses their derivative rules.
    """
    if inputs is None:
        inputs = list(map(Value, argument_types(jaxpr)))
    steps: dict[Hashable, Step] = {}
    outputs = _inline(jaxpr, inputs, steps, inline_wrappers)
    return Program(list(inputs), remove_dead_code(list(steps.values()), outputs), outputs)


def trace(function: Callable[..., Any], avals: Sequence[Any]) -> ClosedJaxpr:
    """The jaxpr of a function for arguments of exactly these JAX types."""
    return jax.make_jaxpr(function)(*avals)


def argument_types(jaxpr: AnyJaxpr) -> list[Any]:
    return [variable.aval for variable in _open(jaxpr).invars]


class _Computation(Protocol):
    """A step or a region."""

    inputs: list[Value]
    outputs: list[Value]

    @property
    def has_effects(self) -> bool: ...


_Item = TypeVar("_Item", bound=_Computation)


def remove_dead_code(items: Sequence[_Item], outputs: Iterable[Value]) -> list[_Item]:
    """Keeps the items that have effects, and those that they or `outputs` depend on."""
    needed, kept = set(outputs), []
    for item in reversed(items):
        if item.has_effects or not needed.isdisjoint(item.outputs):
            needed.update(item.inputs)
            kept.append(item)
    return kept[::-1]


def _open(jaxpr: AnyJaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def _inline(
    closed: AnyJaxpr,
    inputs: Sequence[Value],
    steps: dict[Hashable, Step],
    inline_wrappers: bool,
    callers: tuple[JaxprEqn, ...] = (),
) -> list[Value]:
    """Adds the steps of a jaxpr to `steps`, and returns its results."""
    jaxpr = _open(closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[variable] = Value(variable.aval, constant=constant)

    def read(atom: Var | Literal) -> Value:
        if isinstance(atom, Literal):
            return Value(atom.aval, constant=atom.val, is_literal=np.ndim(atom.val) == 0)
        return values[atom]

    for equation in jaxpr.eqns:
        step = Step(equation, list(map(read, equation.invars)), [], callers=callers)
        inside = (equation, *callers)
        if _is_plain_jit(step):
            results = _inline(step.params["jaxpr"], step.inputs, steps, inline_wrappers, inside)
        elif inline_wrappers and step.is_wrapper:
            results = _inline(step.body, step.inputs, steps, inline_wrappers, inside)
        else:
            step.outputs = [Value(variable.aval, step) for variable in equation.outvars]
            results = steps.setdefault(_deduplication_key(step), step).outputs
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _deduplication_key(step: Step) -> Hashable:
    """Equal for a matmul that is written twice. XLA would compute it once, so `fuse` must too."""
    if step.primitive not in (primitives.dot_general_p, primitives.transpose_p):
        return step
    return step.primitive, *step.inputs, *step.params.items()


def _is_plain_jit(step: Step) -> bool:
    """Whether the step is a `jit` with no shardings, layouts or compiler options of its own."""
    if step.primitive is not primitives.jit_p:
        return False
    params = step.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
        or params["compiler_options_kvs"]
    )
