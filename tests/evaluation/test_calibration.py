import math
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.thresholds import (
    DevConfidence,
    cut_for_coverage,
    cut_for_quality,
    log_evidence,
)

LEVEL = 0.9
TRIALS = 300


@given(st.integers(1, 300), st.integers(1, 99))
def test_a_coverage_keeps_the_top_share_rounded_up(size, percent):
    confidence = np.random.default_rng(size).permutation(size).astype(float)
    kept = confidence >= cut_for_coverage(confidence, percent / 100)
    assert kept.sum() == -(-percent * size // 100)


def test_values_equal_up_to_rounding_are_kept_together():
    confidence = np.array([100.00000000000004, 100.0, 99.99999999999999, 50.0])
    assert (confidence >= cut_for_coverage(confidence, 0.25)).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    "confidence",
    [np.arange(100) * 1e-7, np.append(np.arange(99) * 1e-7, 50), 0.5 + np.arange(100) * 1e-6],
    ids=["tiny", "tiny but one", "dense"],
)
def test_cuts_do_not_depend_on_the_scale(confidence):
    assert (confidence >= cut_for_coverage(confidence, 0.5)).sum() == 50
    quality = np.where(np.arange(100) < 50, 0.0, 100.0)
    plain = np.arange(100.0)
    kept = plain >= cut_for_quality(plain, quality, 60, LEVEL)
    assert ((confidence >= cut_for_quality(confidence, quality, 60, LEVEL)) == kept).all()


@pytest.mark.parametrize("value", [0.0, 1e-9, 100.0])
def test_a_quality_can_be_shown_when_all_confidences_tie(value):
    confidence, quality = np.full(200, value), np.full(200, 80.0)
    assert cut_for_quality(confidence, quality, 50, LEVEL) == pytest.approx(value, abs=1e-3)
    assert cut_for_quality(confidence, quality, 50, LEVEL) <= value
    assert cut_for_quality(confidence, quality, 81, LEVEL) is None


@pytest.mark.parametrize("size, minimum", [(1, 50), (10, 5), (60, 30), (200, 95)])
def test_evidence_has_an_expectation_of_one_at_the_minimum(size, minimum):
    """Exactly, over all outcomes of scores that are 0 or 100: the widest that they can spread."""
    p = minimum / 100
    expectation = sum(
        math.comb(size, k)
        * p**k
        * (1 - p) ** (size - k)
        * math.exp(log_evidence(100.0 * (np.arange(size) < k), minimum, 6))
        for k in range(size + 1)
    )
    assert expectation == pytest.approx(1)


# Confidence is uniform on [0, 100]. Each world gives the mean quality at a confidence.
WORLDS = {
    "rising": lambda c: 20 + 0.5 * c,
    "no signal, just short of the minimum": lambda c: np.full_like(c, 49.9, dtype=float),
    "the most confident are copies of the source": lambda c: np.where(c > 90, 5, 30 + 0.4 * c),
    "ties": lambda c: 20 + 12 * (c // 25) + 5,
    "all tie, just short of the minimum": lambda c: np.full_like(c, 49.9, dtype=float),
}


def simulate(world, fit, size=500):
    """The share of dev sets whose cut falls short of a mean of 50, and the coverages."""
    rng = np.random.default_rng(1)
    grid = np.linspace(0, 100, 4000, endpoint=False)
    steps = {"ties": 25, "all tie, just short of the minimum": 100}
    seen = (lambda c: c // steps[world] * steps[world]) if world in steps else (lambda c: c)
    short, coverages = 0, []
    for _ in range(TRIALS):
        confidence = rng.uniform(0, 100, size)
        mean = WORLDS[world](confidence) / 100
        cut = fit(seen(confidence), 100 * rng.beta(4 * mean, 4 * (1 - mean)))
        answered = grid[seen(grid) >= cut] if cut is not None else grid[:0]
        short += len(answered) > 0 and WORLDS[world](answered).mean() < 50
        coverages.append(len(answered) / len(grid))
    return short / TRIALS, np.array(coverages)


def ours(confidence, quality):
    return cut_for_quality(confidence, quality, 50, LEVEL)


def uncorrected(confidence, quality):
    """The lowest cut whose own one-sided 90% normal interval clears the minimum."""
    for cut in np.quantile(confidence, np.arange(20) / 20):
        kept = quality[confidence >= cut]
        if kept.mean() - 1.2816 * kept.std(ddof=1) / math.sqrt(len(kept)) > 50:
            return cut
    return None


@pytest.mark.parametrize("world", WORLDS)
def test_a_fitted_cut_rarely_falls_short(world):
    assert simulate(world, ours)[0] <= 1 - LEVEL


def test_the_simulation_catches_a_test_that_ignores_the_choice_among_cuts():
    assert simulate("no signal, just short of the minimum", uncorrected)[0] > 2 * (1 - LEVEL)


def test_the_guarantee_still_answers_most_of_what_it_could():
    # With the truth known, a cut at 20 would do: a coverage of 80%.
    assert simulate("rising", ours)[1].mean() > 0.5
    assert simulate("rising", ours, size=3000)[1].mean() > 0.68


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_tiny_dev_set_shows_nothing(size):
    assert cut_for_quality(np.arange(float(size)), np.full(size, 100.0), 50, 0.95) is None


def test_given_scores_with_a_long_tail_rarely_fall_short():
    """Their lowest value is not known beforehand, so the dev set's own stands in for it."""
    rng, passed = np.random.default_rng(0), []
    for minimum in (-4.99, -8):  # the true mean is -5 at every confidence
        cuts = 0
        for _ in range(100):
            dev = DevConfidence("predicted", "", rng.random(500))
            with suppress(WumbrError):
                dev.fit_given_quality(
                    -rng.exponential(25, 500) * (rng.random(500) < 0.2), minimum, LEVEL
                )
                cuts += 1
        passed.append(cuts / 100)
    assert passed[0] <= 1 - LEVEL < passed[1]
