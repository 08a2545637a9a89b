"""The demo without a network, and the examples that build on it."""

import re
import shlex
import sys

import pytest
from harness import ROOT, run
from manual_rig import DOCS, PAGES, blocks, follow


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The folder that the demo ran in, and what it printed."""
    folder = tmp_path_factory.mktemp("demo")
    command = sys.executable, ROOT / "examples/demo/run.py", "--offline"
    done = run(*command, "--updates", 20, "--sentences", 3, env={"MULTI30K": ""}, cwd=folder)
    return folder, done.stdout


def test_offline_the_demo_says_so_and_prints_its_table(demo):
    _, printed = demo
    assert "GENERATED corpus" in printed and "predicted chrF" in printed
    rows = re.findall(r"^(\w+ \w+).*?(?: +\d+\.\d){3}$", printed, re.MULTILINE)
    assert rows == ["stock beam", "the paper", "the built"]
    assert len(re.findall(r"^  its \w+ confident half(?: +\d+\.\d){2}$", printed, re.M)) == 2
    assert re.findall(r"^(\d)\t\d+\.\d\d\t", printed, re.MULTILINE) == ["0", "1", "2"]
    assert re.search(r"^  output .*\[\[.+\]\]", printed, re.MULTILINE)


def test_the_python_examples_in_the_docs_run(demo, monkeypatch, capsys):
    monkeypatch.chdir(demo[0])
    examples = [example for page in PAGES for example in blocks(page, "python")]
    assert len(examples) >= 4
    for example in examples:
        exec(example, {})
    assert "A dog runs on the beach." in capsys.readouterr().out


def test_the_tutorial_shows_the_command_that_the_demo_trains_with(demo):
    (shown,) = (each for each in blocks(DOCS / "tutorial.md", "sh") if "fairseq-train" in each)
    (command,) = re.findall(r"^\$ (fairseq-train .*)", demo[1], re.MULTILINE)
    command = command.replace("--max-update 20", "--max-update 800")
    assert shlex.split(shown.replace("\\\n", "")) == shlex.split(command)


def test_the_page_on_translating_keeps_its_lines_aligned(demo):
    *_, step = follow(DOCS / "decode.md", demo[0])
    assert [bool(line) for line in step.printed.splitlines()] == [True, False, True]


def test_the_readme_reaches_a_translation_and_its_doubts(demo):
    first, *_, explained = follow(ROOT / "README.md", demo[0])
    assert len(first.printed.splitlines()) == 1
    assert explained.printed.startswith("id 0: predicted chrF")


def test_the_tutorial_runs(demo):
    """The page's words and numbers come from Multi30k, so only their layout can be compared."""
    steps = follow(DOCS / "tutorial.md", demo[0])
    labels = re.compile(
        r"^(?:id 0: \D+|  source |  output |coverage .*|predicted |random |feature +weight"
        r"|INFO: the threshold [a-z ]+)",
        re.MULTILINE,
    )
    for step in steps:
        assert bool(step.printed) == bool(step.shown), step.command
        shown, printed = (labels.findall(text) for text in (step.shown, step.printed))
        assert "".join(printed).split() == "".join(shown).split(), step.command
    assert "--rule rule.json" in steps[-1].command
