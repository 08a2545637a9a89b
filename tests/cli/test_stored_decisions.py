"""A pool file keeps its decisions, and gives them out in several forms, from one shard too."""

import gzip
import json
import re
from pathlib import Path

import pytest
import sacrebleu
from command_rig import read_records, write, wumbr
from hypothesis import given
from hypothesis import strategies as st
from rule_rig import noisy_lists, write_rule

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.ids import in_id_order
from fairseq_wumbr.formats.record import skipped_record
from fairseq_wumbr.mbr.builtin_rule import BUILT_IN_RULE

SIZE = 40


@pytest.fixture(autouse=True)
def undecided(tmp_path, monkeypatch):
    """Beam lists whose scores know their errors, with samples, as another decoder writes them."""
    monkeypatch.chdir(tmp_path)
    records, references = [], []
    for id, (reference, copies) in enumerate(noisy_lists(SIZE, seed=0, size=10)):
        beam = [
            {"text": text, "logprob": -1.0 - 4 * errors, "score": (-1.0 - 4 * errors) / 10}
            for text, errors in sorted(copies[:5], key=lambda copy: copy[1])
        ]
        record = {"id": id, "total": SIZE, "source": f"Quelle {id}", "hypotheses": beam}
        samples = [{"text": text} for text, _ in copies[5:]]
        records.append(record | {"references": samples, "signature": "input:other|search:beam"})
        references.append(reference)
    write("undecided", records)
    write("references", references)


def decide(*flags):
    """Writes `pool`, and returns the outputs."""
    return wumbr("rerank", "undecided", *flags, "--output", "pool").lines


def shard(number, of):
    return write(f"shard{number}", read_records("pool")[number::of][::-1])


DECISIONS = {
    "built in": (),
    "tuned": ("--rule", "rule"),
    "plain": ("--utility", "chrf++", "--weighting", "uniform"),
    "score": ("--utility", "none"),
    "own function": ("--utility", "test_function:longest"),
}


@pytest.mark.parametrize("flags", DECISIONS.values(), ids=DECISIONS)
def test_every_command_sees_what_was_decided(flags, monkeypatch):
    write_rule("rule", {"length": -1, "rank": 0.1}, "M:1|N:5|refs:5", {"chrf": 0.5})
    write("test_function.py", ["def longest(candidates, source): return [*map(len, candidates)]"])
    monkeypatch.syspath_prepend(".")
    outputs = decide(*flags)
    assert outputs != wumbr("rerank", "undecided", "--utility", "bleu").lines
    assert wumbr("rerank", "pool", "--output", "copy").lines == outputs
    assert Path("copy").read_bytes() == Path("pool").read_bytes()
    for shown in (("rerank", "--print", "nbest", "--nbest", 5), ("explain", "--id", 3)):
        afresh = wumbr(shown[0], "undecided", *shown[1:], *flags).stdout
        assert wumbr(shown[0], "pool", *shown[1:]).stdout == afresh.replace("undecided", "pool")
    scored = json.loads(wumbr("evaluate", "pool", "-r", "references", "--json").stdout)
    bleu = sacrebleu.corpus_bleu(outputs, [Path("references").read_text().splitlines()]).score
    assert scored["systems"][0]["scores"]["bleu"]["score"] == pytest.approx(bleu)


def test_a_flag_changes_only_its_own_setting():
    def signature(*flags):
        return re.search("signature: (.*)", wumbr("rerank", "pool", *flags).stderr)[1]

    decide("--utility", "bleu", "--tokenize", "char")
    assert signature("--samples", 3).startswith("utility:bleu|tok:char|estimator:pooled|")
    assert signature("--estimator", "blocks").startswith("utility:bleu|tok:char|estimator:blocks|")
    assert signature("--utility", "bleu").startswith("utility:bleu|tok:13a|")
    decide()
    assert f"|rule:{BUILT_IN_RULE.digest}|M:1|N:3|" in signature("--samples", 3)
    assert signature("--estimator", "blocks").startswith("utility:bleu|tok:13a|estimator:blocks|w")


def test_a_pool_file_imports_no_code():
    decide()
    write("trap.py", ["open('ran', 'w')"])
    text = Path("pool").read_text()
    write("by rule", text.replace('"scaled_score"', '"trap:f"').splitlines())
    decide("--utility", "chrf")
    write("by utility", Path("pool").read_text().replace(":chrf|", ":trap:f|").splitlines())
    for name in ("by rule", "by utility"):
        assert "may not import code" in wumbr("rerank", name, "--samples", 2).error
        assert wumbr("explain", name).lines
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"output": None}, "", 'line 3: the record has no "output"'),
        ({"output": "edited"}, "", 'line 3: the "output" is none of the hypotheses'),
        ({"confidence": None}, "--print tsv", 'line 3: the record has no "confidence"'),
        ({"rule": None}, "--nbest 2", "line 3: a rule decided this"),
        ({"rule": {"features": {}}}, "", 'line 3: "weights" must be an object'),
        ({"source": None}, "--print pairs", "line 3: --print pairs needs the source"),
        ({"source": None}, "--corpus a b", "line 3: --corpus needs the source"),
        ({"source": "ein <unk>"}, "--corpus a b", "line 3: the source has <unk>"),
        ({}, "--corpus a a", "both name a"),
        ({}, "--corpus a pool", "would replace an input"),
    ],
)
def test_mistakes(change, flags, message):
    decide()
    records = read_records("pool")
    records[2] |= change
    assert message in wumbr("rerank", write("pool", records), *flags.split()).error
    assert not Path("a").exists()


@pytest.mark.parametrize(
    ("flags", "signature", "score", "meaning"),
    [
        ((), None, "predicted", "predicted chrF"),
        (("--utility", "chrf"), None, "mean", "expected utility"),
        (("--utility", "none"), None, "logprob", "log-probability"),
        (("--utility", "chrf"), "search:beam", "logprob", "log-probability"),
        (("--utility", "chrf"), "search:sampling", "mean", "expected utility"),
    ],
)
def test_the_best_signal_is_the_default(flags, signature, score, meaning):
    if signature:
        without = {"references": None, "signature": f"input:other|{signature}"}
        write("undecided", [record | without for record in read_records("undecided")])
    decide(*flags)
    assert not wumbr(
        "abstain", "fit", "pool", "--coverage", 0.5, "--force", "--output", "cut"
    ).error
    threshold = json.loads(Path("cut").read_text())
    assert threshold["score"] == score
    assert wumbr("explain", "pool", "--id", 0).stdout.startswith(f"id 0: {meaning} ")
    answers = wumbr("rerank", "pool", "--abstain", "cut", "--output", "marked").lines
    for record, answer in zip(read_records("pool"), answers, strict=True):
        logprob = next(h["logprob"] for h in record["hypotheses"] if h["text"] == record["output"])
        value = (record["confidence"] | {"logprob": logprob})[score]
        assert answer == (record["output"] if value >= threshold["threshold"] else "")
    assert wumbr("rerank", "marked").lines == answers
    assert wumbr("rerank", "marked", "--features", "length", "--output", "more").lines == answers


def test_empty_lines_take_no_part_of_the_coverage():
    def threshold():
        decide()
        assert not wumbr("abstain", "fit", "pool", "--coverage", 0.5, "--output", "cut").error
        return json.loads(Path("cut").read_text())["threshold"]

    expected, records = threshold(), read_records("undecided")
    nothing = [{"text": "", "logprob": 0, "score": 0}] * 5
    blank = records[0] | {"source": "", "hypotheses": nothing, "references": nothing}
    spaced = [each for record in records for each in (record, blank)]
    write("undecided", [each | {"id": id, "total": 2 * SIZE} for id, each in enumerate(spaced)])
    assert threshold() == expected


def test_one_shard_gives_a_table_pairs_a_corpus_and_a_page():
    decide()
    part, records = shard(1, of=3), read_records("pool")[1::3]
    confidence = {record["id"]: record["confidence"]["predicted"] for record in records}
    rows = [f"{r['id']}\t{confidence[r['id']]:.2f}\t{r['output']}" for r in records]
    assert wumbr("rerank", part, "--print", "tsv").lines == rows
    assert "id 0 is missing" in wumbr("rerank", part).error

    write("raw", [f"Quelle {id}!" for id in range(SIZE)])
    pairs = wumbr("rerank", part, "--print", "pairs", "--source", "raw").lines
    ranked = wumbr("rerank", part, "--print", "nbest", "--nbest", 5).lines
    last = {int(line.split(" ||| ")[0]): line.split(" ||| ")[1] for line in ranked}
    assert list(map(json.loads, pairs)) == [
        {"prompt": f"Quelle {r['id']}!", "chosen": r["output"], "rejected": last[r["id"]]}
        for r in records
    ]

    assert not wumbr("abstain", "fit", part, "--coverage", 0.5, "--output", "cut").error
    assert wumbr("rerank", part, "--abstain", "cut", "--corpus", "de", "en").lines == []
    by_confidence = sorted(confidence, key=confidence.get)
    kept = [record for record in records if record["id"] in by_confidence[-7:]]
    for name, key in (("de", "source"), ("en", "output")):
        assert Path(name).read_text().splitlines() == [record[key] for record in kept]

    assert wumbr("explain", part, "--html", "page", "--worst", 3).lines
    page = Path("page").read_text()
    assert list(map(int, re.findall(r'<article id="id-(\d+)"', page))) == by_confidence[:3]
    assert "3 of 13 sentence(s)" in page and "data-lines" not in page
    assert wumbr("explain", shard(0, of=3), "--html", "page").lines
    assert "data-lines" not in Path("page").read_text()


def test_odd_text_shifts_no_column_and_no_line():
    texts = ["a\tb\r", "c\nd\u2028e", "", "f"]
    sources = ["one\ntwo", "three", "four", " "]
    records = [{"id": i, "hypotheses": [{"text": text}]} for i, text in enumerate(texts)]
    write("odd", [record | {"source": sources[record["id"]]} for record in records])
    rows = [line.split("\t") for line in wumbr("rerank", "odd", "--print", "tsv").lines]
    assert [row[2:] for row in rows] == [["a b "], ["c d\u2028e"], [""], ["f"]]
    assert wumbr("rerank", "odd", "--print", "pairs").lines == []
    wumbr("rerank", "odd", "--corpus", "de", "en.gz")
    assert Path("de").read_bytes() == b"one two\nthree\n"
    assert gzip.decompress(Path("en.gz").read_bytes()) == b"a\tb\nc d e\n"


@given(st.integers(2, 5), st.integers(20, 40), st.data())
def test_a_whole_shard_is_read_and_a_damaged_one_is_not(shards, total, data):
    def read(ids):
        records = in_id_order((skipped_record(id, "f", 1, total) for id in ids), one_shard=True)
        return [(record.pool.id, record.in_other_shard) for record in records]

    first = data.draw(st.integers(0, shards - 1))
    ids = data.draw(st.permutations(range(first, total, shards)))
    assert read(ids) == [(id, id not in ids) for id in range(total)]
    with pytest.raises(WumbrError, match="is missing"):
        read(ids[1:])


def test_tune_falls_back_to_the_built_in_rule():
    expected = decide()
    tuned = wumbr("tune", "pool", "--reference", "references", "--output", "rule")
    assert "the rule stays with the built-in rule" in tuned.warnings[0]
    assert wumbr("rerank", "undecided", "--rule", "rule").lines == expected
    assert wumbr("rerank", "undecided", "--rule", "builtin").lines == expected
    plain = write("lists", ["a", "b"])
    assert "which this input lacks" in wumbr("rerank", plain, "-n", 2, "--rule", "builtin").error
