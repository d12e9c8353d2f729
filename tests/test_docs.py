"""Every Python block of the docs runs. The blocks of a page share their names."""

import re
import runpy

import pytest

from tests.support.paths import ROOT

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page, "python")):
        exec(compile(block, f"{page.name}, block {number + 1}", "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in links(page):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("name", ["api.md", "commands.md"])
def test_the_generated_pages_are_current(name):
    """Run docs/reference.py to write them again. What may not change is held by tests/release."""
    page = runpy.run_path(str(ROOT / "docs" / "reference.py"))["PAGES"][name]()
    assert page.splitlines() == (ROOT / "docs" / name).read_text("utf-8").splitlines()


def test_every_page_is_linked():
    linked = {(page.parent / target).resolve() for page in PAGES for target in links(page)}
    assert set(PAGES) - linked <= {ROOT / "README.md"}
