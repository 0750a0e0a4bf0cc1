"""The file of `jao.testing.record`: one call's arguments and results, as a `core.archives` archive.

The field "args" describes the positional arguments and "kwargs" the others, as JSON trees. A node
is an object whose "kind" says what else it holds; that of an array names an entry of the archive.
The field "results" maps the path of each leaf of the results to its entry. Reading a file imports
nothing that the file names.
"""

import collections
import pathlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import archives
from jax_ascend_ops.core.files import UnreadableFile
from jax_ascend_ops.core.inputs import as_array
from jax_ascend_ops.testing.comparison import is_random_key, on_host

FORMAT = archives.Format("jax_ascend_ops.recording", 1, "jao.testing.record")

_Node: TypeAlias = dict[str, Any]
_JSON_TYPES = (type(None), bool, int, float, str)


class Recording(NamedTuple):
    """A call's arguments, and the leaves of its results by the names of `leaf_names`."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    results: dict[str, np.ndarray]


class _CannotRebuild(ValueError):
    """The file is sound, but this process lacks something that its arguments need."""


def leaf_names(results: object) -> list[str]:
    """The path of each leaf, such as "result[0]['loss']"."""
    paths = [path for path, _ in jax.tree.leaves_with_path(results)]
    return [f"result{jax.tree_util.keystr(path)}" for path in paths]


def write(
    path: pathlib.Path,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    run: Callable[[], object],
) -> None:
    """Saves the arguments and the results of `run()`, which is called only if they can be saved."""
    encoder = _Encoder()
    fields = {"args": encoder.encode(args, "args"), "kwargs": encoder.encode(kwargs, "kwargs")}
    results = run()
    leaves = dict(zip(leaf_names(results), jax.tree.leaves(results), strict=True))
    if not leaves:
        raise ValueError(f"there is nothing to record, as fn returned {results!r}")
    fields["results"] = {name: encoder.store(leaf, name) for name, leaf in leaves.items()}
    archives.write(path, FORMAT, archives.Contents(fields, encoder.arrays))


def read(path: pathlib.Path, like: object) -> Recording:
    """Reads a file. `like` holds an example of each custom pytree among the arguments, in order."""
    fields, arrays = archives.read(path, FORMAT)
    decoder = _Decoder(arrays, _custom_pytrees(like))
    try:
        args, kwargs = tuple(decoder.decode(fields["args"])), dict(decoder.decode(fields["kwargs"]))
        results = {name: arrays[entry] for name, entry in fields["results"].items()}
    except _CannotRebuild as error:
        raise ValueError(f"{path} {error}") from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise UnreadableFile(f"{path} is damaged: {error!r}") from error
    if not results:
        raise UnreadableFile(f"{path} is damaged: it holds no results")
    return Recording(args, kwargs, results)


class _Encoder:
    """Turns pytrees into JSON trees, and collects their arrays."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def store(self, leaf: object, name: str) -> str:
        """Keeps a copy of an array, and returns the name of its entry."""
        entry = str(len(self.arrays))
        self.arrays[entry] = np.array(
            on_host(leaf if is_random_key(leaf) else as_array(name, leaf))
        )
        return entry

    def encode(self, value: Any, name: str) -> _Node:
        kind = type(value)
        if kind is dict:
            pairs = [
                [self.encode(key, f"a key of {name}"), self.encode(each, f"{name}[{key!r}]")]
                for key, each in value.items()
            ]
            return {"kind": "dict", "items": pairs}
        if kind in (list, tuple) or _is_named_tuple(kind):
            items = [self.encode(each, f"{name}[{i}]") for i, each in enumerate(value)]
            if kind in (list, tuple):
                return {"kind": kind.__name__, "items": items}
            named = {"module": kind.__module__, "type": kind.__name__, "fields": kind._fields}
            return {"kind": "named tuple", **named, "items": items}
        if _is_custom_pytree(value):
            leaves = jax.tree.leaves_with_path(value)
            items = [self.encode(x, name + jax.tree_util.keystr(path)) for path, x in leaves]
            return {"kind": "custom", "type": kind.__name__, "items": items}
        return self._encode_leaf(value, name)

    def _encode_leaf(self, value: Any, name: str) -> _Node:
        if type(value) in _JSON_TYPES:
            return {"kind": "value", "value": value}
        if type(value) is complex:
            return {"kind": "complex", "value": [value.real, value.imag]}
        if is_random_key(value):
            generator = str(jax.random.key_impl(value))
            return {"kind": "key", "entry": self.store(value, name), "generator": generator}
        if isinstance(value, jax.Array):
            return {"kind": "jax", "entry": self.store(value, name), "weak": value.weak_type}
        if isinstance(value, np.ndarray | np.generic):
            kind = "numpy" if isinstance(value, np.ndarray) else "numpy scalar"
            return {"kind": kind, "entry": self.store(value, name)}
        if isinstance(value, np.dtype):
            return {"kind": "dtype", "value": value.name}
        if isinstance(value, type(jnp.float32)):
            return {"kind": "jax scalar type", "value": np.dtype(value).name}
        if isinstance(value, type) and issubclass(value, np.generic):
            return {"kind": "numpy scalar type", "value": np.dtype(value).name}
        raise TypeError(
            f"{name} must be a JAX or NumPy array, a number, a string or a dtype to be recorded; "
            f"got {type(value).__name__}. Bind it to fn with functools.partial"
        )


class _Decoder:
    """Turns JSON trees back into pytrees."""

    def __init__(self, arrays: Mapping[str, np.ndarray], examples: Iterator[object]) -> None:
        self._arrays, self._examples = arrays, examples

    def decode(self, node: _Node) -> Any:
        match node["kind"]:
            case "dict":
                return {self.decode(key): self.decode(each) for key, each in node["items"]}
            case "list":
                return list(map(self.decode, node["items"]))
            case "tuple":
                return tuple(map(self.decode, node["items"]))
            case "named tuple":
                return _named_tuple_type(node)._make(map(self.decode, node["items"]))
            case "custom":
                return self._like_next_example(node["type"], list(map(self.decode, node["items"])))
            case "value":
                return node["value"]
            case "complex":
                return complex(*node["value"])
            case "dtype":
                return jnp.dtype(node["value"])
            case "jax scalar type":
                return getattr(jnp, jnp.dtype(node["value"]).name)
            case "numpy scalar type":
                return jnp.dtype(node["value"]).type
            case "key":
                bits = jnp.asarray(self._arrays[node["entry"]])
                return jax.random.wrap_key_data(bits, impl=node["generator"])
            case "jax":
                return _on_device(self._arrays[node["entry"]], node["weak"])
            case "numpy":
                return self._arrays[node["entry"]]
            case "numpy scalar":
                return self._arrays[node["entry"]][()]
        raise ValueError(f"an argument is of the unknown kind {node['kind']!r}")

    def _like_next_example(self, type_name: str, leaves: list[object]) -> object:
        example = next(self._examples, None)
        found, count = type(example).__name__, len(jax.tree.leaves(example))
        if (found, count) != (type_name, len(leaves)):
            got = "none" if example is None else f"{found} with {count} leaves"
            raise _CannotRebuild(
                f"holds an argument of type {type_name} with {len(leaves)} leaves, so `like` must "
                f"hold an example of it; got {got}"
            )
        return jax.tree.unflatten(jax.tree.structure(example), leaves)


def _on_device(values: np.ndarray, is_weak: bool) -> jax.Array:
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        raise _CannotRebuild(f"holds a {values.dtype} JAX array, so it needs JAX's 64-bit mode")
    if not is_weak:
        return jnp.asarray(values)
    # An array made from Python numbers promotes as they do, and only full_like can pass that on.
    number = values.dtype.type(0).item()
    with_weak_type = jax.vmap(lambda x: jax.lax.full_like(number, x))
    return with_weak_type(values.reshape(-1)).reshape(values.shape)


def _named_tuple_type(node: _Node) -> Any:
    """The recorded class if it is already imported, and otherwise one with the same fields."""
    module = sys.modules.get(node["module"])
    known: Any = getattr(module, "__dict__", {}).get(node["type"])
    if _is_named_tuple(known) and list(known._fields) == node["fields"]:
        return known
    return collections.namedtuple(node["type"], node["fields"], rename=True)


def _is_named_tuple(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_custom_pytree(value: object) -> bool:
    is_built_in = (
        value is None or type(value) in (dict, list, tuple) or _is_named_tuple(type(value))
    )
    return not is_built_in and not jax.tree_util.all_leaves([value])


def _custom_pytrees(tree: Any) -> Iterator[object]:
    """The outermost custom pytrees, in the order of their encoding. JAX would sort the keys."""
    if _is_custom_pytree(tree):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _custom_pytrees(child)
