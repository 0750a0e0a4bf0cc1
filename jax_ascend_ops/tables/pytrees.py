"""Registers the classes that hold arrays for each stack as pytrees."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

_Class = TypeVar("_Class", bound=type)


def register(
    *, arrays: Sequence[str], by_stack: str, static: Sequence[str]
) -> Callable[[_Class], _Class]:
    """Like `jax.tree_util.register_dataclass`, but one field's path names the class's `_layout`.

    A checkpoint holds only the leaves and their paths. Tables of other sizes may have stacks of the
    same shape, and would otherwise be restored with each other's rows.

    Args:
        arrays, static: The fields, in the order of the constructor's arguments.
        by_stack: The one of `arrays` whose path gets the layout's fingerprint.
    """

    def flatten(node: Any) -> tuple[list[object], tuple[object, ...]]:
        return [getattr(node, x) for x in arrays], tuple(getattr(node, x) for x in static)

    def flatten_with_keys(node: Any) -> tuple[list[tuple[object, object]], tuple[object, ...]]:
        children, fields = flatten(node)
        marked = f"{by_stack}_of_layout_{node._layout.fingerprint}"
        keys = [jax.tree_util.DictKey(marked if x == by_stack else x) for x in arrays]
        return list(zip(keys, children, strict=True)), fields

    def decorate(cls: _Class) -> _Class:
        jax.tree_util.register_pytree_with_keys(
            cls, flatten_with_keys, lambda fields, children: cls(*children, *fields), flatten
        )
        return cls

    return decorate
