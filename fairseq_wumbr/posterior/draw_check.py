"""Whether draws predict held-out text better than the mean does, judged by token scores."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fairseq_wumbr.core.table import format_table

BINS = 15
TEMPERATURES = (0.1, 0.25, 0.5, 1.0, 2.0)
# The reference is the top token if their log-probabilities differ by no more than rounding.
ROUNDING = 1e-4


@dataclass(frozen=True)
class TokenScores:
    """Each is [tokens]. Probabilities are natural logs, given the reference's earlier tokens."""

    sentence: np.ndarray  # numbered from 0
    reference: np.ndarray  # the probability of the reference's token
    top: np.ndarray  # that of the most probable token


@dataclass(frozen=True)
class Fit:
    """Temperature 0 is the mean. `loss` is in bits a token, as fairseq prints it."""

    temperature: float
    loss: float
    change: float  # from the mean's loss
    margin: float  # half the width of the change's 95% interval
    calibration_error: float
    confidence: float  # the top token's mean probability
    accuracy: float  # how often the top token is the reference's


@dataclass(frozen=True)
class DrawCheck:
    """The first row is the mean's. Each other one is of the average of `draws` draws."""

    rows: tuple[Fit, ...]
    draws: int
    sentences: int
    tokens: int

    @property
    def best_temperature(self) -> float | None:
        """Of those whose loss is significantly below the mean's. None says to use the mean."""
        better = [row for row in self.rows[1:] if row.change + row.margin < 0]
        return min(better, key=lambda row: row.loss).temperature if better else None

    def to_record(self) -> dict[str, Any]:
        return asdict(self) | {"best_temperature": self.best_temperature}

    def to_table(self) -> str:
        heading = (
            f"{self.sentences:,} sentences, {self.tokens:,} target tokens; loss in bits a token"
        )
        cells = [["", "loss", "change ± 95%", "calibration error", "confidence", "accuracy"]]
        for row in self.rows:
            label, change = "the mean", ""
            if row.temperature:
                label = f"{self.draws} draws, T = {row.temperature:g}"
                change = f"{row.change:+.4f} ± {row.margin:.4f}"
            shares = row.calibration_error, row.confidence, row.accuracy
            cells.append([label, f"{row.loss:.4f}", change, *(f"{share:.2%}" for share in shares)])
        return "\n\n".join([heading, format_table(cells), self._verdict()])

    def _verdict(self) -> str:
        best = self.best_temperature
        if best is None:
            return "Use the mean (--posterior-samples 0): no draws lower its loss significantly."
        verdict = (
            f"Draws lower the loss most with --posterior-samples {self.draws}"
            f" --posterior-temperature {best:g}.\nTranslations need not improve with the loss:"
            " compare them with the mean's on a dev set."
        )
        if best == max(row.temperature for row in self.rows):
            verdict += "\nNo higher temperature was tried; add one to --temperatures."
        return verdict


def compare_scores(
    mean: TokenScores, by_temperature: Mapping[float, TokenScores], draws: int
) -> DrawCheck:
    """All scores are of the same tokens in the same order, from two sentences or more."""
    lengths = np.bincount(mean.sentence)
    rows = []
    for temperature, scores in {0.0: mean, **by_temperature}.items():
        bits = np.bincount(mean.sentence, mean.reference - scores.reference) / math.log(2)
        change, margin = ratio_with_margin(bits, lengths)
        confidence, correct = np.exp(scores.top), scores.reference >= scores.top - ROUNDING
        fit = Fit(
            temperature=temperature,
            loss=float(-scores.reference.mean() / math.log(2)),
            change=change,
            margin=margin,
            calibration_error=calibration_error(confidence, correct),
            confidence=float(confidence.mean()),
            accuracy=float(correct.mean()),
        )
        rows.append(fit)
    return DrawCheck(tuple(rows), draws, len(lengths), int(lengths.sum()))


def ratio_with_margin(sums: np.ndarray, lengths: np.ndarray) -> tuple[float, float]:
    """Σ sums / Σ lengths, and 1.96 standard errors of it with sentences as the sampled units."""
    ratio = sums.sum() / lengths.sum()
    error = (sums - ratio * lengths).std(ddof=1) * math.sqrt(len(sums)) / lengths.sum()
    return float(ratio), float(1.96 * error)


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, within BINS equal ranges of confidence."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(bins))
