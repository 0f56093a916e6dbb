"""The manual's code prints what it shows, and every public name has its arguments and an example.

Choose one page or name with `-k`, as in `-k "shuffling.md or TableDataset.split"`.
"""

import doctest
import functools
import inspect
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import tabload as tl

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
# A ```python block, and the ```text block straight after it, if there is one.
BLOCK = re.compile(r"(?ms)^```python\n(.*?)^```\n(?:\s*^```text\n(.*?)^```)?")
NEVER_CONSTRUCTED = {"Batch", "Feature", "Features", "TableDataset"}  # by users


@pytest.fixture
def beside_the_flights(tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("beside_the_flights")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_page_prints_what_it_shows(page, capsys):
    text = page.read_text()
    namespace = {"__name__": "manual"}
    wrong = []
    for block in BLOCK.finditer(text):
        code, shown = block.groups()
        line = text.count("\n", 0, block.start(1))
        # The blank lines make a traceback give the page's own line numbers.
        exec(compile("\n" * line + code, str(page), "exec"), namespace)
        printed = capsys.readouterr().out
        if shown is not None and not doctest.OutputChecker().check_output(shown, printed, FLAGS):
            wrong.append(f"{page.name}:{line} shows\n{shown}but prints\n{printed}")
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """As plain Markdown in the repository. `make docs` checks the site."""
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        generated = target.name == "reference.md" and anchor.startswith("tabload")
        if not target.exists() or (anchor and not generated and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def members(cls):
    """The methods and properties that tabload documents on a class, or should."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("tabload"):
            for name, member in vars(base).items():
                if isinstance(member, property):
                    member = member.fget
                elif isinstance(member, functools.cached_property):
                    member = member.func
                member = getattr(member, "__func__", member)
                # An override without a docstring is described by what it overrides.
                if inspect.isfunction(member) and (member.__doc__ or name not in found):
                    found[name] = member
    found.pop("check_worker_number_rationality", None)  # torch's own hook
    return {
        name: member
        for name, member in found.items()
        if name[0] != "_" or (name.endswith("__") and ">>>" in (member.__doc__ or ""))
    }


def public_names():
    """Each public function, class, method and property, once."""
    exports = {name: getattr(m, name) for m in (tl, tl.features) for name in m.__all__}
    exports |= {name: error for name, error in vars(tl.errors).items() if name.endswith("Error")}
    names = {}
    # Base classes first, so that an inherited method goes by its base's name.
    for name, thing in sorted(exports.items(), key=lambda it: len(getattr(it[1], "__mro__", ()))):
        if callable(thing):
            names[thing] = name
        if inspect.isclass(thing):
            for member_name, member in members(thing).items():
                names.setdefault(member, f"{name}.{member_name}")
    return {name: thing for thing, name in names.items()}


PUBLIC = public_names()


def arguments(thing):
    return {name for name in inspect.signature(thing).parameters if name[0] != "_"} - {
        "self",
        "cls",
    }


def described_arguments(docstring):
    section = re.search(r"(?m)^Args:\n((?: +.*\n|\n)*)", docstring + "\n")
    return set(re.findall(r"(?m)^ {4}\*{0,2}(\w+):", section[1])) if section else set()


def docstring_of(thing):
    constructor = vars(thing).get("__init__") if inspect.isclass(thing) else None
    return "\n\n".join(inspect.cleandoc(it.__doc__ or "") for it in (thing, constructor) if it)


@pytest.mark.parametrize(
    "name", [name for name in PUBLIC if name not in NEVER_CONSTRUCTED and name[-5:] != "Error"]
)
def test_docstring_names_every_argument(name):
    described = described_arguments(docstring_of(PUBLIC[name]))
    optional = arguments(torch.utils.data.DataLoader) if name == "DataLoader" else set()
    assert described - optional == arguments(PUBLIC[name]) - optional


@pytest.mark.usefixtures("beside_the_flights")
@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_has_an_example_that_runs(name):
    docstring = docstring_of(PUBLIC[name])
    namespace = {"__name__": "manual", "tl": tl, "pl": pl, "np": np, "torch": torch}
    test = doctest.DocTestParser().get_doctest(docstring, namespace, name, None, 0)
    assert "\nExamples:\n" in docstring
    report = []
    result = doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(test, out=report.append)
    if result.failed:
        pytest.fail("".join(report), pytrace=False)
    assert result.attempted > 0
