"""`fuse`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_ascend_ops.core.device import named_device
from jax_ascend_ops.core.explain import is_spread
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.fusion.derivatives import run_region
from jax_ascend_ops.fusion.partitioner import Template
from jax_ascend_ops.fusion.plan import Plan, plan
from jax_ascend_ops.fusion.program import BODY_PARAMETERS, Environment, Step
from jax_ascend_ops.fusion.region import Region
from jax_ascend_ops.fusion.schedule import Schedule, schedule

# True while `fuse` traces a function. Inner calls of `fuse` and `matmul` that ask for nothing
# particular then show their plain steps, so that the outer one can fuse across them.
being_fused = jax.make_user_context(False)

_ARRAY_TYPES = (jax.Array, jax.Ref, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def fuse(
    fn: Callable[..., Any], *, template: str | None = None, implementation: str | None = None
) -> "Fused":
    """`fn`, with each matmul and the elementwise work on its result in one kernel.

    The result gives what `fn` gives, and has the same derivatives, custom ones included. What
    cannot be fused runs as it would have; `.plan(*args)` says what and why.

    Args:
        fn: Any JAX function. It is jit-compiled: arrays and Python floats among the leaves of its
            arguments are traced, and all other leaves are static, so they must be hashable.
        template: None for the best one, or "UBFuse" (the epilogue runs on each tile on chip),
            "Common" (on the stored product) or "Fixpip" (regions get no epilogue).
        implementation: None for the best one here, or a name. It applies to every region.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function; got {type(fn).__name__}")
    return Fused(fn, _as_template(template), Request.of(implementation))


def _as_template(name: Any) -> Template | None:
    if name is None:
        return None
    for template in Template:
        if isinstance(name, str) and name.lower() == template.lower():
            return template
    raise ValueError(f"template must be None or one of {', '.join(Template)}; got {name!r}")


class Fused:
    """What `fuse` returns."""

    def __init__(self, fn: Callable[..., Any], template: Template | None, request: Request) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._template, self._request = fn, template, request
        self._traced_types: tuple[type, ...] = (*_ARRAY_TYPES, float, complex)

        def fused(static: Any, *arrays: Any) -> Any:
            jaxpr, structure = self._trace(static, arrays)
            return jax.tree.unflatten(structure, _run(schedule(jaxpr, template), request, *arrays))

        self._jitted = jax.jit(fused, static_argnums=0)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Lets `@fuse` decorate a method."""
        if instance is None:
            return self
        bound: Any = functools.partial(self, instance)
        bound.plan = functools.partial(self.plan, instance)
        return bound

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if being_fused.value and self._template is None and self._request.name is None:
            return self._fn(*args, **kwargs)
        return self._split_and(self._jitted, args, kwargs)

    def plan(self, *args: Any, device: str | None = None, **kwargs: Any) -> Plan:
        """How a call with these arguments runs. Nothing is computed or compiled.

        Args:
            *args: Arrays may be given as `jax.ShapeDtypeStruct`.
            device: None for this machine's, or "cpu", "t4", "l4", "a100", "h100", "v5e" or "v6e".

        Raises:
            UnsupportedError: If a named implementation could not run a region on `device`.
        """
        target = named_device(device)

        def planned(static: Any, *arrays: Any) -> Plan:
            jaxpr, _ = self._trace(static, arrays)
            spread = is_spread(jaxpr.jaxpr, [*arrays, *jaxpr.consts])
            return plan(schedule(jaxpr, self._template), self._request, target, partitioned=spread)

        return self._split_and(planned, args, kwargs)

    def _split_and(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`function(static, *arrays)`. Floats turn static once `fn` is seen to need a value."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        traced = self._traced_types
        fixed = tuple(None if isinstance(x, traced) else _static_key(x) for x in leaves)
        try:
            return function((structure, fixed), *[x for x in leaves if isinstance(x, traced)])
        except jax.errors.JAXTypeError:
            if traced is _ARRAY_TYPES or not any(type(x) in (float, complex) for x in leaves):
                raise
        self._traced_types = _ARRAY_TYPES
        return self._split_and(function, args, kwargs)

    def _trace(self, static: Any, arrays: Sequence[Any]) -> tuple[Any, Any]:
        structure, fixed = static

        def of_arrays(*arrays: Any) -> Any:
            remaining = iter(arrays)
            leaves = [next(remaining) if each is None else each[0] for each in fixed]
            args, kwargs = jax.tree.unflatten(structure, leaves)
            return self._fn(*args, **kwargs)

        with being_fused(True):
            jaxpr, results = jax.make_jaxpr(of_arrays, return_shape=True)(*arrays)
        return jaxpr, jax.tree.structure(results)


def _static_key(leaf: Any) -> tuple[Any, ...]:
    """Equal only for leaves that trace alike, which 1 and True, or 0.0 and -0.0, do not."""
    return leaf, repr(leaf) if isinstance(leaf, int | float | complex) else type(leaf)


def _run(planned: Schedule, request: Request, *arrays: Any) -> list[Any]:
    environment = Environment(zip(planned.program.inputs, arrays, strict=True))
    for item in planned.items:
        operands = environment.read(item.inputs)
        if isinstance(item, Region):
            results = run_region(item, request, operands)
        elif item in planned.inner:
            results = _call_with(
                item, functools.partial(_run, planned.inner[item], request), operands
            )
        else:
            results = item.bind(operands)
        environment.write(item.outputs, results)
    return environment.read(planned.program.outputs)


def _call_with(call: Step, body: Callable[..., Any], operands: Sequence[Any]) -> Sequence[Any]:
    """A checkpoint or a call with a custom derivative, around a new body."""
    params = call.equation.params
    if call.name == "remat2":
        options = {"policy": params["policy"], "prevent_cse": params["prevent_cse"]}
        return jax.checkpoint(body, **options)(*operands)
    return call.bind(operands, **{BODY_PARAMETERS[call.name]: jax.make_jaxpr(body)(*operands)})
