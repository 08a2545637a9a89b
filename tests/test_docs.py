"""The manual is true of the code. tests/examples/test_demo.py runs the pages that need a model."""

import re
import runpy
import shutil
import sys
from inspect import isfunction
from itertools import takewhile

import jiwer
import pytest
from harness import ROOT
from manual_rig import DOCS, PAGES, blocks, follow

from fairseq_wumbr_hook import REPAIRS

ARCHITECTURE = DOCS / "architecture.md"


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


@pytest.mark.parametrize("name", ["concepts.md", "rerank.md"])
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


def apply(diff, folder):
    """Each part is `+++ FILE` and lines as in a diff. With added lines alone, it is a new file."""
    for part in diff.split("+++ ")[1:]:
        name, *lines = part.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        path = folder / name.strip()
        text = path.read_text(encoding="utf-8") if old else ""
        assert text.count(old) == 1, f"{name.strip()} no longer has {old}"
        path.write_text(text.replace(old, new), encoding="utf-8")


def test_a_reader_a_utility_and_a_feature_can_be_added_as_shown(tmp_path):
    shutil.copytree(ROOT / "fairseq_wumbr", tmp_path / "fairseq_wumbr")
    for diff in blocks(ARCHITECTURE, "diff"):
        apply(diff, tmp_path)
    for step in follow(ARCHITECTURE, tmp_path, env={"PYTHONPATH": str(tmp_path)}):
        assert step.printed == step.shown, step.command


def is_ours(function):
    """Whether this runs code of the plugin or the hook, perhaps under another decorator."""
    functions = [function]
    if function.__globals__.get("__name__") == "contextlib":
        functions = [cell.cell_contents for cell in function.__closure__ or ()]
    homes = (each.__globals__.get("__name__", "") for each in functions if isfunction(each))
    return any(home.startswith("fairseq_wumbr") for home in homes)


def wrapped_on_import():
    """The functions and methods in fairseq's modules that run our code."""
    import fairseq_wumbr.plugin  # noqa: F401

    modules = [each for name, each in sys.modules.copy().items() if name.startswith("fairseq.")]
    classes = [
        each
        for module in modules
        for each in vars(module).values()
        if isinstance(each, type) and each.__module__ == module.__name__
    ]
    return {
        f"{owner.__name__.rpartition('.')[2]}.{name}"
        for owner in [*modules, *classes]
        for name, each in vars(owner).items()
        # A module that imported a function after it was wrapped has wrapped nothing itself.
        if isfunction(each)
        and is_ours(each)
        and (isinstance(owner, type) or each.__module__ == owner.__name__)
    }


def test_the_architecture_lists_what_we_wrap():
    from fairseq_wumbr.plugin.generation.task_wrapper import TaskWrapper

    on_import = wrapped_on_import()
    assert {"Trainer.__init__", "checkpoint_utils.load_checkpoint"} <= on_import
    trainer = (ROOT / "fairseq_wumbr/plugin/training/trainer.py").read_text(encoding="utf-8")
    in_a_run = {".".join(each) for each in re.findall(r'wrap\([\w.]*?(\w+), "(\w+)"', trainer)}
    assert "task.train_step" in in_a_run
    of_the_task = {name for name in vars(TaskWrapper) if not name.startswith("_")}

    text = ARCHITECTURE.read_text(encoding="utf-8")
    names = {*on_import, *in_a_run, *of_the_task, *REPAIRS}
    assert [name for name in sorted(names) if f"{name}`" not in text] == []
