"""No input is replaced, no flag ignored, and extreme input gets a result or one line."""

from pathlib import Path

import pytest
from command_rig import read_records, write, wumbr
from harness import run


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wumbr("rerank", write("text", ["a", "a", "b", "c"]), "-n", 2, "--output", "pool")
    write("ref.png", ["a", "b"])


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("rerank pool", "--abstain --output --json --source --rule --pseudo-references --device"),
        ("merge pool", "--output"),
        ("evaluate pool -r ref.png", "--reference --source --text-field"),
        ("abstain fit pool --coverage 0.5", "--output"),
        ("abstain curve pool -r ref.png", "--plot --source"),
    ],
)
def test_an_empty_value_is_not_taken_for_none(command, flags):
    for flag in flags.split():
        assert wumbr(*command.split(), flag, "").error.startswith(f"error: {flag} is empty")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("merge pool --output ./pool", "would replace an input"),
        ("merge pool --output -", "cannot be standard output"),
        ("abstain fit pool --coverage 0.5 --output -", "cannot be standard output"),
        ("abstain curve pool -r ref.png --plot ref.png", "would replace an input"),
        ("evaluate - -r -", "only once"),
    ],
)
def test_no_input_is_replaced(command, message):
    before = contents()
    assert message in wumbr(*command.split()).error
    assert contents() == before


@pytest.mark.parametrize("command", ["rerank", "merge", "abstain fit --coverage 0.5"])
def test_nor_is_a_file_that_the_shell_opened(command):
    before = contents()
    script = (
        f"wumbr {command} - --output pool < pool; wumbr {command} pool --output /dev/stdout >> text"
    )
    first, second = run("sh", "-c", script, check=False).stderr.splitlines()
    assert "would replace an input (standard input)" in first and "redirected" in second
    assert contents() == before


def test_stored_member_weights_hold_until_others_are_given():
    files = write("one", "a"), write("two", "b"), write("three", "b")
    wumbr("rerank", *files, "--member-weights", "6,1,1", "--output", "weighted")
    for flags, weights in {
        ("--utility", "chrf"): "0.75,0.125,0.125",
        ("one",): "0.5625,0.09375,0.09375,0.25",
        ("--members", 2): "0.857143,0.142857",
    }.items():
        again = wumbr("rerank", "weighted", *flags)
        assert (again.lines, again.warnings) == (["a"], [])
        assert f"|weights:{weights}|" in again.stderr
    assert wumbr("rerank", "weighted", "--member-weights", "1,1,1").lines == ["b"]


def test_a_printed_nbest_list_reads_back_whole():
    texts = ["a ||| b ||| 3", "a ||| 0-0", "x\r1 ||| y\r", "&#x7C; |0-1|", " a "]
    write("odd", [{"id": i, "hypotheses": [{"text": text}]} for i, text in enumerate(texts)])
    listed = wumbr("rerank", "odd", "--print", "nbest")
    assert [line.count("|||") for line in listed.stdout.splitlines()] == [3] * len(texts)
    assert "escaping" in listed.warnings[0]
    assert wumbr("rerank", write("list", listed.lines)).lines == texts


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("flags", ["--utility none", "--weighting model"])
def test_scores_near_the_largest_float(flags):
    values = [("b", 1e308), ("a", 1.7e308), ("b", -1.7e308)]
    entries = [{"text": text, "score": value, "logprob": value} for text, value in values]
    write("huge", [{"id": i, "hypotheses": entries} for i in range(2)])
    assert (
        wumbr("rerank", "huge", *flags.split(), "--output", "out", "--json", "j").lines == ["a"] * 2
    )
    assert read_records("out")[0]["hypotheses"][1]["score"] == 1.7e308
    curve = wumbr("abstain", "curve", "out", "-r", "ref.png", "--metric", "chrf")
    assert curve.lines[1].split()[-2] == "50.0"
    wumbr("abstain", "fit", "out", "--coverage", 0.5, "--output", "cut")
    assert wumbr("rerank", "out", *flags.split(), "--abstain", "cut").lines == ["a"] * 2


def test_more_files_than_may_be_open_and_more_threads_than_cores():
    """`--format` keeps each file open from its first line to its last."""
    files = [write(f"m{number}", ["a b", f"c {'d' * (number % 3)}"]) for number in range(1024)]
    command = 'wumbr rerank "$@" --format text --threads 100000'
    soft = run("sh", "-c", f"ulimit -Sn 1024; {command}", "sh", *files)
    assert soft.stdout == "a b\nc d\n"
    hard = run("sh", "-c", f"ulimit -n 1024; {command}", "sh", *files, check=False)
    assert hard.stderr.startswith("error: ") and hard.stderr.count("\n") == 1
    assert "ulimit -n" in hard.stderr
    assert "limit of 1,024 members" in wumbr("rerank", *files, "text").error
