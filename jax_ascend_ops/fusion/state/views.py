"""Reads and writes the parts of any Python object: its attributes, items or elements."""

import collections
import functools
import pickle
import random
import types
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

SCALAR_TYPES = frozenset({types.NoneType, bool, int, float, complex, str, bytes})

Parts: TypeAlias = dict[Any, Any]

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# Objects of these packages change only in their caches, or in ways that no result depends on.
_OPAQUE_PACKAGES = frozenset({"jax", "jax_ascend_ops", "jaxlib", "logging", "threading"})
# What a function closes over is constant, as under `jax.jit`.
_OPAQUE_TYPES = (jax.Array, jax.Ref, np.generic, type, types.ModuleType, types.FunctionType)


class View:
    """One kind of part that an object may have. Writing does nothing unless a subclass says how."""

    def read(self, owner: Any) -> Parts:
        """The parts by key. The dict may be the object's own, so it must be copied to be kept."""
        raise NotImplementedError

    def set(self, owner: Any, key: Any, value: object) -> None:
        pass

    def delete(self, owner: Any, key: Any) -> None:
        pass

    def describe(self, key: Any) -> str:
        """How Python code would name the part, after the name of its owner."""
        return ""


class _RawAttributes(View):
    """Attributes, written without the checks of the owner's class."""

    def read(self, owner: Any) -> Parts:
        parts = _own_dict(owner) or {}
        for name, slot in _slots_of(owner.__class__):
            try:
                parts = parts | {name: slot.__get__(owner)}
            except AttributeError:  # The slot is empty.
                continue
        return parts

    def set(self, owner: Any, key: str, value: object) -> None:
        object.__setattr__(owner, key, value)

    def delete(self, owner: Any, key: str) -> None:
        object.__delattr__(owner, key)

    def describe(self, key: str) -> str:
        return f".{key}"


class _Attributes(_RawAttributes):
    def set(self, owner: Any, key: str, value: object) -> None:
        try:
            setattr(owner, key, value)  # Flax checks here that no tracer escapes its trace.
        except AttributeError:  # A frozen dataclass may still have a cached property.
            super().set(owner, key, value)

    def delete(self, owner: Any, key: str) -> None:
        try:
            delattr(owner, key)
        except AttributeError:
            super().delete(owner, key)


class _Items(View):
    def read(self, owner: Any) -> Parts:
        return owner if type(owner) is dict else dict(owner.items())

    def set(self, owner: Any, key: Hashable, value: object) -> None:
        owner[key] = value

    def delete(self, owner: Any, key: Hashable) -> None:
        owner.pop(key, None)

    def describe(self, key: Hashable) -> str:
        return f"[{key!r}]"


class _Elements(_Items):
    def read(self, owner: Any) -> Parts:
        return dict(enumerate(owner))

    def set(self, owner: Any, key: Any, value: object) -> None:
        if key == len(owner):
            owner.append(value)
        else:
            owner[key] = value

    def delete(self, owner: Any, key: Any) -> None:
        del owner[key]


class _Members(View):
    def read(self, owner: Any) -> Parts:
        return dict.fromkeys(owner)


class _GeneratorState(View):
    def read(self, owner: Any) -> Parts:
        return {"state": pickle.dumps(owner)}


ATTRIBUTES, RAW_ATTRIBUTES = _Attributes(), _RawAttributes()
ITEMS, _ELEMENTS, _MEMBERS = _Items(), _Elements(), _Members()
_GENERATOR_STATE = _GeneratorState()


class Place(NamedTuple):
    """A part of an object, such as its attribute `mean`."""

    view: View
    key: Any


def views_of(owner: object) -> list[View]:
    """The kinds of part that an object has. There are none for one that is taken as constant."""
    package = type(owner).__module__.partition(".")[0]
    is_opaque = package in _OPAQUE_PACKAGES and not isinstance(owner, functools.partial)
    if is_opaque or isinstance(owner, _OPAQUE_TYPES) or is_tracked_by_jax(owner):
        return []
    views: list[View] = []
    if isinstance(owner, dict | types.MappingProxyType):
        views.append(ITEMS)
    elif isinstance(owner, list | tuple | collections.deque):
        views.append(_ELEMENTS)
    elif isinstance(owner, set):
        views.append(_MEMBERS)
    elif isinstance(owner, _GENERATORS):
        return [_GENERATOR_STATE]
    if _own_dict(owner) is not None or _slots_of(owner.__class__):  # type: ignore[arg-type]
        views.append(ATTRIBUTES)
    return views


def is_tracked_by_jax(value: object) -> bool:
    """Whether JAX itself follows the changes of this variable, as it does for Flax's `hijax`."""
    if not hasattr(type(value), "__jax_array__"):
        return False
    try:
        return not isinstance(jax.typeof(value), jax.core.ShapedArray)
    except (TypeError, ValueError):
        return False


def _own_dict(owner: object) -> Parts | None:
    """`vars` would give that of another object if this one forwards attributes, as Flax's do."""
    return object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else None


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> tuple[tuple[str, types.MemberDescriptorType], ...]:
    """The attributes that instances of a class keep outside their `__dict__`."""
    return tuple(
        (name, member)
        for base in kind.__mro__
        if "__slots__" in vars(base) or base in (functools.partial, types.MethodType)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and name != "__vectorcalloffset__"
    )
