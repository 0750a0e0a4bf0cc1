"""Runs the manual's examples, and follows its links."""

import re

import pytest

from tests.support import ROOT

PROMISE = r"^print\(.*\)  # (.*)$"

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
