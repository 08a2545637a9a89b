import gzip
import json
import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.formats.fitted_files import load_threshold
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.formats.nbest import parse_nbest
from fairseq_wumbr.formats.pool_file import pool_writer, read_pool_file
from fairseq_wumbr.formats.reader import Input
from fairseq_wumbr.mbr.reranker import Reranker
from fairseq_wumbr.mbr.settings import Settings

PREFIX = "2024-01-02 03:04:05 | INFO | "
OPENING = f"{PREFIX}fairseq_cli.generate | loading model(s) from a.pt\n"
CLOSING = f"{PREFIX}fairseq_cli.generate | Translated 2 sentences (9 tokens) in 0.5s\n"


def logged(number, *texts):
    hypotheses = (
        f"H-{number}\t-0.5\tpieces\nD-{number}\t-0.5\t{text}\nP-{number}\t-1.0000 -0.2500 -0.2500\n"
        for text in texts
    )
    return f"S-{number}\tsource {number}\nT-{number}\t<<unk>>\n{''.join(hypotheses)}"


def stored(number, *texts, **fields):
    record = {"id": number, "hypotheses": [{"text": text} for text in texts], **fields}
    return json.dumps(record, ensure_ascii=False) + "\n"


# Python's splitlines would cut this in six.
ODD = "a\u2028b\x85c\x0cd\re\x1cf"
TEXTS = [[ODD, ""], ["größer", "猫"]]
SAMPLES = {
    "text": "".join(f"{text}\n" for texts in TEXTS for text in texts),
    "pool": stored(1, *TEXTS[1], unknown=[1]) + stored(0, *TEXTS[0]),
    "fairseq": f"job 17 starts\n{OPENING}{logged(1, *TEXTS[1])}{logged(0, *TEXTS[0])}{CLOSING}",
    "nbest": "[2024-01-02 03:04:05] Loading model\n"
    + "".join(f"{i} ||| {t} ||| F0= -2 ||| -1\n" for i, texts in enumerate(TEXTS) for t in texts),
}
SAVED_AS = {
    "clean": lambda data: data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "no final newline": lambda data: data[:-1],
    "gzip": gzip.compress,
}


@pytest.fixture
def read(tmp_path):
    def read(content, size=2):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(Input.open(path).records(size))

    return read


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("format", SAMPLES)
def test_each_format_however_it_was_saved(read, format, saved_as):
    records = read(SAVED_AS[saved_as](SAMPLES[format].encode()))
    assert [[each.text for each in record.pool.hypotheses] for record in records] == TEXTS


def test_log_probability_is_the_sum_of_the_p_line_in_base_e(read):
    (record,) = read(logged(0, "a b"))
    assert record.pool == Pool(
        0, (Hypothesis("a b", 0, -1.5 * math.log(2), -0.5 * math.log(2)),), "source 0"
    )


@pytest.mark.parametrize("tag", "HD")
def test_log_filtered_with_grep(read, tag):
    (record,) = read(f"{tag}-0\t-1.0\ta\tb\n{tag}-0\t-2.0\n")
    assert [(h.text, h.logprob) for h in record.pool.hypotheses] == [("a\tb", None), ("", None)]


def test_log_with_a_progress_bar_in_front_of_a_line(read):
    records = read(f"{logged(1, 'b')} 50%|##  | 1/2 [00:01<00:01, 1.0it/s]{logged(0, 'a')}")
    assert [record.pool.source for record in records] == ["source 0", "source 1"]


@pytest.mark.parametrize(
    "config",
    ["Namespace(sampling=True, sampling_topk=-1)", "{'generation': {'sampling': True}}"],
)
def test_log_tells_its_search(read, config):
    (record,) = read(f"{PREFIX}fairseq_cli.generate | {config}\n{logged(0, 'a')}")
    assert record.signature == "input:fairseq|search:sampling"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("0||| a b  ||| d: 0 lm: -4 ||| -3", Hypothesis("a b", score=-3)),
        ("0 ||| a ||| LM0= -4 TM0= 1 ||| -3 ||| 0-0 1-1", Hypothesis("a", score=-3)),
        ("0 ||| 12 ||| F0= -4 F1= -2 ||| -3", Hypothesis("12", score=-3)),
        ("0 ||| a ||| 0-0 ||| WordScores= -1 -3 ||| F0= -4 ||| -2", Hypothesis("a", 0, -4, -2)),
        ("0 ||| a ||| b ||| F0= -4 ||| -2", Hypothesis("a ||| b", 0, -4, -2)),
        ("0 |||  |||  ||| F0= -4 ||| -2", Hypothesis("", 0, -4, -2)),
    ],
)
def test_nbest_dialects(line, expected):
    (record,) = parse_nbest([line], "list")
    assert record.pool.hypotheses == (expected,)


SIX = "".join(logged(number, "a", "b") for number in range(6))
TOTAL = f"{PREFIX}fairseq.tasks.translation | bin test de-en 2 examples\n"
MISTAKES = [
    (b"a\nb\xff\n", "line 2: not UTF-8"),
    ("a\nb\n".encode("utf-16"), "line 1: not UTF-8"),
    ("a\nb\n".encode("utf-16-le"), "line 1: not UTF-8"),
    (gzip.compress(b"a\nb\n")[:-6], "line 3: the gzip data is damaged or cut short"),
    ("", "holds no hypotheses"),
    ("a\nb\nc\n", "line 3: the file ends here, and -n 2 does not divide"),
    ("a\n" + "b" * 20_001, "line 2: a text of 20,001 characters is over the limit of 20,000"),
    (OPENING + logged(0, "a"), "line 6: the log is cut short"),
    (OPENING + CLOSING, "holds no hypotheses in the fairseq format"),
    (logged(0, "a") + "S-1\tx\n", "line 6: sentence 1 lacks some"),
    (logged(0, "a") + "H-1\t-1\tx\nD-1\t-1\tx", "line 6: sentence 1 lacks some"),
    (SIX + logged(6, "a"), "line 49: sentence 6 lacks some"),
    (logged(0, "a") + "H-1\t-", "line 6: this H- line has no readable score"),
    (logged(0, "a") + logged(2, "a"), "line 6: id 2 is here, but id 1 is missing"),
    (logged(0, "a") * 2, "line 6: id 0 appears a second time"),
    (TOTAL + logged(0, "a"), "line 2: the input ends here, but id 1 is missing"),
    ("H-0\t-1\ta\n" * 10_001, "line 10001: the pool has more than the limit of 10,000"),
    ("0 ||| a ||| F0= -1 ||| -1\n0 ||| b ||| F0", "line 2: expected `id ||| text"),
    ("1 ||| a ||| F0= -1 ||| -1\n", "line 1: id 1 is here, but id 0 is missing"),
    ("0 ||| a ||| F0= -1 ||| -1\n" * 10_001, "line 10001: the pool has more than the limit"),
    (stored(0, "a") + stored(1, "a", version=2), "line 2: pool format version 2 is newer"),
    (stored(0, "a") + stored(1, "a")[:-9], "line 2: not a whole JSON object"),
    ('{"a":' + "[" * 100_000, "looks like JSON"),
    (f"[\n{stored(0, 'a')}]", "looks like JSON records"),
    ("0 ||| a ||| F0= -1 ||| -1\r" * 2, "lines end in a bare carriage return"),
    (stored(2, "a") * 2, "line 2: id 2 appears a second time"),
    (stored(0, "a", total=2), "line 1: the input ends here, but id 1 is missing"),
    (stored(0, "a", total=2) + stored(1, "a", total=3), "line 2: the total is 3, but 2"),
    (stored(1, "a", total=1), "line 1: id 1 is past the total"),
    (stored(10**30, "a"), "but id 0 is missing"),
    (stored(0), "line 1: a pool needs at least one hypothesis"),
    (stored("0", "a"), "looks like JSON records with the keys id, hypotheses"),
    (stored(0, None), 'line 1: "text" must be a string (at hypotheses[0].text)'),
    (stored(0, "a", source=1), 'line 1: "source" must be a string'),
    ('{"version": 1, "id": 0}', 'a "text", but is missing (the keys are version, id)'),
    ('{"id": 0, "hypotheses": [{"text": "", "logprob": NaN}]}', '"logprob" must be a finite'),
    ('{"id": 0, "hypotheses": [{"text": "", "member": 1024}]}', "limit of 1,024"),
    ('{"id": 0, "hypotheses": [{"text": ""}], "source": "' + "a" * 20_001 + '"}', "of 20,000"),
    ('{"id": 0, "hypotheses": [{"text": "\\ud83d"}]}', "line 1: a \\u escape is half"),
    ('{"id": 0, "hypotheses": [{"text": ""}], "note": "\\ud83d"}', "1: a \\u escape is half"),
    (stored(0, "a", confidence={"best": 10**400}), "finite number (at confidence.best)"),
    (stored(0, "a", references=["a"]), 'each with a "text" (at references[0])'),
    (stored(0, "a") + stored(True, "a"), 'line 2: "id" must be a whole number, 0 or more'),
    (stored(0, "a") + '{"x": ' + "[" * 100_000, "line 2: not a whole JSON object"),
    (stored(0, "a") + '{"version": 2, "id": "new"}', "line 2: pool format version 2 is newer"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_bad_input_names_the_file_and_line(read, content, message):
    with pytest.raises(WumbrError, match=f"/input.*{re.escape(message)}"):
        read(content)


@pytest.mark.parametrize(
    "value",
    [math.nan, 10**400, "😀", [{"text": 1}], {"a": [math.inf]}],
    ids=lambda value: type(value).__name__,
)
def test_another_tools_keys_are_ignored_whatever_they_hold(read, value):
    keys = dict.fromkeys(("note", "words", "rule", "checkpoints", "skipped"), value)
    hypothesis = {"text": "a", "logprob": -1, "features": {"lm": 2, "other": value}}
    (record,) = read(json.dumps({"id": 0, "hypotheses": [hypothesis], **keys}))
    assert record.pool.hypotheses == (Hypothesis("a", logprob=-1),)
    assert record.pool.hypotheses[0].features == {"lm": 2}
    assert (record.words, record.rule, record.checkpoints) == (None, None, ())


def test_half_a_character_in_place_of_a_number_is_refused_in_words(tmp_path):
    path = tmp_path / "threshold.json"
    path.write_text('{"version": 1, "score": "mean", "threshold": "\\ud83d", "signature": ""}')
    with pytest.raises(WumbrError, match=r"threshold\.json: a .u escape is half"):
        load_threshold(path)


def test_numpy_scalars_are_written_as_plain_values(tmp_path):
    hypothesis = Hypothesis(np.str_("a"), logprob=np.float64(-1.5))
    (decision,) = Reranker(Settings()).decide([Pool(0, [hypothesis])])
    with pool_writer(tmp_path / "pool") as writer:
        writer.write(decision, signature="s")
    assert '{"text": "a", "member": 0, "logprob": -1.5, ' in (tmp_path / "pool").read_text()


def test_line_limit_counts_characters_and_stops_early(tmp_path):
    path = tmp_path / "lines"
    path.write_bytes("\ufeff😀😀😀\r\n".encode() + b"a" * 100 + b"\xff")
    lines = read_lines(path, limit=3)
    assert next(lines) == "😀😀😀"
    with pytest.raises(WumbrError, match="line 2: the line is longer than the limit of 3"):
        next(lines)


def test_early_records_wait_on_disk(read, monkeypatch, tmp_path):
    content = "".join(stored(number, str(number) * 5000) for number in reversed(range(200)))
    assert [record.pool.hypotheses[0].text for record in read(content)] == [
        str(number) * 5000 for number in range(200)
    ]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(WumbrError, match="set TMPDIR"):
        read(content)


NUMBER = st.none() | st.floats(-1e9, 0)
HYPOTHESIS = st.builds(Hypothesis, st.text() | st.just(ODD), st.integers(0, 2), NUMBER, NUMBER)
HYPOTHESES = st.lists(HYPOTHESIS, min_size=1, max_size=3).map(tuple)


@settings(max_examples=30)
@given(
    hypotheses=HYPOTHESES,
    references=st.none() | HYPOTHESES,
    ids=st.permutations(range(3)),
    name=st.sampled_from(["pool.jsonl", "pool.jsonl.gz"]),
)
def test_pool_file_round_trip(tmp_path_factory, hypotheses, references, ids, name):
    path = tmp_path_factory.getbasetemp() / name
    pools = [Pool(number, hypotheses, "x", references) for number in range(3)]
    decisions = Reranker(Settings()).decide(pools)
    with pool_writer(path) as writer:
        for number in ids:
            writer.write(decisions[number], signature="s", total=3, abstained=number == 1)

    data = gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()
    assert [json.loads(line)["id"] for line in data.decode().splitlines()] == ids
    assert [
        (r.pool, r.output, r.confidence, r.utilities, r.abstained) for r in read_pool_file(path)
    ] == [(d.pool, d.output, d.confidence, d.utilities, d.pool.id == 1) for d in decisions]
