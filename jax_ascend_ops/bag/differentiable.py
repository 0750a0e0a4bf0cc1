"""Ties the bag's forward pass to its gradients."""

import functools
from typing import Any

import jax
from jax import lax

from jax_ascend_ops.bag import shards
from jax_ascend_ops.bag.bags import Bags
from jax_ascend_ops.bag.checks import Options
from jax_ascend_ops.bag.forward import EMBEDDING_BAG
from jax_ascend_ops.bag.gradients import DENSE_GRADIENT, SPARSE_GRADIENT
from jax_ascend_ops.bag.row_wise import SCALES_GRADIENT
from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import XLA
from jax_ascend_ops.core.operator import Operator, Request


def pool(
    table: jax.Array, bags: Bags, options: Options, request: Request, find_winners: bool
) -> tuple[jax.Array, Any]:
    """y, and with `find_winners` the position that won each maximum."""
    function = _forward if request.name == "reference" else _with_gradients
    table, bags = meshes.vary_together((table, bags))
    return function(table, bags, options, request, find_winners)


def sparse_gradient(
    cotangent: jax.Array, table: jax.Array, bags: Bags, options: Options, request: Request
) -> tuple[jax.Array, jax.Array]:
    winners = None
    if options.mode == "max":
        _, winners = _forward(lax.stop_gradient(table), bags, options, request, True)
    attributes = {"table_rows": table.shape[0], **_attributes(options)}
    return compute(SPARSE_GRADIENT, request, cotangent, *bags, winners, **attributes)


def _attributes(options: Options) -> dict[str, Any]:
    return {
        "mode": options.mode,
        "padding_idx": options.padding_idx,
        "scale_grad_by_freq": options.scale_grad_by_freq,
    }


def _forward(
    table: jax.Array, bags: Bags, options: Options, request: Request, find_winners: bool
) -> Any:
    pool = functools.partial(compute, EMBEDDING_BAG, request, table, *bags, **_attributes(options))
    if options.table_is_computed:
        pool = functools.partial(pool, table_is_computed=True)
    if not options.table_axes:
        return pool(find_winners=find_winners)
    partial, winners = pool(find_winners=options.mode == "max", partial=True)
    y, winners = shards.merge(partial, winners, bags, options, table.dtype)
    return y, winners if find_winners else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _with_gradients(
    table: jax.Array, bags: Bags, options: Options, request: Request, find_winners: bool
) -> Any:
    return _forward(table, bags, options, request, find_winners)


def _forward_and_residuals(
    table: jax.Array, bags: Bags, options: Options, request: Request, find_winners: bool
) -> Any:
    """Keeps the operands and, for max, [B, D] winners: nothing of size [N, D]."""
    y, winners = _forward(table, bags, options, request, options.mode == "max")
    return (y, winners if find_winners else None), (table, bags, winners)


def _gradient(operator: Operator, forward: Request, *operands: Any, **attributes: Any) -> Any:
    # The XLA gradients take the forward pass's knobs, with which tests choose their strategy.
    request = forward if forward.implementation is XLA else forward.for_step(operator)
    return compute(operator, request, *operands, **attributes)


def _backward(
    options: Options, request: Request, find_winners: bool, residuals: Any, cotangents: Any
) -> Any:
    (table, bags, winners), cotangent = residuals, cotangents[0]
    attributes = {"table_rows": table.shape[0], **_attributes(options)}
    d_table = _gradient(DENSE_GRADIENT, request, cotangent, *bags, winners, **attributes)
    d_scales = None
    if bags.scales is not None:
        operands = table, bags.indices, bags.bounds, cotangent
        d_scales = _gradient(SCALES_GRADIENT, request, *operands, padding_idx=options.padding_idx)
    return d_table, Bags(None, None, d_scales)


_with_gradients.defvjp(_forward_and_residuals, _backward)
