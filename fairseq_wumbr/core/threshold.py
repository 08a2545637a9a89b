"""Selective prediction: which confidence score to use, and a threshold on it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from fairseq_wumbr.core.decision import Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.core.signature import describe, differences, parse_signature

# Each score of `Decision.confidence_score`, and the sign that makes a higher value the safer one.
SIGNS = {"best": 1, "mean": 1, "disagreement": -1, "predicted": 1, "logprob": 1, "mismatch": -1}
# What a pool needs in order to have each optional score, for error messages.
NEEDS = {
    "disagreement": "several members in every pool, and the pooled estimator",
    "predicted": "a pool that a rule decided",
    "logprob": "the log-probability of every output",
    "mismatch": "one hypothesis from each of several systems, compared by BLEU or chrF",
}


def has_mismatch(signature: str) -> bool:
    """Whether a pool is of the kind on which the `mismatch` score was measured."""
    fields = parse_signature(signature)
    is_combination = fields.get("N") == "1" and fields.get("M") != "1" and "refs" not in fields
    return is_combination and fields.get("utility") in ("bleu", "chrf", "chrf++")


def best_signal(signature: str, available: Collection[str], agreement: str) -> str:
    """Choose the `available` confidence score that best tells good outputs from bad ones.

    `agreement` names the score to use where the hypotheses' agreement can be trusted. Those of a
    beam agree with each other even when they are wrong, so when a beam is compared with itself, the
    log-probability is the better score.
    """
    if "predicted" in available:
        return "predicted"
    fields = parse_signature(signature)
    beam_against_itself = fields.get("search") == "beam" and "refs" not in fields
    if beam_against_itself or fields.get("utility") == "none":
        return "logprob" if "logprob" in available else "best"
    return agreement


def shown_score(decision: Decision, signature: str) -> str:
    """The name of the score to show beside each output, chosen from a job's first decision."""
    available = [name for name in SIGNS if decision.confidence_score(name) is not None]
    return best_signal(signature, available, agreement="best")


def required_score(decision: Decision, name: str) -> float:
    value = decision.confidence_score(name)
    if value is None:
        raise WumbrError(
            f"sentence {decision.pool.id} lacks the {name} score that the first sentence has; use "
            "the records of one run"
        )
    return value


@dataclass(frozen=True)
class Threshold:
    """Abstain when `score` is on the unsafe side of `value`, which `SIGNS` tells.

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

    def rejects(self, decision: Decision) -> bool:
        value = decision.confidence_score(self.score)
        if value is None:
            raise WumbrError(
                f"{self.origin} cuts the {self.score} score, which needs {NEEDS[self.score]}; fit "
                "it with another --score"
            )
        return SIGNS[self.score] * value < SIGNS[self.score] * self.value
