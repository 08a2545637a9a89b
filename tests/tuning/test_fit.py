"""The arithmetic of tuning, against sacreBLEU, SciPy, scikit-learn and a full search."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rule_rig import noisy_lists
from sacrebleu.metrics import BLEU, CHRF
from scipy.stats import spearmanr
from sklearn.linear_model import Ridge

from fairseq_wumbr.evaluation.metrics import spearman
from fairseq_wumbr.tuning.candidates import Candidates
from fairseq_wumbr.tuning.corpus_metrics import corpus_metric
from fairseq_wumbr.tuning.cross_validation import held_out_winners
from fairseq_wumbr.tuning.predictor import RIDGE, fit_predictor
from fairseq_wumbr.tuning.weights import Goal, fit_weights
from fairseq_wumbr.utilities.catalogue import BuildOptions
from fairseq_wumbr.utilities.protocol import Comparison

ORACLES = {
    "bleu": (BLEU(), BLEU(effective_order=True)),
    "chrf": (CHRF(), CHRF()),
    "chrf++": (CHRF(word_order=2), CHRF(word_order=2)),
}
TEXT = st.lists(st.sampled_from(["a", "b", "cat", "."]), max_size=8).map(" ".join)


@pytest.mark.parametrize("name", ORACLES)
@given(pairs=st.lists(st.tuples(TEXT, TEXT.filter(bool)), min_size=1, max_size=4))
def test_scores_equal_sacrebleu(name, pairs):
    metric, (corpus, sentence) = corpus_metric(name, BuildOptions()), ORACLES[name]
    rows = np.concatenate(metric.statistics([Comparison([h], [r]) for h, r in pairs]))
    outputs, references = zip(*pairs, strict=True)
    assert metric.corpus(rows.sum(0)) == pytest.approx(
        corpus.corpus_score(outputs, [references]).score
    )
    expected = [sentence.sentence_score(h, [r]).score for h, r in pairs]
    assert metric.sentence(rows) == pytest.approx(expected)


def two_noisy_features(sentences):
    metric, lists = corpus_metric("bleu", BuildOptions()), list(noisy_lists(sentences, 0))
    rows = metric.statistics([Comparison([t for t, _ in copies], [r]) for r, copies in lists])
    errors = np.array([errors for _, copies in lists for _, errors in copies], float)
    noise = np.random.RandomState(0).normal(size=(2, len(errors)))
    features = {"a": -errors + 2 * noise[0], "b": 1e6 * (errors + 3 * noise[1])}
    dev = Candidates(np.full(sentences, 6), features, {"bleu": np.concatenate(rows)})
    return dev, Goal({"bleu": 1}, {"bleu": metric.corpus}, None)


def test_the_ascent_comes_close_to_the_best_direction():
    dev, goal = two_noisy_features(1000)

    def score(weights):
        return goal.value({"bleu": dev.statistics["bleu"][dev.winners(weights)].sum(0)})

    angles = np.linspace(0, 2 * np.pi, 200)
    best = max(score({"a": np.cos(angle), "b": 1e-6 * np.sin(angle)}) for angle in angles)
    assert score(fit_weights(dev, ["a", "b"], goal)) > best - 0.4 > score({"a": 1})


def test_no_sentence_is_chosen_by_weights_that_saw_it():
    dev = Candidates(np.full(10, 2), {"row": np.arange(20.0)}, {})
    # These weights take the second row of a sentence only if they were fitted without sentence 0.
    rows = held_out_winners(dev, lambda part: {"row": 1 if part.features["row"][0] else -1})
    assert rows.tolist() == [1, 3, 4, 6, 8, 10, 12, 14, 16, 18]


def test_the_predictor_is_ridge_regression():
    columns = np.random.RandomState(0).normal(size=(50, 3)) * [1, 100, 1] + 5
    scores = 50 + 3 * columns[:, 0] + columns[:, 2]
    features = {"a": columns[:, 0], "b": columns[:, 1], "constant": np.ones(50)}
    predictor = fit_predictor("chrf", features, scores)
    standard = columns[:, :2] / columns[:, :2].std(0)
    ours = [predictor.predict({"a": a, "b": b}) for a, b, _ in columns]
    assert ours == pytest.approx(Ridge(RIDGE).fit(standard, scores).predict(standard))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=12))
def test_spearman_with_ties(pairs):
    first, second = np.array([(0, 1), (1, 0), *pairs], float).T
    assert spearman(first, second) == pytest.approx(spearmanr(first, second)[0], abs=1e-9)
