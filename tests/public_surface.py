"""Walks everything public, for the pinned list of signatures and for the API reference."""

import dataclasses
import enum
import importlib.util
import inspect
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.support import spec


def signature(function):
    """Without annotations, which are no promise."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def returned_types():
    """Types that are public because public functions return them, though they are not exported.

    They are reached as users reach them, so that they may move between modules.
    """
    x, indices = spec((128, 128)), spec((2, 2), np.int32)
    fused = jao.fuse(lambda a, b: jnp.tanh(a @ b))
    plan = fused.plan(x, x)
    report = jao.testing.compare(jao.tensor_equal, 1, 1, implementations="xla")
    values = {
        "jao.atb.get_op_by_name()": jao.atb.get_op_by_name("ElewiseOperation"),
        "jao.embedding_bag_with_aux()": jax.eval_shape(jao.embedding_bag_with_aux, x, indices),
        "jao.explain()[0]": jao.explain(jao.tensor_equal, x, x)[0],
        "jao.fuse()": fused,
        "jao.fuse().plan()": plan,
        "jao.fuse().plan().regions[0]": plan.regions[0],
        "jao.testing.compare().outcomes['xla']": report.outcomes["xla"],
    }
    return {path: type(value) for path, value in values.items()}


def field_names(cls):
    """The public fields of a dataclass or a named tuple, in order."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if field.name[0] != "_"]
    return list(getattr(cls, "_fields", ()))


def walk(path, value, with_constructor=True):
    """Yields the path and value of `value`, and of each public module, class or function in it."""
    yield path, value
    if inspect.ismodule(value):
        for name in sorted(value.__all__):
            yield from walk(f"{path}.{name}", getattr(value, name))
    elif inspect.isclass(value) and not isinstance(value, enum.EnumType):
        special = {"__call__"}
        if with_constructor and not dataclasses.is_dataclass(value):
            special.add("__init__")
        for name in sorted(vars(value).keys() - set(field_names(value))):
            if name[0] != "_" or name in special:
                yield from walk(f"{path}.{name}", getattr(value, name))


def nnx_module():
    """`jao.nnx` on empty base classes, since Flax is not in every environment."""
    flax = types.SimpleNamespace(nnx=types.SimpleNamespace(Module=object, Variable=object))
    found = importlib.util.find_spec("jax_ascend_ops.nnx")
    module = importlib.util.module_from_spec(found)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "flax", flax)
        found.loader.exec_module(module)
    return module


def everything():
    yield from walk("jao", jao)
    yield from walk("jao.nnx", nnx_module())
    for path, cls in returned_types().items():
        yield from walk(path, cls, with_constructor=False)
