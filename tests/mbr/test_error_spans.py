"""The risk of words, and the error spans and omissions of an output."""

import json

import numpy as np
import pytest
from command_rig import read_records, write, wumbr
from hypothesis import given
from hypothesis import strategies as st

from fairseq_wumbr import WumbrError, rerank
from fairseq_wumbr.core.scripts import word_spans
from fairseq_wumbr.mbr.word_confidence import CONTEXT_WORDS, smoothed

TEXT = st.lists(
    st.sampled_from(["a ", "cat ", "sat ", "on ", "猫", "坐", "é", ", "]), max_size=14
).map("".join)


def decide(output, references, **options):
    return rerank([output], references=references, utility="chrf", word_confidence=True, **options)


def marked(output, references):
    spans = decide(output, references).spans
    return [(output[span.start : span.end], span.missing) for span in spans]


@given(st.lists(st.floats(0, 1), max_size=30))
def test_smoothing_is_a_weighted_mean(values):
    places = np.arange(len(values))
    weights = np.exp(-np.abs(places[:, None] - places) / CONTEXT_WORDS)
    assert smoothed(values) == pytest.approx(weights @ values / weights.sum(axis=1), abs=1e-9)


def test_doubtful_words_join_over_one_safe_word_but_not_over_two():
    right = "the old man and his dog walk along the river bank every day"
    wrong = "the young man or his dog walk along the canal bank every day"
    assert marked(wrong, [right] * 3) == [("young man or", None), ("canal", None)]
    assert marked(right, [right] * 3) == []


def test_a_span_counts_characters_in_a_script_without_spaces():
    (span,) = decide("我们明天去北京看朋友", ["我们明天去上海看朋友"] * 3).spans
    assert (span.start, span.end) == (5, 7)


def test_a_word_is_riskier_among_other_doubts():
    reference = "one two three four five six"
    alone, among = (
        decide(text, [reference]).words[2] for text in ("one two x four five six", "a b x c d six")
    )
    assert alone.confidence == among.confidence == 0 and alone.risk < among.risk


def test_an_omission_is_marked_where_most_references_have_more():
    short, long = "He left early. We ate.", "He left early. Nobody knew why then. We ate."
    (span,) = decide(short, [long, long, short]).spans
    assert span.start == span.end in (13, 15) and span.risk == pytest.approx(2 / 3)
    assert span.missing == "Nobody knew why then"
    assert marked(short, [long, short]) == []
    assert marked("He left early.", ["He left very early indeed."]) == []
    assert marked("我们去北京", ["我们明天下午去北京"]) == []
    assert marked("我们去北京", ["我们明天下午坐火车去北京"]) == [("", "明天下午坐火车")]


@given(TEXT, st.lists(TEXT, min_size=1, max_size=4), st.floats(0.05, 0.95))
def test_spans_cover_the_risky_words_and_do_not_overlap(output, references, threshold):
    decision = decide(output, references, span_threshold=threshold, clean=False)
    spans = [span for span in decision.spans if span.missing is None]
    edges = [offset for span in spans for offset in (span.start, span.end)]
    assert edges == sorted(set(edges))
    assert set(edges) <= {offset for word in word_spans(output) for offset in word}
    for (start, end), word in zip(word_spans(output), decision.words, strict=True):
        assert 0 <= word.risk < 1
        assert word.risk < threshold or any(s.start <= start and end <= s.end for s in spans)
    for span in set(decision.spans) - set(spans):
        assert span.start == span.end <= len(output)
        assert any(span.missing in reference for reference in references)


@pytest.mark.parametrize("threshold", [0, 1, float("nan"), "high"])
def test_a_threshold_is_a_risk(threshold):
    with pytest.raises(WumbrError, match="span_threshold must be a number above 0 and below 1"):
        decide("a", ["a"], span_threshold=threshold)


def test_spans_go_into_the_pool_file_and_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output, reference = "a <b> c went home", "a x c went home with all his <i>friends"
    write("in", [{"id": 0, "hypotheses": [{"text": output}], "references": [{"text": reference}]}])
    assert wumbr("rerank", "in", "--word-confidence", "--output", "pool").lines == [output]
    spans = read_records("pool")[0]["spans"]
    assert [(each["start"], each["end"]) for each in spans] == [(3, 4), (17, 17)]
    assert wumbr("rerank", "pool", "--output", "copy").lines == [output]
    assert json.dumps(spans) in (tmp_path / "copy").read_text()

    assert "  lacks   with all his <i>friends" in wumbr("explain", "pool", "--html", "page").stdout
    page = (tmp_path / "page").read_text(encoding="utf-8")
    assert 'home<span class="omission" title="with all his &lt;i&gt;friends">' in page
    assert "<i>" not in page and "<b>" not in page and page.count('<mark title="risk') == 1
