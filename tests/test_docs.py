"""The examples in docstrings and in the manual run, and print what they show."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import rankwise

ROOT = Path(__file__).parent.parent
MODULES = [
    module.name
    for module in pkgutil.walk_packages(rankwise.__path__, "rankwise.")
    if not module.name.endswith("__main__")
]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def test_docstrings():
    results = [doctest.testmod(importlib.import_module(m), optionflags=FLAGS) for m in MODULES]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual(page, tmp_path, monkeypatch):
    """The `pycon` blocks of a page share one session."""
    monkeypatch.chdir(tmp_path)
    session = "\n".join(re.findall(r"```pycon\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    test = doctest.DocTestParser().get_doctest(session, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=FLAGS).run(test).failed == 0


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub derives them from the headings."""
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        yield re.sub(r"\]\(.*?\)|[^\w -]", "", heading).lower().replace(" ", "-")


def links(page):
    """The file and the anchor of each link within the project."""
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / file if file else page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in list(anchors(file)), file


def test_every_page_and_picture_is_linked():
    linked = {file for page in PAGES for file, _ in links(page) if file != page.resolve()}
    assert {file.resolve() for file in [*PAGES[1:], *ROOT.glob("docs/images/*")]} <= linked


def test_the_example_keeps_its_columns_under_long_names(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file(dict.fromkeys(["a", "long." * 12], np.eye(2)), file)
    command = [sys.executable, ROOT / "examples/model_ranks.py", file]
    assert len(set(map(len, subprocess.check_output(command, text=True).splitlines()[:3]))) == 1
