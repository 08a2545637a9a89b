"""A fitted abstention threshold. See docs/abstain.md."""

from dataclasses import dataclass, field

from fairseq_wumbr.core.decision import Confidence
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.signature import differences

# Each score of `Confidence`, and the sign that makes a higher value the safer one.
SIGNS = {"best": 1, "mean": 1, "disagreement": -1}


@dataclass(frozen=True)
class Threshold:
    """Abstain when `score` is on the unsafe side of `value`: below, or above for `disagreement`.

    `signature` names the settings of the dev pool. `origin` is what messages call this threshold.
    """

    score: str
    value: float
    signature: str
    origin: str = field(default="the threshold", compare=False)

    def check(self, signature: str) -> None:
        """Refuse a run whose confidence scores are not comparable with the dev pool's."""
        if changed := differences(self.signature, signature):
            details = "; ".join(
                f"{key} was {then or 'not set'} and is now {now or 'not set'}"
                for key, (then, now) in changed.items()
            )
            raise WumbrError(
                f"{self.origin} was fitted under other settings ({details}); use those settings, "
                "or run `wumbr abstain fit` on a dev pool made with these"
            )

    def rejects(self, confidence: Confidence) -> bool:
        value: float | None = getattr(confidence, self.score)
        if value is None:
            raise WumbrError(
                f"{self.origin} cuts the {self.score} score, which needs hypotheses from several "
                "members in every pool; fit it with another --score"
            )
        return SIGNS[self.score] * value < SIGNS[self.score] * self.value
