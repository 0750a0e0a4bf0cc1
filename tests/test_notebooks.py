"""Runs each notebook, and the manual's examples. Their own assertions do the checking."""

import re

import pytest

from tests.support import ROOT

PROMISE = r"^print\(.*\)  # (.*)$"


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook(path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    assert any("assert" in cell.source for cell in notebook.cells if cell.cell_type == "code")
    nbclient.execute(notebook, cwd=path.parent, timeout=600)


EXAMPLES = [
    pytest.param(example, id=f"{page.name} {number}")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, example in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    )
    if re.search(PROMISE, example, re.MULTILINE)
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_example_prints_what_it_says(capsys, example):
    exec(example, {})
    promised = re.findall(PROMISE, example, re.MULTILINE)
    assert capsys.readouterr().out.splitlines()[: len(promised)] == promised
