"""The names and signatures that users write against, and their reference page."""

import enum
import importlib.resources
import inspect

import jax_ascend_ops as jao
from tests import api_reference, public_surface
from tests.support import ROOT


def pinned_lines(path, value):
    if isinstance(value, enum.EnumType):
        return [f"{path}.{member.name} = {member.value!r}" for member in value]
    if inspect.isclass(value):
        return [f"class {path}", *(f"{path}.{name}" for name in public_surface.field_names(value))]
    if inspect.isroutine(value):
        return [f"{path}{public_surface.signature(value)}"]
    return [] if inspect.ismodule(value) else [path]


def test_names_and_signatures():
    """A line of this file may gain an optional argument, but none may go."""
    lines = [line for entry in public_surface.everything() for line in pinned_lines(*entry)]
    assert lines == (ROOT / "tests/data/public_api.txt").read_text().splitlines()


def test_every_public_function_has_a_docstring():
    undocumented = [
        path
        for path, value in public_surface.everything()
        if (inspect.isroutine(value) or isinstance(value, property))
        and not (value.__doc__ or path.endswith("__init__"))
    ]
    assert not undocumented


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text() == api_reference.page(), "python -m tests.api_reference"


def test_it_is_marked_as_typed():
    assert importlib.resources.files(jao).joinpath("py.typed").is_file()
