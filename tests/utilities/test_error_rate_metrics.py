"""TER, WER and CER in `wumbr evaluate` and `wumbr tune`."""

import json
from pathlib import Path

import jiwer
import pytest
from command_rig import write, wumbr
from rule_rig import write_nbest
from sacrebleu.metrics import TER
from sacrebleu.significance import PairedTest

FILES = {
    "a": ["The cat sat on a mat.", "", "on Monday he left", "far too many words are here"],
    "b": ["the cat is on the mat.", "It rains", "He left on Monday", "Yes"],
    "r1": ["The cat is on the mat.", "It rains.", "he left on Monday", ""],
    "r2": ["A cat sat on a mat.", "It is raining", "On Monday he left.", "Yes"],
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lines in FILES.items():
        write(name, lines)


def evaluate(words):
    return json.loads(wumbr("evaluate", "--json", *words.split()).stdout)


def test_ter_and_its_significance_equal_sacrebleus():
    result = evaluate("a b -r r1 -r r2 --metrics ter --resamples 50")
    ter = TER(references=[FILES["r1"], FILES["r2"]])
    systems = [(name, FILES[name]) for name in "ab"]
    _, table = PairedTest(systems, {"TER": ter}, None, test_type="bs", n_samples=50)()
    for row, expected in zip(result["systems"], table["TER"], strict=True):
        own = {"score": expected.score, "interval": expected.ci, "p_value": expected.p_value}
        assert row["scores"]["ter"] == pytest.approx(own, abs=1e-4)
    assert result["signatures"]["ter"] == str(ter.get_signature())


@pytest.mark.parametrize("flag, change", [("", str), ("--lowercase", str.lower)])
def test_wer_and_cer_equal_jiwers(flag, change):
    scores = evaluate(f"b -r r1 --metrics wer,cer {flag}")["systems"][0]["scores"]
    sides = [list(map(change, FILES[name])) for name in ("r1", "b")]
    assert scores["wer"]["score"] == pytest.approx(100 * jiwer.wer(*sides))
    assert scores["cer"]["score"] == pytest.approx(100 * jiwer.cer(*sides))


@pytest.mark.parametrize("name", ["ter", "wer"])
def test_tuning_lowers_an_error_rate(name):
    def rate(*flags):
        write("out", wumbr("rerank", "dev", *flags).lines)
        return evaluate(f"out -r dev.ref --metrics {name}")["systems"][0]["scores"][name]["score"]

    write_nbest("dev", 60)
    tuned = wumbr("tune", "dev", "--reference", "dev.ref", "--metric", name, "--output", "rule")
    assert f"(100-{name.upper()})" in tuned.stdout
    fit = json.loads(Path("rule").read_text())["fit"]
    assert fit["fallback"] is None and rate("--rule", "rule") < rate()
    reported = fit["scores"]["the rule, on all of the dev set"][name]
    assert reported == pytest.approx(100 - rate("--rule", "rule"), abs=0.005)
