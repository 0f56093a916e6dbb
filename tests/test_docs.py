"""The manual's code runs, its links lead somewhere, and its API page is complete."""

import doctest
import re
from pathlib import Path

import pytest

import tabload as tl
from tabload.batch import ragged

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    namespace = {"__name__": "manual"}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_export_is_on_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text()
    errors = [name for name in vars(tl.errors) if name.endswith("Error")]
    assert [name for name in (*tl.__all__, *tl.features.__all__, *errors) if name not in page] == []


def test_docstring_examples():
    assert doctest.testmod(ragged) == (0, 2)
