"""Splits the arguments of a fused function into the arrays that are traced, and the rest."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jax_ascend_ops.core.inputs import as_array, is_array_like
from jax_ascend_ops.core.types import PyTree
from jax_ascend_ops.fusion.state.snapshot import Root
from jax_ascend_ops.fusion.state.views import SCALAR_TYPES, is_tracked_by_jax

Arguments: TypeAlias = tuple[tuple[object, ...], dict[str, object]]
ARGUMENT_NAMES = ("args", "kwargs")

_TRACED_AS_THEY_ARE = (
    jax.Array,
    jax.Ref,
    jax.core.Tracer,
    np.number,
    np.bool_,
    jax.ShapeDtypeStruct,
)
_ARRAY_TYPES: set[type] = {np.ndarray}  # A cache, because `isinstance(x, jax.Array)` is slow.


class StaticArguments(NamedTuple):
    """The arguments of a call without their arrays. Equal ones give the same trace.

    Attributes:
        structure: The pytree structure of the `Arguments`.
        leaves: None for an array, and the `_cache_key` of any other leaf.
        repeats: For a node that appears again, as a layer that two others share does, its position
            and that of its first appearance. Positions count all nodes and leaves, parents first.
    """

    structure: PyTreeDef
    leaves: tuple[tuple[object, str | type] | None, ...]
    repeats: tuple[tuple[int, int], ...]

    def restore(self, arrays: Sequence[object]) -> Arguments:
        """A copy of the arguments, with these arrays filled in."""
        remaining = iter(arrays)
        leaves = [next(remaining) if key is None else key[0] for key in self.leaves]
        arguments = jax.tree.unflatten(self.structure, leaves)
        return _merge_repeats(arguments, dict(self.repeats)) if self.repeats else arguments

    def objects(self) -> list[Root]:
        """The objects that a copy shares with the original: static leaves, and static fields."""
        leaves = [(f"a static {type(key[0]).__name__}", key[0]) for key in self.leaves if key]
        return [*leaves, *_static_fields(self.structure)]


def split(arguments: Arguments) -> tuple[StaticArguments, list[object]]:
    """Separates the static part of a call from its arrays: all that an operator takes as one."""
    nodes: list[object] = []
    leaves, structure = jax.tree.flatten(arguments, is_leaf=nodes.append)  # type: ignore[arg-type]
    has_containers = len(nodes) > len(leaves) + 1 + len(arguments)
    repeats = _repeats(nodes, leaves) if has_containers else ()
    if _ARRAY_TYPES.issuperset(map(type, leaves)):
        return StaticArguments(structure, (None,) * len(leaves), repeats), leaves
    keys: list[tuple[object, str | type] | None] = []
    arrays = []
    for leaf in leaves:
        if type(leaf) in _ARRAY_TYPES or _is_traced_as_it_is(leaf):
            arrays.append(leaf)
            keys.append(None)
        elif needs_conversion(leaf):
            arrays.append(_converted(leaf, arguments))
            keys.append(None)
        else:
            keys.append(_cache_key(leaf, arguments))
    return StaticArguments(structure, tuple(keys), repeats), arrays


def needs_conversion(leaf: object) -> bool:
    """Whether the leaf is an array that JAX does not take as it is, such as a torch tensor."""
    if type(leaf) in SCALAR_TYPES or type(leaf) in _ARRAY_TYPES or _is_traced_as_it_is(leaf):
        return False
    return is_array_like(leaf) and not is_tracked_by_jax(leaf)


def _is_traced_as_it_is(leaf: object) -> bool:
    if type(leaf) in SCALAR_TYPES or not isinstance(leaf, _TRACED_AS_THEY_ARE):
        return False
    _ARRAY_TYPES.add(type(leaf))
    return True


def _converted(leaf: object, arguments: Arguments) -> object:
    try:
        array = as_array("", leaf)
    except TypeError:
        array = None
    if array is None:  # The name is slow to find, and only the error needs it.
        array = as_array(_name_of(leaf, arguments), leaf)
    # JAX may read host memory after the call has returned, when its owner is free to change it.
    return array.copy() if isinstance(array, np.ndarray) else array


def _cache_key(leaf: object, arguments: Arguments) -> tuple[object, str | type]:
    """The leaf, and a tag that tells apart 1 and True, or 0.0 and -0.0, which trace differently."""
    try:
        hash(leaf)
    except TypeError:
        raise ValueError(
            f"{_name_of(leaf, arguments)} must be an array, a pytree or hashable; got "
            f"{type(leaf).__name__}. Register its class as a pytree, or make it a frozen dataclass"
        ) from None
    return leaf, repr(leaf) if isinstance(leaf, float | complex) else type(leaf)


def _name_of(leaf: object, arguments: Arguments) -> str:
    return next(
        name + jax.tree_util.keystr(path)
        for name, tree in zip(ARGUMENT_NAMES, arguments, strict=True)
        for path, each in jax.tree.leaves_with_path(tree)
        if each is leaf
    )


def _is_leaf(value: object) -> bool:
    return jax.tree_util.all_leaves([value])


def _repeats(nodes: Sequence[object], leaves: Sequence[object]) -> tuple[tuple[int, int], ...]:
    """Leaves and tuples are left out: they cannot change, and Python shares them at will."""
    leaf_ids = set(map(id, leaves))
    if len(set(map(id, nodes))) - len(leaf_ids) == len(nodes) - len(leaves):
        return ()
    first: dict[int, int] = {}
    return tuple(
        (position, first[id(node)])
        for position, node in enumerate(nodes)
        if id(node) not in leaf_ids
        and first.setdefault(id(node), position) != position
        and not (node is None or isinstance(node, tuple))
    )


def _merge_repeats(tree: PyTree, repeats: dict[int, int]) -> PyTree:
    """The tree with each repeated node as one object, so that a change shows in every place."""
    positions = itertools.count()
    built: dict[int, object] = {}

    def rebuild(node: Any) -> Any:
        position = next(positions)
        if not _is_leaf(node):
            children, structure = jax.tree.flatten(node, is_leaf=lambda x: x is not node)
            built[position] = jax.tree.unflatten(structure, list(map(rebuild, children)))
        return built.get(repeats.get(position, position), node)

    return rebuild(tree)


def _static_fields(structure: PyTreeDef) -> Iterator[Root]:
    if (data := structure.node_data()) is not None:
        kind, fields = data
        if kind not in (dict, list, tuple):
            yield f"the static fields of a {kind.__name__}", fields
        for child in structure.children():
            yield from _static_fields(child)
