"""The public functions `fuse` and `matmul`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from jax_ascend_ops.core.device import named_device
from jax_ascend_ops.core.explain import uses_several_devices
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import ArrayLike, PyTree
from jax_ascend_ops.fusion import checks, operator
from jax_ascend_ops.fusion.partitioner import Template, TemplateName
from jax_ascend_ops.fusion.plan import Plan, make_plan
from jax_ascend_ops.fusion.state.arguments import StaticArguments, needs_conversion, split
from jax_ascend_ops.fusion.state.changes import call_on_copies
from jax_ascend_ops.fusion.tracing import interpreters
from jax_ascend_ops.fusion.tracing.run import run_schedule
from jax_ascend_ops.fusion.tracing.schedule import Schedule, make_schedule

# True while `fuse` traces a function. Nested calls of `fuse` and `matmul` that name no template or
# implementation then trace as plain JAX ops, so that the outer call can fuse across them.
_inline_nested_calls = jax.make_user_context(False)


@with_shape_rule(checks.matmul_shape_rule)
def matmul(
    x1: ArrayLike,
    x2: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    relu: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Computes `y = x1 @ x2 + bias`, as CANN's MatMul, MatMulBias and their Batch forms do.

    Float products and the bias are summed in float32, and the sum is rounded once. Precision
    follows `jax.default_matmul_precision`; Hopper's FP8 tensor cores sum each 128 terms in fewer
    bits. int8 products are summed in int32, exactly for K below 2**17, and beyond that modulo
    2**32. An int32 bias is added to those sums likewise, and a float bias in float32. The function
    is differentiable in its float arguments, in forward and reverse mode.

    Args:
        x1: [..., M, K], in float32, bfloat16, float16, int8, float8_e4m3fn or float8_e5m2.
        x2: [..., K, N], in the dtype of `x1`. The batch axes of the two broadcast as in NumPy.
        bias: [N] or [1, N], in float32, bfloat16 or float16, or None. With int8 also in int32.
        transpose_x1: Whether `x1` is given as [..., K, M].
        transpose_x2: Whether `x2` is given as [..., N, K].
        relu: Whether to return `max(y, 0)`.
        implementation: None to choose automatically, or "reference", "xla", "pallas_gpu", ...

    Returns:
        [..., M, N], in the dtype of `bias` if there is one. Otherwise it is int32 for int8, float32
        for FP8, and in the dtype of `x1` for other floats.

    Raises:
        TypeError: If a dtype is not supported, or those of `x1` and `x2` differ.
        ValueError: If the shapes do not fit together, or the result has over 2**48 elements.
        UnsupportedError: If the named implementation does not support the call.
    """
    options = checks.as_matmul_options(transpose_x1, transpose_x2, relu)
    operands = checks.as_matmul_operands(x1, x2, bias)
    request = Request.of(implementation)
    if _inline_nested_calls.value and request.name is None:
        return operator.inline_matmul(options, *operands)
    return operator.matmul(options, request, *operands)


def fuse(
    fn: Callable[..., PyTree],
    *,
    template: TemplateName | Template | None = None,
    implementation: ImplementationName | None = None,
) -> "Fused":
    """Wraps `fn` so that each matmul and the elementwise ops on its result run in one kernel.

    The wrapper returns what `fn` returns and has the same derivatives, custom ones included. Ops
    that cannot be fused run in XLA as usual; `.plan(*args)` lists them and says why.

    Args:
        fn: Any JAX function. It is jit-compiled. Arrays among the leaves of its arguments are
            traced, torch tensors included. All other leaves are static, so they must be hashable
            and must not be mutated. What `fn` changes in the pytrees that it is given, such as Flax
            NNX modules, is changed in the caller's too.
        template: How the elementwise ops run. "UBFuse" runs them inside the matmul kernel, "Common"
            runs them after the product has been written to memory, and "Fixpip" fuses none of them.
            None picks UBFuse where a kernel supports it, and Common elsewhere.
        implementation: None to choose automatically, or "reference", "xla", "pallas_gpu", ...
            It applies to every matmul in `fn`.

    Returns:
        A function with the signature of `fn`, and with a `plan` method. It can decorate a method.

    Raises:
        TypeError: If `fn` is not callable.
        ValueError: If `template` or `implementation` is unknown.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function; got {type(fn).__name__}")
    return Fused(fn, checks.as_template(template), Request.of(implementation))


class _Traced(NamedTuple):
    """A trace of the function. Its result is a pair: the function's own, and its `Changes`."""

    jaxpr: ClosedJaxpr
    schedule: Schedule
    result_structure: PyTreeDef


class Fused:
    """A function whose matmuls are fused with the elementwise ops on their results; see `fuse`."""

    def __init__(
        self, fn: Callable[..., PyTree], template: Template | None, request: Request
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._template, self._request = fn, template, request

        def fused(static: StaticArguments, *arrays: jax.Array) -> PyTree:
            traced = self._trace(static, arrays)
            results = run_schedule(traced.schedule, request, *arrays)
            return jax.tree.unflatten(traced.result_structure, results)

        self._jitted = jax.jit(fused, static_argnums=0)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Lets `@fuse` decorate a method."""
        if instance is None:
            return self
        bound: Any = functools.partial(self, instance)
        bound.plan = functools.partial(self.plan, instance)
        return bound

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        """Returns `fn(*args, **kwargs)`, and makes the changes that `fn` makes to its arguments.

        Raises:
            TypeError: If an argument is a masked array, or if `fn` changes a static argument.
            ValueError: If a static argument is not hashable.
            UnsupportedError: If the named implementation does not support one of the matmuls.
        """
        if (
            _inline_nested_calls.value
            and self._template is None
            and self._request.name is None
            and not any(map(needs_conversion, jax.tree.leaves((args, kwargs))))
        ):
            return self._fn(*args, **kwargs)
        static, arrays = split((args, kwargs))
        result, changes = self._jitted(static, *arrays)
        if changes is not None:
            changes.apply((args, kwargs))
        return result

    def plan(self, *args: object, device: str | None = None, **kwargs: object) -> Plan:
        """Reports what a call with these arguments would fuse, and what it would not.

        Nothing is computed or compiled, so the device need not be present. The arguments are left
        as they are.

        Args:
            *args: The function's arguments. Arrays may be given as `jax.ShapeDtypeStruct`.
            device: None for this machine's, or "cpu", "t4", "l4", "a100", "h100", "v5e" or "v6e".
            **kwargs: The function's keyword arguments.

        Returns:
            A record that prints as a report, and that draws its graphs in a notebook.

        Raises:
            UnsupportedError: If the named implementation could not run a matmul on `device`.
        """
        target = named_device(device)
        static, arrays = split((args, kwargs))
        jaxpr, schedule, _ = self._trace(static, arrays)
        partitioned = uses_several_devices(jaxpr.jaxpr, [*arrays, *jaxpr.consts])
        return make_plan(schedule, self._request, target, partitioned=partitioned)

    def _trace(
        self, static: StaticArguments, arrays: Sequence[object], inline: bool = True
    ) -> _Traced:
        def of_arrays(*arrays: jax.Array) -> PyTree:
            return call_on_copies(self._fn, static, arrays)

        with _inline_nested_calls(inline):
            jaxpr, results = jax.make_jaxpr(of_arrays, return_shape=True)(*arrays)
        schedule = make_schedule(jaxpr, self._template, self._request)
        if self._request.interpreted:
            interpreters.unschedule_calls(schedule)
        if inline and schedule.has_unreachable_matmul:
            # A matmul in a `shard_map`, say, is out of this call's reach. It may have come from a
            # nested `fuse`, so trace again and let nested calls do their own fusion.
            return self._trace(static, arrays, inline=False)
        return _Traced(jaxpr, schedule, jax.tree.structure(results))
