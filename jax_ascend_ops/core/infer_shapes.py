"""`infer_shapes`, and the registry through which each family supplies its shape rules."""

import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from jax_ascend_ops.core.types import Shape

ShapeRule = Callable[..., dict[str, Shape]]
_Function = TypeVar("_Function", bound=Callable[..., object])


class _Registration(NamedTuple):
    signature: inspect.Signature
    rule: ShapeRule


_REGISTRY: dict[str, _Registration] = {}


def with_shape_rule(rule: ShapeRule) -> Callable[[_Function], _Function]:
    """Makes `infer_shapes` accept the decorated public function, which is returned unchanged.

    `rule` is called with that function's arguments by keyword and its defaults filled in, with
    shapes in place of arrays. A caller may omit any argument that `rule` does not require.
    """

    def register(function: _Function) -> _Function:
        _REGISTRY[function.__name__] = _Registration(inspect.signature(function), rule)
        return function

    return register


def register_shape_rule(name: str, rule: ShapeRule) -> None:
    """Makes `infer_shapes` accept an operator that is no function. It takes `rule`'s arguments."""
    _REGISTRY[name] = _Registration(inspect.signature(rule), rule)


def infer_shapes(operator: str, /, **arguments: object) -> dict[str, Shape]:
    """The shapes of an operator's outputs, from what is known of its inputs' shapes.

    It checks only what the outputs' shapes depend on, so a real call may still be refused.
    As in CANN, -1 is an unknown extent and (-2,) a shape of unknown rank. `embedding_bag` treats
    a shape as wholly known or wholly unknown, so a table of (-1, 16) leaves the width unknown too.

    Args:
        operator: The name of a public function, such as "embedding_bag", "matmul" or "sin". Or
            "embedding_tables", for a lookup, with a list of shapes as `tables`.
        **arguments: That function's arguments, with a shape in place of each array. The `cache` of
            `indexer_scores` and `lightning_indexer` is an `IndexerCache`, or the shape
            [blocks, size, 1, width] of CANN's cache array.

    Returns:
        Each output's shape, by CANN's name for it; "y" where there is only one.

    Raises:
        TypeError, ValueError: For an argument that is unknown or missing, or for known extents
            that leave the result undefined.
    """
    name = operator.removeprefix("elewise.") if isinstance(operator, str) else None
    if name not in _REGISTRY:
        raise ValueError(
            f"operator must be one of {', '.join(sorted(_REGISTRY))}; got {operator!r}"
        )
    signature, rule = _REGISTRY[name]
    try:
        bound = signature.bind_partial(**arguments)
        bound.apply_defaults()
        inspect.signature(rule).bind(**bound.arguments)
    except TypeError as error:
        raise TypeError(f"{name} takes {', '.join(signature.parameters)}: {error}") from None
    return rule(**bound.arguments)
