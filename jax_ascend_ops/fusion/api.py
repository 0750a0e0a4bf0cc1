"""`fuse`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_ascend_ops.core.device import named_device
from jax_ascend_ops.core.explain import uses_several_devices
from jax_ascend_ops.core.implementations import ImplementationName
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
    fn: Callable[..., Any],
    *,
    template: str | None = None,
    implementation: ImplementationName | None = None,
) -> "Fused":
    """`fn`, with each matmul and the elementwise work on its result in one kernel.

    The result gives what `fn` gives, and has the same derivatives, custom ones included. What
    cannot be fused runs as it would have; `.plan(*args)` says what and why.

    Args:
        fn: Any JAX function. It is jit-compiled: the arrays among the leaves of its arguments are
            traced. All other leaves are static, so they must be hashable and must not change.
        template: None for the best one, or "UBFuse" (the epilogue runs on each tile on chip),
            "Common" (on the stored product) or "Fixpip" (regions get no epilogue).
        implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...
            It applies to every region.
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

        def fused(static: Any, *arrays: Any) -> Any:
            _, planned, structure = self._trace(static, arrays)
            return jax.tree.unflatten(structure, _run(planned, request, *arrays))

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
        return self._jitted(*_split(args, kwargs))

    def plan(self, *args: Any, device: str | None = None, **kwargs: Any) -> Plan:
        """How a call with these arguments runs. Nothing is computed or compiled.

        Args:
            *args: Arrays may be given as `jax.ShapeDtypeStruct`.
            device: None for this machine's, or "cpu", "t4", "l4", "a100", "h100", "v5e" or "v6e".

        Raises:
            UnsupportedError: If a named implementation could not run a region on `device`.
        """
        target = named_device(device)
        static, *arrays = _split(args, kwargs)
        jaxpr, planned, _ = self._trace(static, arrays)
        spread = uses_several_devices(jaxpr.jaxpr, [*arrays, *jaxpr.consts])
        return plan(planned, self._request, target, partitioned=spread)

    def _trace(
        self, static: Any, arrays: Sequence[Any], inlining: bool = True
    ) -> tuple[Any, Schedule, Any]:
        """The jaxpr, its schedule, and the structure of the results."""
        structure, fixed = static

        def of_arrays(*arrays: Any) -> Any:
            remaining = iter(arrays)
            leaves = [next(remaining) if each is None else each[0] for each in fixed]
            args, kwargs = jax.tree.unflatten(structure, leaves)
            return self._fn(*args, **kwargs)

        with being_fused(inlining):
            jaxpr, results = jax.make_jaxpr(of_arrays, return_shape=True)(*arrays)
        planned = schedule(jaxpr, self._template)
        if inlining and planned.hides_matmuls:  # which an inner call may have to fuse by itself
            return self._trace(static, arrays, inlining=False)
        return jaxpr, planned, jax.tree.structure(results)


def _split(args: Any, kwargs: Any) -> list[Any]:
    """All that is static, and then each array."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    fixed = tuple(None if isinstance(x, _ARRAY_TYPES) else _static_key(x) for x in leaves)
    return [(structure, fixed), *(x for x in leaves if isinstance(x, _ARRAY_TYPES))]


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
    traced = jax.make_jaxpr(jax.jit(body))(*operands)  # the jit keeps any constants inside
    new_body = traced.jaxpr if call.name == "remat2" else traced
    return call.bind(operands, **{BODY_PARAMETERS[call.name]: new_body})
