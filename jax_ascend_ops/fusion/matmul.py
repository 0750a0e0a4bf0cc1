"""`matmul`: upstream's plain variants, as a graph of one cube node."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.infer_shapes import with_shape_rule
from jax_ascend_ops.core.inputs import as_array, as_flag, device_dtype
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.tangents import tangent_of
from jax_ascend_ops.fusion import primitives, shape_rule
from jax_ascend_ops.fusion.api import being_fused
from jax_ascend_ops.fusion.execution import MATMUL, Work
from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.nodes import Layout

_Flags = tuple[bool, bool, bool]  # transpose_x1, transpose_x2, relu


@with_shape_rule(shape_rule.matmul)
def matmul(
    x1: Any,
    x2: Any,
    bias: Any = None,
    *,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    relu: bool = False,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """y = op(x1) @ op(x2) + bias, then max(y, 0) with `relu`. Differentiable in both modes.

    Sums and bias are added in float32, and rounded once.

    Args:
        x1: [..., M, K], or with `transpose_x1` [..., K, M]; float32, bfloat16 or float16.
        x2: [..., K, N], or with `transpose_x2` [..., N, K]; of the same dtype. Batch axes
            broadcast as in NumPy.
        bias: [N] or [1, N], of any of the three dtypes.
        implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...

    Returns:
        [..., M, N], of the bias's dtype if there is one, else of the operands'.
    """
    flags = (
        as_flag("transpose_x1", transpose_x1),
        as_flag("transpose_x2", transpose_x2),
        as_flag("relu", relu),
    )
    given = {"x1": x1, "x2": x2} | ({} if bias is None else {"bias": bias})
    operands = [as_array(name, value) for name, value in given.items()]
    for name, operand in zip(given, operands, strict=True):
        if device_dtype(operand) not in primitives.FLOATS:
            raise TypeError(f"{name} must be float32, bfloat16 or float16; got {operand.dtype}")
    request = Request.of(implementation)
    if being_fused.value and request.name is None:
        _graph(flags, *map(jnp.asarray, operands))  # for its checks
        return _plain(flags, *map(jnp.asarray, operands))
    return _matmul(flags, request, *operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _matmul(flags: _Flags, request: Request, *operands: jax.Array) -> jax.Array:
    work = Work.of(_graph(flags, *operands), None)
    left, right = map(meshes.spec_of, operands[:2])
    spec = meshes.broadcast_spec(
        (*left[:-2], left[-1 if flags[0] else -2], None),
        (*right[:-2], None, right[-2 if flags[1] else -1]),
    )
    return meshes.with_auto_axes(
        functools.partial(_differentiable, flags, request, work), spec, *operands
    )


def _graph(flags: _Flags, x1: jax.Array, x2: jax.Array, *bias: jax.Array) -> Graph:
    if x1.dtype != x2.dtype:
        raise TypeError(f"x1 and x2 must have one dtype; got {x1.dtype} and {x2.dtype}")
    if min(x1.ndim, x2.ndim) < 2:
        raise ValueError(f"x1 and x2 must have 2 or more axes; got {x1.shape} and {x2.shape}")
    own_axes = (("k", "m") if flags[0] else ("m", "k"), ("n", "k") if flags[1] else ("k", "n"))
    left, right = (
        dict(zip(a, x.shape[-2:], strict=True)) for a, x in zip(own_axes, (x1, x2), strict=True)
    )
    if left["k"] != right["k"]:
        raise ValueError(
            f"x1 {x1.shape} and x2 {x2.shape} must agree in K; with transpose_x1={flags[0]} and "
            f"transpose_x2={flags[1]} it is {left['k']} and {right['k']}"
        )
    if bias and bias[0].shape not in ((right["n"],), (1, right["n"])):
        raise ValueError(
            f"bias must have shape [N] or [1, N], with N = {right['n']}; got {bias[0].shape}"
        )
    try:
        batch_shape = lax.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the batch axes of x1 {x1.shape} and x2 {x2.shape} must broadcast"
        ) from None

    batch = {f"b{i}": extent for i, extent in enumerate(batch_shape)}
    graph = Graph("matmul", batch | left | right)
    loads = []
    for index, (x, axes) in enumerate(zip((x1, x2, *bias), (*own_axes, ("m", "n")), strict=False)):
        layout = Layout.dense((*batch, *axes), (1,) * (len(batch) + 2 - x.ndim) + x.shape)
        data = graph.data(f"data{index}", x.dtype, index=index)
        loads.append(graph.load(f"load{index}", data, layout))
    cube = graph.matmul(
        "matmul",
        loads[0],
        loads[1],
        graph.layout(*batch, "m", "n"),
        bias=loads[2] if bias else None,
        transpose_x1=flags[0],
        transpose_x2=flags[1],
        has_relu=flags[2],
        precision=_default_precision(),
    )
    graph.output("y", graph.store("store", cube), index=0)
    return graph


def _default_precision() -> Any:
    """What `jax.default_matmul_precision` asks of a product made now."""
    row = jax.ShapeDtypeStruct((1,), jnp.float32)
    return jax.make_jaxpr(lax.dot)(row, row).eqns[0].params["precision"]


def _sums(flags: _Flags, x1: jax.Array, x2: jax.Array, dtype: Any) -> jax.Array:
    x1, x2 = (x.mT if transposed else x for x, transposed in zip((x1, x2), flags, strict=False))
    return jnp.matmul(x1, x2, preferred_element_type=dtype)


def _plain(flags: _Flags, x1: jax.Array, x2: jax.Array, *bias: jax.Array) -> jax.Array:
    y = _sums(flags, x1, x2, jnp.float32 if bias else x1.dtype)
    if bias:
        y = (y + lax.broadcast_to_rank(bias[0], y.ndim).astype(y.dtype)).astype(bias[0].dtype)
    return jax.nn.relu(y) if flags[2] else y


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _differentiable(flags: _Flags, request: Request, work: Work, *operands: jax.Array) -> jax.Array:
    return compute(MATMUL, request, *operands, work=work)[0]


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _jvp(flags: _Flags, request: Request, work: Work, operands: Any, tangents: Any) -> Any:
    y = _differentiable(flags, request, work, *operands)
    tangent = tangent_of(functools.partial(_plain, (*flags[:2], False)), operands, tangents)
    return y, jnp.where(y > 0, tangent, 0) if flags[2] else tangent
