"""A fitted abstention threshold. See docs/abstain.md."""

from dataclasses import dataclass, field

from fairseq_wumbr.core.checkpoint_id import CheckpointId
from fairseq_wumbr.core.decision import Confidence
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.signature import describe, differences

# Each score of `Confidence`, and the sign that makes a higher value the safer one.
SIGNS = {"best": 1, "mean": 1, "disagreement": -1, "predicted": 1}


@dataclass(frozen=True)
class Threshold:
    """Abstain when `score` is on the unsafe side of `value`: below, or above for `disagreement`.

    `signature` and `checkpoints` are the dev pool's. `origin` is what messages call this threshold.
    """

    score: str
    value: float
    signature: str
    checkpoints: tuple[CheckpointId, ...] = ()
    origin: str = field(default="the threshold", compare=False)

    def check(self, signature: str) -> None:
        """Refuse a run whose confidence scores are not comparable with the dev pool's."""
        if changed := differences(self.signature, signature):
            raise WumbrError(
                f"{self.origin} was fitted under other settings ({describe(changed)}); use those "
                "settings, or run `wumbr abstain fit` on a dev pool made with these"
            )

    def rejects(self, confidence: Confidence) -> bool:
        value: float | None = getattr(confidence, self.score)
        if value is None:
            needs = "hypotheses from several members in every pool"
            if self.score == "predicted":
                needs = "a rule"
            raise WumbrError(
                f"{self.origin} cuts the {self.score} score, which needs {needs}; fit it with "
                "another --score"
            )
        return SIGNS[self.score] * value < SIGNS[self.score] * self.value
