"""`Translator` as a service uses it."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import run

from fairseq_wumbr import Translator, WumbrError
from fairseq_wumbr.core.rule import Predictor, Rule
from fairseq_wumbr.core.threshold import Threshold
from fairseq_wumbr.formats.fitted_files import rule_json, threshold_json

FLAGS = "-s src -t tgt --cpu --max-len-a 1 --max-len-b 1 --max-source-positions 20"


def build(checkpoint, corpus, flags=""):
    flags = f"{FLAGS} --posterior-samples 2 {flags}".split()
    return Translator(checkpoint, corpus, beam=3, sampling=True, flags=flags)


@pytest.fixture(scope="module")
def translator(ivon_checkpoint, corpus):
    return build(ivon_checkpoint, corpus)


@pytest.fixture(scope="module")
def lines(corpus):
    return (corpus / "train.src-tgt.src").read_text().splitlines()[:24]


def pools(results):
    return [[each.text for each in result.pool.hypotheses] for result in results]


def test_threads_get_what_a_serial_caller_gets(translator, lines):
    def one(line):
        return pools(translator.translate([line], seed=3))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(one, lines)) == list(map(one, lines))


def test_a_seed_makes_a_sentence_independent_of_the_others(translator, lines):
    together = pools(translator.translate(lines, seed=5))
    assert pools(translator.translate(lines[:2])) != pools(translator.translate(lines[:2]))
    assert pools(translator.translate(lines[::-3], seed=np.int64(5))) == together[::-3]
    assert [pools(translator.translate([line], seed=5))[0] for line in lines[:6]] == together[:6]
    assert pools(translator.translate(lines[:6], seed=6)) != together[:6]
    with pytest.raises(WumbrError, match="seed must be a whole number"):
        translator.translate(lines, seed="5")


def test_an_empty_source_gives_an_empty_output(translator):
    results = translator.translate(["", "w1 w2", " \t"])
    assert [bool(each.output) for each in results] == [False, True, False]
    assert translator.translate([]) == []


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("w1 " * 20, "is longer than the limit of"),
        (None, "is of type NoneType"),
        (b"w1", "is of type bytes"),
        ("w1 \ud83d", "holds half of a character"),
    ],
    ids=["long", "none", "bytes", "surrogate"],
)
def test_a_bad_source_fails_alone(translator, lines, bad, message):
    expected = pools(translator.translate(lines[:2], seed=1))
    with pytest.raises(WumbrError, match=rf"^sources\[1\] {message}"):
        translator.translate([lines[0], bad, lines[1]])
    first, error, last = translator.translate([lines[0], bad, lines[1]], seed=1, return_errors=True)
    assert isinstance(error, WumbrError) and str(error).startswith(f"sources[1] {message}")
    assert pools([first, last]) == expected
    assert isinstance(translator.translate([bad], return_errors=True)[0], WumbrError)


def picky(candidates, references, source):
    if source == "w7":
        raise WumbrError("no sevens")
    return np.ones((len(candidates), len(references)))


@pytest.mark.slow
def test_a_source_that_fails_in_its_batch_fails_alone(ivon_checkpoint, corpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_utility", sys.modules[__name__])
    translator = build(ivon_checkpoint, corpus, "--mbr-utility own_utility:picky")
    results = translator.translate(["w1", "w7", "w2"], return_errors=True)
    assert [isinstance(each, WumbrError) for each in results] == [False, True, False]
    with pytest.raises(WumbrError, match=r"sources\[2\].*no sevens"):
        translator.translate(["w1", "w2", "w7"])


def test_thresholds_rules_and_word_confidence(translator, ivon_checkpoint, corpus, lines, tmp_path):
    rule = Rule({"length": 1.0}, Predictor("bleu", 0.0, {"length": 1.0}), {}, translator.signature)
    signature = translator.signature.replace("|M:", f"|rule:{rule.digest}|M:")
    (tmp_path / "rule").write_text(rule_json(rule, {}))
    (tmp_path / "cut").write_text(threshold_json(Threshold("predicted", 7.5, signature), {}))
    flags = f"--mbr-rule {tmp_path}/rule --mbr-abstain {tmp_path}/cut --mbr-word-confidence"
    results = build(ivon_checkpoint, corpus, flags).translate(lines)
    longest = [max(len(text.split()) for text in pool) for pool in pools(results)]
    assert [len(each.output.split()) for each in results] == longest
    assert [each.abstained for each in results] == [length < 7.5 for length in longest]
    assert {each.abstained for each in results} == {True, False}
    assert all(each.output.startswith(each.words[0].text) for each in results)


@pytest.mark.parametrize("calls", [30, pytest.param(10_000, marks=pytest.mark.slow)])
def test_calls_leave_nothing_behind(translator, calls):
    def objects_after(first, count):
        for number in range(first, first + count):
            translator.translate([" ".join(f"w{digit}" for digit in str(number))])
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(0, 5)
    assert objects_after(5, calls) - before < 30


HOST = """
import logging, sys
from fairseq_wumbr import Translator
Translator(sys.argv[1], sys.argv[2], beam=2, flags=sys.argv[3:]).translate(["w1"])
logging.basicConfig(format="host: %(message)s", stream=sys.stdout)
logging.info("hidden")
logging.warning("shown")
"""


@pytest.mark.slow  # test_server.py has a quicker check
def test_the_hosts_logging_is_left_alone(ivon_checkpoint, corpus):
    printed = run(sys.executable, "-c", HOST, ivon_checkpoint, corpus, *FLAGS.split()).stdout
    assert printed == "host: shown\n"
