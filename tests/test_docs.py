"""The manual is true of the code. tests/examples/test_demo.py runs the pages that need a model."""

import re
import runpy
from itertools import takewhile

import jiwer
import pytest
from harness import ROOT
from manual_rig import DOCS, PAGES, follow


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    index = (ROOT / "README.md").read_text(encoding="utf-8").partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in index] == []


def test_the_commands_page_is_up_to_date():
    expected = runpy.run_path(str(DOCS / "write_commands.py"))["page"]()
    written = (DOCS / "commands.md").read_text(encoding="utf-8")
    assert written == expected, "run python docs/write_commands.py"


@pytest.mark.parametrize("name", ["concepts.md", "inputs.md", "rerank.md"])
def test_the_commands_print_what_the_page_shows(name, tmp_path):
    for step in follow(DOCS / name, tmp_path):
        assert step.printed == step.shown, step.command


def test_the_worked_matrix_has_jiwers_values():
    text = (DOCS / "concepts.md").read_text(encoding="utf-8")
    table = text[text.index("| Candidate |") :].replace("*", "").splitlines()
    head, _, *rows = (line.strip("| ").split(" | ") for line in takewhile(bool, table))
    assert [row[0] for row in rows] == head[1:-1]
    for candidate, *cells in rows:
        utilities = [100 - 100 * jiwer.wer(reference, candidate) for reference in head[1:-1]]
        expected = [*utilities, sum(utilities) / 3]
        assert list(map(float, cells)) == pytest.approx(expected, abs=0.05)
