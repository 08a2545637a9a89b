"""The result of MBR for one pool: the ranking, the winner and the confidence in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fairseq_wumbr.core.pool import Pool, mean_logprob
from fairseq_wumbr.core.rule import Rule

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, slots=True)
class Confidence:
    """Scores for selective prediction, on the utility's scale.

    `best` is the winner's expected utility and `mean` the mean utility of pairs within members:
    higher is safer. `disagreement` is the mean utility within members less that across members:
    lower is safer. It is None unless several members were compared with each other.
    `predicted` is the output's sentence score as a rule expects it, and None without a rule.
    """

    best: float
    mean: float
    disagreement: float | None = None
    predicted: float | None = None

    def mismatch(self, output: str) -> float:
        """About how many characters of `output` the references disagree with. Lower is safer.

        Unlike `best`, it grows with the length, as the number of errors that a person finds does.
        """
        return len(output) * (100 - self.best) / 100


@dataclass(frozen=True, slots=True)
class Word:
    """A word of the output. `confidence` is the share of the references that have it, 0 to 1.

    `alternative` is what the others most often have in its place: the empty string if they leave
    it out, and None if all agree. `risk` ranks words by how likely a person is to mark them as
    wrong. It runs from 0 to 1, but is not a probability.
    """

    text: str
    confidence: float
    alternative: str | None = None
    risk: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Span:
    """`output[start:end]` may be wrong. `risk` is the highest of its words'.

    If `missing` is set, the span is an omission, and `start` equals `end`: most references have
    words here that the output lacks. `missing` is an example, and `risk` is their share.
    """

    start: int
    end: int
    risk: float
    missing: str | None = None


@dataclass(frozen=True, slots=True)
class Decision:
    """`utilities[i]` is the expected utility of `pool.hypotheses[i]`.

    `ranking` points at the first copy of each distinct hypothesis, best first. `comparisons`
    counts pairs as the paper does, with duplicates, although each distinct pair is scored once.
    Under an approximation it counts the pairs that were scored.

    `features[name][i]` is set for the features that a rule or the settings name. With a `rule`,
    `scores[i]` is what it ranked by. `words` and `spans` are set if word confidence was asked for.
    `support[m]` is the output's mean utility against the references of member m.

    `matrix[i, j]`, if it was asked for, is the utility of hypothesis i against reference j, and
    NaN for a pair that the estimator does not compare.
    """

    pool: Pool
    utilities: tuple[float, ...]
    ranking: tuple[int, ...]
    confidence: Confidence
    comparisons: int
    scores: tuple[float, ...] | None = None
    features: Mapping[str, tuple[float, ...]] = field(default_factory=dict, compare=False)
    words: tuple[Word, ...] | None = None
    support: Mapping[int, float] = field(default_factory=dict, compare=False)
    matrix: "np.ndarray | None" = field(default=None, compare=False, repr=False)
    rule: Rule | None = field(default=None, compare=False, repr=False, kw_only=True)
    spans: tuple[Span, ...] | None = field(default=None, kw_only=True)

    @property
    def output(self) -> str:
        """The text of the winning hypothesis."""
        return self.pool.hypotheses[self.ranking[0]].text

    def confidence_score(self, name: str) -> float | None:
        """A score of `confidence`, or for `logprob` the output's log-probability."""
        if name == "mismatch":
            return self.confidence.mismatch(self.output)
        if name == "logprob":
            return mean_logprob(self.pool, self.output)
        value: float | None = getattr(self.confidence, name)
        return value


@dataclass(frozen=True, slots=True)
class Translation(Decision):
    """The decision that `Translator` and the hub interface return for one source.

    `abstained` is true if the threshold rejected it. `output` still holds the winner then, as it
    does in a pool file.
    """

    abstained: bool = False
