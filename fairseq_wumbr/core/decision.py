"""What MBR says about one pool."""

from dataclasses import dataclass

from fairseq_wumbr.core.pool import Pool


@dataclass(frozen=True, slots=True)
class Confidence:
    """Scores for selective prediction, on the utility's scale.

    `best` is the winner's expected utility and `mean` the mean utility of pairs within members:
    higher is safer. `disagreement` is the mean utility within members less that across members:
    lower is safer. It is None unless several members were compared with each other.
    """

    best: float
    mean: float
    disagreement: float | None = None


@dataclass(frozen=True, slots=True)
class Decision:
    """`utilities[i]` is the expected utility of `pool.hypotheses[i]`.

    `ranking` points at the first copy of each distinct hypothesis, best first. `comparisons`
    counts pairs as the paper does, with duplicates, although each distinct pair is scored once.
    """

    pool: Pool
    utilities: tuple[float, ...]
    ranking: tuple[int, ...]
    confidence: Confidence
    comparisons: int

    @property
    def output(self) -> str:
        """The winner."""
        return self.pool.hypotheses[self.ranking[0]].text
