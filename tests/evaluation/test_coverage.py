from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_wumbr.evaluation.coverage import auroc, curves
from fairseq_wumbr.evaluation.metrics import Scores

values = st.lists(st.integers(0, 5), min_size=1, max_size=12)


def mean_of(sentences):
    statistics = np.stack([sentences, np.ones_like(sentences)], axis=1)
    return Scores("mean", "", statistics, sentences, lambda total: total[0] / total[1])


def test_curves_of_a_known_quality():
    quality = np.arange(1000.0) / 10
    result = curves({"backwards": -quality}, mean_of(quality))
    assert result["oracle"].at(50) == pytest.approx(74.95)
    assert result["backwards"].at(50) == pytest.approx(24.95)
    assert result["oracle"].area == pytest.approx(74.7)
    assert result["random"].area == pytest.approx(49.95, abs=0.3)
    assert [curve.at(100) for curve in result.values()] == pytest.approx([49.95] * 3)


def test_a_signal_that_always_ties_gains_nothing_from_a_sorted_test_set():
    quality = np.arange(1000.0)[::-1] / 10
    assert curves({"flat": np.zeros(1000)}, mean_of(quality))["flat"].area == pytest.approx(
        50, abs=3
    )


def test_the_lowest_coverage_keeps_one_sentence():
    assert curves({}, mean_of(np.array([1.0, 7.0, 4.0])))["oracle"].at(1) == 7


@given(values, values)
def test_auroc_counts_pairs(inside, outside):
    expected = np.mean([(a > b) + (a == b) / 2 for a, b in product(inside, outside)])
    assert auroc(np.array(inside), np.array(outside)) == pytest.approx(expected)
