"""Makes docs/api.md from the docstrings: `python -m tests.api_reference`."""

import enum
import inspect
import re
import types

import docstring_parser

from tests import public_surface
from tests.support import ROOT

PAGE = ROOT / "docs/api.md"
INTRODUCTION = """# API reference

`jao` stands for `jax_ascend_ops`. A heading such as `jao.fuse().plan()` describes what that call
returns. `python -m tests.api_reference` makes this page from the docstrings.
"""


def one_line(text):
    return " ".join((text or "").split())


def as_markdown(docstring):
    parsed = docstring_parser.parse(docstring, docstring_parser.Style.GOOGLE)
    yield from filter(None, (parsed.short_description, parsed.long_description))
    if parsed.params:
        yield "\n".join(f"- `{x.arg_name}`: {one_line(x.description)}" for x in parsed.params)
    for each in parsed.many_returns:
        # The parser takes a first word that ends in a colon for a type.
        prefix = f"{each.type_name}: " if each.type_name else ""
        yield f"**Returns:** {prefix}{one_line(each.description)}"
    for each in parsed.raises:
        yield f"**Raises** {each.type_name}: {one_line(each.description)}"


def section(path, value, depth):
    yield f"{'#' * depth} `{path}`"
    if inspect.isroutine(value):
        call = re.sub(r"\(self(, )?", "(", str(public_surface.signature(value)))
        call = call.replace("'", '"')  # ruff formats the code in Markdown too.
        yield f"```py\n{path.rpartition('.')[2]}{call}\n```"
    # `inspect.getdoc` would fall back to the text of a base class, such as `object.__init__`.
    if inspect.isroutine(value) or isinstance(value, property) or "__doc__" in vars(value):
        yield from as_markdown(value.__doc__ or "")
    if isinstance(value, enum.EnumType):
        yield f"Members: {', '.join(f'`{member.name}`' for member in value)}."


def page():
    """Functions and classes of the package come first, then each submodule, then result types."""
    entries = [
        (path, value)
        for path, value in public_surface.everything()
        if path != "jao" and (callable(value) or isinstance(value, types.ModuleType | property))
    ]
    containers = [path for path, value in entries if not inspect.isroutine(value)]
    submodules = tuple(f"{path}." for path, value in entries if inspect.ismodule(value))
    entries.sort(key=lambda entry: ("()" in entry[0], f"{entry[0]}.".startswith(submodules)))
    blocks = [INTRODUCTION.strip()]
    for path, value in entries:
        is_nested = path.rpartition(".")[0] in containers and not path.endswith((")", "]"))
        blocks += section(path, value, 3 if is_nested else 2)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
