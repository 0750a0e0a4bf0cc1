"""The public functions `fuse` and `matmul`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jax_ascend_ops.core.device import named_device
from jax_ascend_ops.core.explain import uses_several_devices
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import ArrayLike, PyTree
from jax_ascend_ops.fusion import checks, operator
from jax_ascend_ops.fusion.compiled import Compiled, CompiledCache, Traced, inline_nested_calls
from jax_ascend_ops.fusion.partitioner import Template, TemplateName
from jax_ascend_ops.fusion.plan import Plan, make_plan
from jax_ascend_ops.fusion.state import arguments
from jax_ascend_ops.fusion.state.arguments import Arguments
from jax_ascend_ops.fusion.state.changes import Changes

_T = TypeVar("_T")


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

    The products and the bias are summed in float32, and the sum is rounded once. Precision follows
    `jax.default_matmul_precision`. The function is differentiable in forward and reverse mode.

    Args:
        x1: [..., M, K], in float32, bfloat16 or float16.
        x2: [..., K, N], in the dtype of `x1`. The batch axes of the two broadcast as in NumPy.
        bias: [N] or [1, N], in any of the three dtypes, or None.
        transpose_x1: Whether `x1` is given as [..., K, M].
        transpose_x2: Whether `x2` is given as [..., N, K].
        relu: Whether to return `max(y, 0)`.
        implementation: None to choose automatically, or "reference", "xla", "pallas_gpu", ...

    Returns:
        [..., M, N], in the dtype of `bias` if there is one, and otherwise in that of `x1`.

    Raises:
        TypeError: If a dtype is not supported, or those of `x1` and `x2` differ.
        ValueError: If the shapes do not fit together, or the result has over 2**48 elements.
        UnsupportedError: If the named implementation does not support the call.
    """
    options = checks.as_matmul_options(transpose_x1, transpose_x2, relu)
    operands = checks.as_matmul_operands(x1, x2, bias)
    request = Request.of(implementation)
    if inline_nested_calls.value and request.name is None:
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
        fn: Any JAX function, or a module or a method of one. It is jit-compiled. Arrays among the
            leaves of its arguments are traced, torch tensors included. All other leaves are static:
            they must be hashable, and a change to one compiles `fn` again. What `fn` changes in the
            pytrees that it is given, such as Flax NNX modules, is changed in the caller's too.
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


class Fused:
    """A function whose matmuls are fused with the elementwise ops on their results; see `fuse`."""

    def __init__(
        self, fn: Callable[..., PyTree], template: Template | None, request: Request
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._compiled = CompiledCache(self, fn, template, request)
        self._can_inline = template is None and request.name is None
        self._passes_fn = arguments.as_pytree(fn) is not None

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
            TypeError: If an argument is a masked array, or if `fn` stores a traced array in an
                object that is not a pytree among its arguments.
            ValueError: If a static argument is not hashable.
            UnsupportedError: If the named implementation does not support one of the matmuls.
        """
        if (
            inline_nested_calls.value
            and self._can_inline
            and not any(map(arguments.needs_conversion, jax.tree.leaves((args, kwargs))))
        ):
            return self._fn(*args, **kwargs)
        called, (result, changes) = self._with_arguments(self._run, args, kwargs)
        if changes is not None:
            changes.apply(called)
        return result

    def plan(self, *args: object, device: str | None = None, **kwargs: object) -> Plan:
        """Reports what a call with these arguments would fuse, and what it would not.

        Nothing is computed, compiled or changed, and the device need not be present.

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
        _, ((jaxpr, schedule, _), arrays) = self._with_arguments(self._trace, args, kwargs)
        partitioned = uses_several_devices(jaxpr.jaxpr, [*arrays, *jaxpr.consts])
        return make_plan(schedule, self._compiled.request, target, partitioned=partitioned)

    def _with_arguments(
        self, action: Callable[[Arguments], _T], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[Arguments, _T]:
        """Returns the arguments that `action` took, and its result.

        A module or a method of one is passed as an argument, so that its arrays are traced and its
        changes are carried out. One that cannot be traced, because Python code needs the values of
        its arrays or because it is unhashable, is closed over from then on.
        """
        closed_over = None, args, kwargs
        if not self._passes_fn:
            return closed_over, action(closed_over)
        passed = arguments.as_pytree(self._fn), args, kwargs
        try:
            return passed, action(passed)
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            try:
                result = action(closed_over)
            except Exception:
                raise error from None
        self._passes_fn = False
        return closed_over, result

    def _run(self, called: Arguments) -> tuple[PyTree, Changes | None]:
        static, arrays = arguments.split(called)
        return self._compiled.get(static).run(*arrays)

    def _trace(self, called: Arguments) -> tuple[Traced, list[object]]:
        static, arrays = arguments.split(called)
        compiled = Compiled(self._compiled, static, recompiles=0)
        traced = compiled.trace(arrays)
        compiled.watched.restore()
        return traced, arrays
