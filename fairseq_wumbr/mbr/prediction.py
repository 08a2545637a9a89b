"""A rule's confidence: the sentence score that it expects of its output."""

from collections.abc import Mapping, Sequence

from fairseq_wumbr.core.decision import Confidence, Word
from fairseq_wumbr.core.rule import Predictor


def prediction_signals(
    features: Mapping[str, float], confidence: Confidence, words: Sequence[Word]
) -> dict[str, float]:
    """What a predictor may weigh: the output's `features`, and each of `feature_names.SIGNALS`."""
    return {
        **features,
        "pool.best": confidence.best,
        "pool.mean": confidence.mean,
        "words.mean": sum(word.confidence for word in words) / max(len(words), 1),
    }


def predict(predictor: Predictor, signals: Mapping[str, float]) -> float:
    """On the metric's scale of 0 to 100."""
    total = sum(weight * signals[name] for name, weight in predictor.weights.items())
    return min(max(predictor.intercept + total, 0.0), 100.0)
