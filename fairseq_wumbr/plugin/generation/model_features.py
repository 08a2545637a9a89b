"""The features that need the models: each candidate's probability under all the members."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search import Search, SearchResult
from fairseq_wumbr.decoding.token_averaging import average_probabilities
from fairseq_wumbr.mbr.feature_catalogue import (
    JOINT_FEATURES,
    MODEL_FEATURES,
    POOL_FEATURES,
    is_computed,
)
from fairseq_wumbr.mbr.settings import Settings


def model_feature_names(settings: Settings, searches: int) -> list[str]:
    """The features to compute while decoding. Refuses those that only a file could bring."""
    for name in settings.feature_names:
        if not (name in MODEL_FEATURES or is_computed(name)):
            rule = settings.fitted_rule
            asker = (
                settings.flag("features")
                if rule is None or name in settings.features
                else rule.origin
            )
            raise WumbrError(
                f"{asker} needs the feature {name}, which decoding does not give; it gives "
                f"{', '.join([*MODEL_FEATURES, *POOL_FEATURES])} and the utilities"
            )
    if searches > 1 and any(name in JOINT_FEATURES for name in settings.feature_names):
        return list(MODEL_FEATURES)  # one member's own score cannot be compared with another's
    return [name for name in settings.feature_names if name in MODEL_FEATURES]


class ModelFeatures:
    """Computes the `MODEL_FEATURES` in `names`, by forced scoring. `weights` weighs the groups.

    The first `forced_tokens` of each candidate score 0, as they do in the search.
    """

    def __init__(
        self,
        names: Sequence[str],
        scheduler: Scheduler,
        search: Search,
        weights: Sequence[float] | None,
        forced_tokens: int = 0,
    ) -> None:
        self._names, self._scheduler, self._search = names, scheduler, search
        self._weights, self._forced_tokens = weights, forced_tokens

    def of(
        self, batch: Batch, candidates: Sequence[Sequence[SearchResult]]
    ) -> list[list[dict[str, float]]]:
        """Each sentence's features by hypothesis, from its `candidates` by group."""
        targets, lengths = _padded(candidates, self._search.vocabulary.pad)
        forced = replace(batch, targets=targets.to(batch.source.device))
        features = []
        for by_group, own in zip(self._scheduler.score(forced, self._search), lengths, strict=True):
            # Averaged over the groups token by token, as `tok` would do.
            by_token = average_probabilities(torch.stack(by_group).double(), self._weights)
            logprobs = by_token.numpy()[: len(own), self._forced_tokens :].sum(1)
            columns = {
                "ensemble_logprob": logprobs,
                "ensemble_score": logprobs / own ** float(self._search.length_penalty),
            }
            rows = zip(*(columns[name].tolist() for name in self._names), strict=True)
            features.append([dict(zip(self._names, row, strict=True)) for row in rows])
        return features


def _padded(
    candidates: Sequence[Sequence[SearchResult]], pad: int
) -> tuple[torch.Tensor, list[np.ndarray]]:
    """All groups' hypotheses [B, N, T], and their lengths by sentence."""
    lengths = [np.concatenate([found.lengths for found in own]) for own in candidates]
    width = max(int(own.max(initial=1)) for own in lengths)
    targets = np.full((len(lengths), max(1, *map(len, lengths)), width), pad, dtype=np.int64)
    for sentence, own in enumerate(candidates):
        rows = (
            row[:n] for found in own for row, n in zip(found.tokens, found.lengths, strict=True)
        )
        for place, row in enumerate(rows):
            targets[sentence, place, : len(row)] = row
    return torch.from_numpy(targets), lengths
