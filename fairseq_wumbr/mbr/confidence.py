"""The paper's confidence scores, which follow from the expected utilities alone."""

import numpy as np

from fairseq_wumbr.core.decision import Confidence
from fairseq_wumbr.mbr.estimate import Estimate
from fairseq_wumbr.utilities.protocol import Matrix


def pool_confidence(estimate: Estimate, expected: Matrix, best: float) -> Confidence:
    """From e [candidates, members]. `best` is the winner's expected utility."""
    weights = estimate.weights
    # [a, b] is the mean utility of member a's hypotheses against member b's references.
    between = estimate.candidates.shares @ expected
    if not estimate.paired:
        return Confidence(best, float(between.mean(axis=0) @ weights))
    within = float(between.diagonal() @ weights)
    mean = float(weights @ between @ weights) if estimate.lone else within
    pairs = np.outer(weights, weights)
    np.fill_diagonal(pairs, 0)
    if not (estimate.all_pairs and pairs.any()):
        return Confidence(best, mean)
    across = float(np.vdot(between, pairs) / pairs.sum())
    return Confidence(best, mean, within - across)
