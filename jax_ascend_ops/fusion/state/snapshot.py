"""Records the objects that a function can reach, to find out later which of them have changed."""

import collections
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from jax_ascend_ops.core.inputs import is_traced
from jax_ascend_ops.fusion.state.views import (
    ATTRIBUTES,
    RAW_ATTRIBUTES,
    SCALAR_TYPES,
    Parts,
    Place,
    View,
    views_of,
)

Root: TypeAlias = tuple[str, object]  # A name for messages, and an object.


class Path(NamedTuple):
    """The way from a root to an object."""

    root: int
    places: tuple[Place, ...] = ()


class Edit(NamedTuple):
    """What turns one set of an object's parts into another."""

    view: View
    deleted: tuple[object, ...]
    assigned: Parts

    @classmethod
    def between(cls, view: View, old: Parts, new: Parts) -> "Edit":
        kept = [key for key in old if key in new]
        if view is not ATTRIBUTES and kept != list(new)[: len(kept)]:
            kept = []  # The order has changed, so every item is inserted again.
        same = {key for key in kept if _is_same(old[key], new[key])}
        # The last goes first, so that the indices of a list stay valid.
        deleted = tuple(key for key in reversed(old) if not kept or key not in new)
        return cls(view, deleted, {key: new[key] for key in new if key not in same})

    def apply(self, owner: object) -> None:
        for key in self.deleted:
            self.view.delete(owner, key)
        for key, value in self.assigned.items():
            self.view.set(owner, key, value)


class Snapshot:
    """The parts of some objects and of all that they refer to, at one moment. None is copied.

    Args:
        skip: The `id`s of objects to leave out.
    """

    def __init__(self, roots: Iterable[Root], skip: Container[int] = ()) -> None:
        self.roots = list(roots)
        self._found: dict[int, tuple[object, Path]] = {}  # Holding an object keeps its id its own.
        self._records: list[tuple[object, View, Parts]] = []
        queue = collections.deque((value, Path(i)) for i, (_, value) in enumerate(self.roots))
        while queue:
            owner, path = queue.popleft()
            if type(owner) in SCALAR_TYPES or id(owner) in self._found or id(owner) in skip:
                continue
            self._found[id(owner)] = owner, path
            for view in views_of(owner):
                parts = dict(view.read(owner))
                self._records.append((owner, view, parts))
                queue += (
                    (value, Path(path.root, (*path.places, Place(view, key))))
                    for key, value in parts.items()
                    if type(value) not in SCALAR_TYPES
                )

    def __contains__(self, identity: object) -> bool:
        """Whether the object with this `id` was found."""
        return identity in self._found

    def objects(self) -> Iterator[object]:
        return (value for value, _ in self._found.values())

    def path_to(self, value: object) -> Path:
        return self._found[id(value)][1]

    def name_of(self, owner: object, edit: Edit) -> str:
        """The first part that the edit changes, such as "args[0].norm.mean"."""
        path = self.path_to(owner)
        places = (*path.places, Place(edit.view, next(iter((*edit.assigned, *edit.deleted)))))
        return self.roots[path.root][0] + "".join(view.describe(key) for view, key in places)

    def former_parts(self, owner: object, view: View) -> Parts:
        return next(old for each, seen, old in self._records if each is owner and seen is view)

    def edits(self) -> Iterator[tuple[object, Edit]]:
        """Each object that has changed since, and how."""
        for owner, view, old in self._records:
            edit = Edit.between(view, old, view.read(owner))
            if edit.deleted or edit.assigned:
                yield owner, edit

    def restore(self) -> None:
        """Undoes the changes since, other than those inside sets and random generators."""
        for owner, view, old in self._records:
            edit = Edit.between(view, view.read(owner), old)
            edit._replace(view=RAW_ATTRIBUTES if view is ATTRIBUTES else view).apply(owner)


def _is_same(old: object, new: object) -> bool:
    if old is new or type(old) is not type(new) or type(old) not in SCALAR_TYPES:
        return old is new
    # 0.0 equals -0.0, and NaN does not equal itself.
    return repr(old) == repr(new) if isinstance(old, float | complex) else old == new


def holds_tracer(value: object) -> bool:
    """Whether the value is a tracer, or refers to one."""
    return any(map(is_traced, Snapshot([("", value)]).objects()))
