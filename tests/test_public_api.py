"""What users write against, and what importing the package does."""

import dataclasses
import enum
import importlib.resources
import inspect
import subprocess
import sys

import jax_ascend_ops as jao
from tests.support import ROOT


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
        for name in sorted(vars(value).keys() - {field.name for field in fields}):
            if name[0] != "_" or (name in ("__init__", "__call__") and not fields):
                yield from describe(f"{path}.{name}", getattr(value, name))
    else:
        yield f"{path}{signature(value)}" if inspect.isroutine(value) else path


def test_names_and_signatures():
    """A line of this file may gain an optional argument, but none may go."""
    pinned = (ROOT / "tests/data/public_api.txt").read_text().splitlines()
    assert list(describe("jao", jao)) == pinned


def test_it_is_marked_as_typed():
    assert importlib.resources.files(jao).joinpath("py.typed").is_file()


def test_import_is_light_touches_no_device_and_changes_no_setting():
    program = (
        "import os, sys, jax\n"
        "before = dict(jax.config.values), dict(os.environ)\n"
        "import jax_ascend_ops\n"
        "assert before == ({name: jax.config.values[name] for name in before[0]}, os.environ)\n"
        "assert not [m for m in sys.modules if 'experimental.pallas' in m or m == 'torch']\n"
        "jax.config.update('jax_num_cpu_devices', 2)"  # raises once a backend exists
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
