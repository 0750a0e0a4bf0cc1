"""Runs each notebook, and the manual's examples. Their own assertions do the checking."""

import json
import re

import pytest

from tests.support import ROOT

PROMISE = r"^print\(.*\)  # (.*)$"


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook(monkeypatch, path):
    monkeypatch.setenv("JAO_OPERATORS", "sin")  # which keeps check_and_bench short
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    assert any("assert" in cell.source for cell in notebook.cells if cell.cell_type == "code")
    nbclient.execute(notebook, cwd=path.parent, timeout=600)


EXAMPLES = {
    page.name: "".join(blocks)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
LONG = ("pipelines.md", "tuning.md")


@pytest.mark.parametrize(
    "page", [pytest.param(name, marks=[pytest.mark.thorough] * (name in LONG)) for name in EXAMPLES]
)
def test_the_examples_of_a_page_print_what_they_say(capsys, monkeypatch, tmp_path, page):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[page], {})
    promised = re.findall(PROMISE, EXAMPLES[page], re.MULTILINE)
    assert capsys.readouterr().out.splitlines()[: len(promised)] == promised


def test_the_notebooks_share_one_install_cell():
    """`.ci/package` runs that of the tour."""
    cells = {
        re.sub("NEEDED = .*", "", "".join(json.loads(path.read_bytes())["cells"][1]["source"]))
        for path in ROOT.glob("notebooks/*.ipynb")
    }
    assert len(cells) == 1
