"""Carries what a traced function did to a copy of its arguments over to the caller's objects."""

import copy
import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jax_ascend_ops.core.inputs import is_traced
from jax_ascend_ops.core.types import PyTree
from jax_ascend_ops.fusion.state.arguments import ARGUMENT_NAMES, StaticArguments
from jax_ascend_ops.fusion.state.snapshot import Edit, Path, Snapshot, holds_tracer
from jax_ascend_ops.fusion.state.views import ATTRIBUTES, ITEMS, Parts

_HOW_TO_KEEP_STATE = (
    "fuse carries out changes only to the pytrees among its arguments, such as dicts, lists and "
    "Flax NNX modules. Pass the state as such an argument, as in "
    "fuse(lambda model, x: model(x))(model, x), or keep it in a jax.Ref, or return the new value"
)


class _Target(NamedTuple):
    """An object that was changed. The values of `edit.assigned` are left out."""

    name: str
    path: Path
    kind: type
    edit: Edit


class _Computed:
    """Stands for the next of the arrays that the compiled function returns."""


@dataclasses.dataclass(eq=False)
class _Recipe:
    """The static part of `Changes`.

    Attributes:
        structure: The pytree structure of the assigned values: a list for each target.
        leaves: For each leaf, `_Computed`, the `Path` to an object of the caller's, or a constant.
    """

    targets: list[_Target]
    structure: PyTreeDef
    leaves: list[object]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Changes:
    """The edits that a function made to its arguments. As a pytree, it is a result of `jit`."""

    arrays: list[jax.Array]
    recipe: _Recipe = dataclasses.field(metadata={"static": True})

    @classmethod
    def since(cls, copies: Snapshot, static: Container[int]) -> "Changes | None":
        """What has happened to the copy of the arguments, or None if nothing has.

        Args:
            static: The `id`s of the objects that the copy shares with the caller's arguments.
        """
        edits = list(copies.edits())
        if not edits:
            return None
        targets, values = [], []
        for owner, edit in edits:
            name, keys = copies.name_of(owner, edit), dict.fromkeys(edit.assigned)
            path = copies.path_to(owner)
            targets.append(_Target(name, path, type(owner), edit._replace(assigned=keys)))
            values.append(list(edit.assigned.values()))
        # An object that was only moved stays the caller's own, with whatever else refers to it.
        found, structure = jax.tree_util.tree_flatten_with_path(
            values, is_leaf=lambda x: id(x) in copies or id(x) in static
        )
        arrays, leaves = [], []
        for keys_to_leaf, leaf in found:
            if id(leaf) in copies:
                leaf = copies.path_to(leaf)
            elif is_traced(leaf):
                arrays.append(leaf)
                leaf = _Computed
            elif id(leaf) not in static and holds_tracer(leaf):
                raise TypeError(
                    f"fn stores a traced array in {targets[keys_to_leaf[0].idx].name}, inside a "
                    f"{type(leaf).__name__}, which is not a pytree. {_HOW_TO_KEEP_STATE}"
                )
            leaves.append(leaf)
        return cls(arrays, _Recipe(targets, structure, leaves))

    def apply(self, roots: Sequence[object]) -> None:
        """Makes the same edits to the caller's objects, given in the order of the copy's roots."""
        arrays = iter(self.arrays)

        def value_of(leaf: object) -> object:
            if isinstance(leaf, Path):
                return _follow(leaf, roots)
            if leaf is _Computed:
                return next(arrays)
            # The recipe serves every call, so its mutable constants must not be handed out.
            return copy.copy(leaf) if isinstance(leaf, np.ndarray | set) else leaf

        # Every path is followed first, because an edit may move what another one leads to.
        targets = self.recipe.targets
        try:
            owners = [_follow(target.path, roots) for target in targets]
            values = jax.tree.unflatten(self.recipe.structure, map(value_of, self.recipe.leaves))
            is_alike = all(type(x) is each.kind for x, each in zip(owners, targets, strict=True))
        except (LookupError, TypeError):
            is_alike = False
        if not is_alike:
            raise TypeError(
                f"fn changes {', '.join(target.name for target in targets)}, but the argument "
                "is laid out differently once it has been flattened and unflattened, so fuse "
                "cannot do the same to it. Have fn return the new value"
            )
        for owner, target, new in zip(owners, targets, values, strict=True):
            view, deleted, keys = target.edit
            try:
                Edit(view, deleted, dict(zip(keys, new, strict=True))).apply(owner)
            except Exception as error:
                error.add_note(
                    f"fuse was carrying out fn's change to {target.name}. Inside a transformation, "
                    "pass the module to that too, as in nnx.jit(fuse(call))(model, x)."
                )
                raise


def call_on_copies(
    fn: Callable[..., PyTree], static: StaticArguments, arrays: Sequence[jax.Array]
) -> tuple[PyTree, Changes | None]:
    """Calls `fn` on a copy of its pytrees, and returns its result and what it did to that copy.

    Raises:
        TypeError: If `fn` changes a static object, which a cached call would not do again. The
            change is undone.
    """
    args, kwargs = arguments = static.restore(arrays)
    shared = Snapshot(static.objects())
    copies = Snapshot(zip(ARGUMENT_NAMES, arguments, strict=True), skip=shared)
    try:
        result = fn(*args, **kwargs)
    except Exception as error:
        if type(error).__name__ == "TraceContextError":  # Flax's, for a closed-over module.
            error.add_note(f"{_HOW_TO_KEEP_STATE}.")
        raise
    for owner, edit in shared.edits():
        if not _fills_a_cache(edit, shared.former_parts(owner, edit.view)):
            name = shared.name_of(owner, edit)
            shared.restore()
            raise TypeError(f"fn changes {name}. {_HOW_TO_KEEP_STATE}")
    return result, Changes.since(copies, shared)


def _fills_a_cache(edit: Edit, former: Parts) -> bool:
    """Whether the edit only sets attributes or items that held no value, as `cached_property` does.

    A tracer that an earlier trace left there is no value either.
    """
    replaced = (former.get(key) for key in edit.assigned)
    is_unset = all(value is None or holds_tracer(value) for value in replaced)
    return edit.view in (ATTRIBUTES, ITEMS) and not edit.deleted and is_unset


def _follow(path: Path, roots: Sequence[object]) -> object:
    value = roots[path.root]
    for view, key in path.places:
        value = view.read(value)[key] if view is ATTRIBUTES else value[key]  # type: ignore[index]
    return value
