"""The names and signatures that users write against."""

import dataclasses
import enum
import importlib.resources
import inspect

import jax
import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from tests.support import ROOT, spec


def signature(function):
    """Without annotations, which are no promise."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def describe(path, value):
    if inspect.ismodule(value):
        for name in sorted(value.__all__):
            yield from describe(f"{path}.{name}", getattr(value, name))
    elif isinstance(value, enum.EnumType):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in value)
    elif inspect.isclass(value):
        yield f"class {path}"
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"{path}.{field.name}" for field in fields if field.name[0] != "_")
        if hasattr(value, "_fields"):  # The order of a named tuple's fields is public too.
            yield f"{path}._fields = {value._fields}"
        for name in sorted(vars(value).keys() - {field.name for field in fields}):
            if name[0] != "_" or (name in ("__init__", "__call__") and not fields):
                yield from describe(f"{path}.{name}", getattr(value, name))
    else:
        yield f"{path}{signature(value)}" if inspect.isroutine(value) else path


def returned_types():
    """Types that are public because public functions return them, though they are not exported.

    They are reached as users reach them, so that they may move between modules.
    """
    x, indices = spec((128, 128)), spec((2, 2), np.int32)
    fused = jao.fuse(lambda a, b: jnp.tanh(a @ b))
    plan = fused.plan(x, x)
    return {
        "jao.atb.get_op_by_name()": jao.atb.get_op_by_name("ElewiseOperation"),
        "jao.embedding_bag_with_aux()": jax.eval_shape(jao.embedding_bag_with_aux, x, indices),
        "jao.explain()[0]": jao.explain(jao.tensor_equal, x, x)[0],
        "jao.fuse()": fused,
        "jao.fuse().plan()": plan,
        "jao.fuse().plan().regions[0]": plan.regions[0],
        "jao.testing.compare().outcomes['xla']": jao.testing.compare(
            jao.tensor_equal, 1, 1, implementations="xla"
        ).outcomes["xla"],
    }


def public_surface():
    lines = list(describe("jao", jao))
    for path, value in returned_types().items():
        lines += [line for line in describe(path, type(value)) if ".__init__" not in line]
    return lines


def test_names_and_signatures():
    """A line of this file may gain an optional argument, but none may go."""
    pinned = (ROOT / "tests/data/public_api.txt").read_text().splitlines()
    assert public_surface() == pinned


def test_it_is_marked_as_typed():
    assert importlib.resources.files(jao).joinpath("py.typed").is_file()
