"""Lets the policy of an enclosing `jax.checkpoint` see the matmuls inside the operator.

A policy such as `dots_saveable` is asked about each primitive, and does not know ours. So results
pass through a mark: an identity that asks the policy about the plain ops that it stands for.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import Saveable
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir, partial_eval

_Policy: TypeAlias = Callable[..., object]


@dataclasses.dataclass(frozen=True, eq=False)
class PlainOps:
    """The equations that a marked array stands for. They are needed only under a policy."""

    equations: Callable[[], Iterable[JaxprEqn]]

    def are_saved_by(self, policy: _Policy) -> bool:
        """Whether the policy saves any of them. One that it would offload is recomputed."""
        answers = (
            policy(each.primitive, *(x.aval for x in each.invars), **each.params)
            for each in self.equations()
        )
        return any(answer is True or answer is Saveable for answer in answers)

    def __repr__(self) -> str:
        return "matmul"


def saved_like(
    plain_ops: PlainOps, x: jax.Array, *, until_differentiated: bool = False
) -> jax.Array:
    """Returns `x`, which is saved for the backward pass if the policy saves one of `plain_ops`.

    Args:
        until_differentiated: Whether the mark lapses once `x` has a tangent, because the rule that
            gives the tangent makes its own marks.
    """
    return _mark_p.bind(x, plain_ops=plain_ops, until_differentiated=until_differentiated)


def recomputed_as(plain_ops: PlainOps, x: jax.Array, substitute: jax.Array) -> jax.Array:
    """Returns `x`. If the policy saves one of `plain_ops`, the backward pass uses `substitute`.

    That is an equal array which is computed from the saved ones, and so needs no matmul. The
    forward pass does not use it.
    """
    if jax.typeof(x) != jax.typeof(substitute):
        return saved_like(plain_ops, x)
    return _mark_p.bind(x, substitute, plain_ops=plain_ops, until_differentiated=False)


def _split_for_checkpoint(
    policy: _Policy, unknown: Sequence[bool], recomputed: Sequence[bool], equation: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Divides a mark between the forward and the backward pass.

    Args:
        unknown: For each operand, whether only the backward pass has it.
        recomputed: For each operand, whether the backward pass has it without a residual.

    Returns:
        The equation of each pass, `unknown` and `recomputed` for the result, and new residuals.
    """

    def identity_of(i: int) -> JaxprEqn:
        return equation.replace(invars=[equation.invars[i]])

    x = equation.invars[0]
    if unknown[0]:
        return None, identity_of(0), [True], [True], []
    if not equation.params["plain_ops"].are_saved_by(policy):
        residuals = [x] if isinstance(x, Var) and not recomputed[0] else []
        return identity_of(0), identity_of(0), [False], [True], residuals
    if len(equation.invars) == 2 and recomputed[1] and not unknown[1]:
        return identity_of(0), identity_of(1), [False], [True], []
    return identity_of(0), None, [False], [False], []


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    x, *substitutes = operands
    if substitutes and axes[0] is not None and axes[1] is not None:
        substitute = jnp.moveaxis(substitutes[0], axes[1], axes[0])
        return recomputed_as(params["plain_ops"], x, substitute), axes[0]
    return _mark_p.bind(x, **params), axes[0]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: Any
) -> tuple[jax.Array, jax.Array]:
    y = primals[0] if params["until_differentiated"] else _mark_p.bind(*primals, **params)
    return y, tangents[0]


_mark_p = Primitive("ascend_checkpoint_mark")
_mark_p.def_impl(lambda x, *_, **__: x)
_mark_p.def_abstract_eval(lambda x, *_, **__: x)
mlir.register_lowering(_mark_p, lambda ctx, x, *_, **__: [x])
batching.primitive_batchers[_mark_p] = _batch
ad.primitive_jvps[_mark_p] = _jvp
ad.primitive_transposes[_mark_p] = lambda dy, x, *others, **_: [dy, *[None] * len(others)]
partial_eval.partial_eval_jaxpr_custom_rules[_mark_p] = _split_for_checkpoint
