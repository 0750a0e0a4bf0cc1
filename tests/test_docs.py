"""Runs each notebook, and the manual's examples. Their own assertions do the checking."""

import json
import re

import pytest

from tests.support import ROOT

PROMISE = r"^print\(.*\)  # (.*)$"


@pytest.mark.slow
@pytest.mark.needs_package("nbclient")
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook(monkeypatch, path):
    import nbclient
    import nbformat

    monkeypatch.setenv("JAO_OPERATORS", "sin")  # This keeps check_and_bench short.
    notebook = nbformat.read(path, as_version=4)
    assert any("assert" in cell.source for cell in notebook.cells if cell.cell_type == "code")
    nbclient.execute(notebook, cwd=path.parent, timeout=600)


EXAMPLES = {
    page.name: "".join(blocks)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
LONG = ("export.md", "sharding.md", "tuning.md")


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


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_in_the_manual_lead_somewhere_and_the_readme_lists_every_page():
    readme, pages = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
    for page in (readme, *pages):
        for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []
