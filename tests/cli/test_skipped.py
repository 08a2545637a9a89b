"""Sources that fairseq skipped keep their lines, and count for nothing else."""

import json
from pathlib import Path

import pytest
from command_rig import read_records, write, wumbr

from fairseq_wumbr.formats.pool_file import pool_writer

SIZE = 6
NEW, OLD = "2031-01-02 03:04:05 | INFO | fairseq.tasks.translation | ", "| "


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(number):
    return [f"the cat {number} sat", *[f"the dog {number} sat" + " down" * number] * 2]


def log(skipped, prefix=NEW, total=True, lost=()):
    lines = [f"{prefix}bin test de-en {SIZE} examples"] if total else []
    lines.append(f"{prefix}WARNING: {len(skipped)} samples have invalid sizes and will be skipped")
    for number in reversed(range(SIZE)):
        if number not in (*skipped, *lost):
            lines += [f"D-{number}\t-1\t{text}" for text in texts(number)]
    return write("log", lines)


def winners(skipped):
    return ["" if number in skipped else texts(number)[1] for number in range(SIZE)]


@pytest.mark.parametrize("skipped", [[0], [2, 3], [5], [0, 1, 5]])
@pytest.mark.parametrize(("prefix", "total"), [(NEW, True), (OLD, True), (NEW, False)])
def test_a_log_is_refused_or_keeps_its_lines(skipped, prefix, total):
    refusal = wumbr("rerank", log(skipped, prefix, total))
    assert refusal.stdout == "" and "--skip-invalid-size-inputs-valid-test" in refusal.error
    kept = wumbr("rerank", "log", "--keep-skipped")
    assert kept.lines == winners(skipped)
    assert f"{len(skipped)} source(s) were skipped" in kept.warnings[0]


def test_a_lost_sentence_does_not_pass_for_a_skipped_one():
    error = wumbr("rerank", log([1], lost=[4]), "--keep-skipped").error
    assert "2 of 6 sentences are missing, and fairseq says that it skipped 1" in error


@pytest.fixture
def pool():
    wumbr("rerank", log([0, 3]), "--keep-skipped", "--output", "pool", "--json", "summary")
    return "pool"


def test_a_pool_file_keeps_the_place_and_the_sizes(pool):
    first, second = read_records(pool)[:2]
    assert first == {
        "version": 1,
        "id": 0,
        "total": SIZE,
        "skipped": True,
        "output": "",
        "hypotheses": [{"text": ""}],
        "signature": second["signature"],
    }
    flags = ["--member-weights", "1,2", "--samples", 3, "--search", "beam"]
    again = wumbr("rerank", pool, pool, *flags)
    assert again.lines == winners([0, 3]) and "|M:2|N:3|" in again.stderr
    assert wumbr("rerank", pool, "--utility", "none").lines[:2] == ["", texts(1)[0]]
    assert wumbr("rerank", pool, "--nbest", 2).lines[:3] == ["", "", texts(1)[1]]
    assert wumbr("rerank", pool, "--print", "hypotheses").lines[:6] == ["", "", "", *texts(1)]
    listed = write("list", wumbr("rerank", pool, "--print", "nbest").lines)
    assert wumbr("rerank", listed).lines == winners([0, 3])


def test_the_summary_averages_what_was_translated(pool):
    with open("summary") as file:
        summary = json.load(file)
    best = [each["confidence"]["best"] for each in read_records(pool) if "skipped" not in each]
    assert (summary["sentences"], summary["skipped"]) == (SIZE, 2)
    assert summary["confidence"]["best"] == pytest.approx(sum(best) / 4)


def test_fitting_leaves_them_out_and_scoring_counts_them_as_empty(pool):
    write("ref", winners([]))
    wumbr("abstain", "fit", pool, "--coverage", 0.5, "--output", "cut")
    with open("cut") as file:
        assert json.load(file)["fit"] == {"coverage": 0.5, "dev_sentences": 4, "dev_coverage": 0.5}
    assert wumbr("rerank", pool, "--abstain", "cut").lines == winners([0, 3, 4, 5])
    curve = json.loads(wumbr("abstain", "curve", pool, "-r", "ref", "--json").stdout)
    assert (curve["sentences"], curve["curves"]["best"]["area"]) == (4, pytest.approx(100))

    result = wumbr("evaluate", pool, write("text", winners([0, 3])), "-r", "ref", "--resamples", 0)
    assert result.lines[1].split()[1:] == result.lines[2].split()[1:]
    assert "2 source(s) were skipped" in result.warnings[0]


def test_shards_may_each_list_the_skipped(pool):
    records = read_records(pool)
    shards = write("a", records[:4]), write("b", [records[0], *records[3:]])
    assert list(map(json.loads, wumbr("merge", *shards).lines)) == records


def test_every_source_may_be_skipped():
    with pool_writer("pool") as writer:
        writer.write_skipped(0, signature="M:2|N:4", total=1)
    assert wumbr("rerank", "pool", "--samples", 2, "--output", "again").lines == [""]
    assert (
        "every source" in wumbr("abstain", "fit", "again", "--coverage", 0.5, "--output", "t").error
    )


def test_a_log_may_be_the_reference_too():
    lines = [line for line in Path(log([2])).read_text().splitlines() if "dog" not in line]
    result = wumbr("evaluate", write("best", lines), "-r", "best", "--keep-skipped")
    assert result.lines[1].split() == ["best", "100.00", "100.00"]
