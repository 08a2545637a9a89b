import json
import sys

import pytest
from harness import run

from fairseq_wumbr.core.decision import Confidence, Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.core.threshold import Threshold
from fairseq_wumbr.formats.fitted_files import load_threshold, threshold_json
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.signature import build_signature


def signature(members=4, samples=20, decoding=(), **settings):
    facts = {"search": "sampling", "temperature": 1.0, "seed": 1, **dict(decoding)}
    return build_signature(Settings(**settings), members=members, samples=samples, provenance=facts)


def decision_with(confidence):
    return Decision(Pool(0, [Hypothesis("a", logprob=-3.0)]), (60,), (0,), confidence, 1)


THRESHOLD = Threshold("mean", 100 / 3, signature())


def test_the_file_round_trips_as_windows_saves_it(tmp_path):
    path = tmp_path / "t.json"
    path.write_text(
        threshold_json(THRESHOLD, {"coverage": 0.8}), encoding="utf-8-sig", newline="\r\n"
    )
    assert load_threshold(path) == THRESHOLD


@pytest.mark.parametrize(
    "score, value, rejected",
    [
        ("best", 60, False),
        ("best", 61, True),
        ("mean", 39, False),
        ("mean", 41, True),
        ("disagreement", 4, True),
        ("disagreement", 5, False),
        ("disagreement", 6, False),
        ("logprob", -3, False),
        ("logprob", -2, True),
    ],
)
def test_the_unsafe_side_is_rejected(score, value, rejected):
    assert Threshold(score, value, "").rejects(decision_with(Confidence(60, 40, 5))) == rejected


def test_a_score_that_the_run_lacks_is_an_error():
    with pytest.raises(WumbrError, match="several members"):
        Threshold("disagreement", 1, "").rejects(decision_with(Confidence(60, 40)))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"utility": "chrf"}, "utility was bleu and is now chrf; tok was 13a and is now not set"),
        ({"tokenize": "zh"}, "tok was 13a and is now zh"),
        ({"estimator": "blocks"}, "estimator was pooled and is now blocks"),
        ({"weighting": "model"}, "weighting was uniform and is now model"),
        ({"members": 2, "samples": 40}, "M was 4 and is now 2; N was 20 and is now 40"),
        ({"decoding": {"search": "beam"}}, "search was sampling and is now beam"),
        ({"decoding": {"temperature": 0.7}}, "temperature was 1 and is now 0.7"),
        ({"decoding": {"topk": 10}}, "topk was not set and is now 10"),
    ],
)
def test_other_settings_are_refused_by_name_but_another_seed_is_not(change, message):
    THRESHOLD.check(signature(decoding={"seed": 2}))
    with pytest.raises(WumbrError, match=rf"other settings \({message}\)"):
        THRESHOLD.check(signature(**change))


def edited(**fields):
    return json.dumps({**json.loads(threshold_json(THRESHOLD, {})), **fields})


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "line 1: not a threshold file"),
        (threshold_json(THRESHOLD, {})[:40], "line 4: not a threshold file"),
        ('{"id": 0}\n{"id": 1}\n', "line 2: not a threshold file"),
        ("[" * 10_000, "not a threshold file"),
        ("0.5", 'no "version"'),
        (edited(version=2), "version 2 is newer"),
        (edited(score=["mean"]), '"score" must be'),
        (edited(threshold=float("nan")), '"threshold" must be'),
        (edited(threshold="1"), '"threshold" must be'),
        (edited(signature=None), '"signature" must be'),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    path = tmp_path / "t.json"
    path.write_text(text)
    with pytest.raises(WumbrError, match=f"^{path}.*{message}"):
        load_threshold(path)


def test_it_imports_neither_torch_nor_fairseq():
    code = (
        "import sys, fairseq_wumbr.formats.fitted_files\n"
        "print({'torch', 'fairseq'} & set(sys.modules))"
    )
    assert run(sys.executable, "-c", code).stdout == "set()\n"
