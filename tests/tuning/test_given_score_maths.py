"""The arithmetic of fitting to given scores and spans, against scikit-learn and NumPy."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.rule import Rule, value_at
from fairseq_wumbr.formats.fitted_files import parse_rule, rule_fields
from fairseq_wumbr.formats.labels import parse_score, parse_spans
from fairseq_wumbr.formats.schema import FieldError
from fairseq_wumbr.tuning.candidates import Candidates
from fairseq_wumbr.tuning.corpus_metrics import mean
from fairseq_wumbr.tuning.cross_validation import gains
from fairseq_wumbr.tuning.predictor import fit_score_predictor
from fairseq_wumbr.tuning.span_threshold import THRESHOLDS, best_threshold
from fairseq_wumbr.tuning.weights import Goal

NUMBER = st.floats(-1e6, 1e6)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("start"), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.integers(-50, 50), NUMBER, min_size=1, max_size=6), st.floats(-60, 60))
def test_a_curve_interpolates_as_numpy_does(points, x):
    curve = tuple(sorted(points.items()))
    assert value_at(curve, x) == pytest.approx(np.interp(x, *zip(*curve, strict=True)), abs=1e-6)


@given(st.lists(st.tuples(NUMBER, NUMBER), min_size=1, max_size=40), NUMBER)
def test_a_prediction_stays_within_the_scores_and_survives_its_file(rows, unseen):
    values, scores = np.array(rows).T
    predictor = fit_score_predictor({"a": values}, scores, 1)
    slack = 1e-5 * np.abs(scores).max()
    assert scores.min() - slack <= predictor.predict({"a": unseen}) <= scores.max() + slack
    assert np.all(np.diff([y for _, y in predictor.calibration]) >= -slack)
    stored = json.loads(json.dumps(rule_fields(Rule({"a": 1}, predictor, {}, ""))))
    assert parse_rule(stored, "rule").predictor == predictor


def test_a_long_tail_is_predicted_in_order_and_at_its_mean():
    random = np.random.RandomState(0)
    values = random.normal(size=3000)
    scores = -np.exp(values + 0.3 * random.normal(size=3000))
    predictor = fit_score_predictor({"a": values**3}, scores, 1)
    predicted = np.array([predictor.predict({"a": value**3}) for value in np.sort(values)])
    assert np.all(np.diff(predicted) < 0)
    assert predicted.mean() == pytest.approx(scores.mean(), rel=0.1)


@pytest.mark.parametrize("curve", [[], [[1, 0], [1, 1]], [[0]], [[0, "x"]]])
def test_a_broken_curve_is_refused(curve):
    predictor = fit_score_predictor({"a": np.arange(9.0)}, np.arange(9.0), 1)
    stored = json.loads(json.dumps(rule_fields(Rule({"a": 1}, predictor, {}, ""))))
    stored["confidence"]["percentiles"]["a"] = curve
    with pytest.raises(FieldError, match="the curve of a must be"):
        parse_rule(stored, "rule")


@given(st.lists(st.integers(0, 7), min_size=2, max_size=40))
def test_no_fold_splits_a_document(names):
    documents = np.unique(names, return_inverse=True)[1]
    folds = list(Candidates(np.ones(len(names), int), {}, {}, documents).folds())
    assert 2 <= len(folds) <= 5 and np.all(np.sum(folds, axis=0) == 1)
    if documents.any():
        assert all(not set(documents[fold]) & set(documents[~fold]) for fold in folds)


def test_an_interval_is_wider_where_a_documents_sentences_go_together():
    documents = np.repeat(np.arange(30), 16)
    leads = np.random.RandomState(0).normal(size=30)[documents]
    scores = np.column_stack([leads, np.zeros(480)]).ravel()
    statistics = {"scores": np.column_stack([scores, np.ones(960)])}
    goal, firsts = Goal({"scores": 1}, {"scores": mean}, None), np.arange(0, 960, 2)
    for named, size in ((documents, 30), (None, 480)):
        dev = Candidates(np.full(480, 2), {}, statistics, named)
        gain = gains(dev, firsts, firsts + 1, goal)["scores"]
        assert gain.high - gain.low == pytest.approx(2 * 1.96 * leads.std() / size**0.5, rel=0.15)


def test_the_span_threshold_has_the_best_f1():
    random = np.random.RandomState(0)
    risk = random.random_sample(300)
    is_error = random.random_sample(300) < risk**3
    best = max(f1_score(is_error, risk >= threshold) for threshold in THRESHOLDS)
    assert f1_score(is_error, risk >= best_threshold(risk, is_error)) == best


@given(JSON, st.booleans())
def test_any_label_is_read_or_refused_with_its_place(value, as_text):
    value = json.dumps(value) if as_text else value
    try:
        score = parse_score(value, "here")
        assert score is None or score == float(value)
    except WumbrError as error:
        assert str(error).startswith("here: expected one score")
    try:
        assert all(0 <= start <= end for start, end in parse_spans(value, "here") or ())
    except WumbrError as error:
        assert str(error).startswith("here: expected a JSON list")
