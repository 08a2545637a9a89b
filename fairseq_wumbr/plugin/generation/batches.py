"""Makes the batches of fairseq's commands, and follows them to know each id and the end."""

import logging
from collections import deque
from typing import Any

import numpy as np
import torch

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.generation import datasets

logger = logging.getLogger(__name__)


class Batches:
    """`fairseq-generate` reads one data set. `fairseq-interactive` makes one for each buffer of
    lines, numbers each from 0, and does not pass the numbers on.

    `skipped` holds the ids of the sentences that were too long to translate.
    """

    def __init__(self, shard: int, shards: int) -> None:
        self._shard, self._shards = shard, shards
        self._waiting: deque[np.ndarray] = deque()
        self._dataset: Any = ()
        self._first_id = 0
        self._unanswered: set[int] = set()  # of the data set's indices
        self.skipped: list[int] = []

    def plan(
        self,
        dataset: Any,
        *,
        interactive: bool,
        max_tokens: int | None = None,
        max_sentences: int | None = None,
        max_positions: Any = None,
        ignore_invalid_inputs: bool = False,
        required_batch_size_multiple: int = 1,
        seed: int = 1,
    ) -> list[np.ndarray]:
        """The batches of `dataset`. But for `interactive`, the options are fairseq's.

        An `interactive` line that is too long gets a batch of its own, so that fairseq prints it.
        """
        self._first_id += len(self._dataset)
        self._dataset = dataset
        indices = datasets.ordered_indices(dataset, seed)
        # Shards go by id, so they fit together whatever batch size each was run with.
        indices = indices[indices % self._shards == self._shard]
        too_long = datasets.too_long(dataset, indices, max_positions)
        indices = datasets.without(indices, too_long)
        faults = datasets.too_large(dataset, indices, max_tokens)
        indices = datasets.without(indices, faults)
        if faults and not interactive:
            raise WumbrError(f"line {min(faults) + 1} {faults[min(faults)]}")
        for index, why in sorted((faults | too_long).items()):
            skip_or_stop(self._first_id + index, why, ignore_invalid_inputs)
        if interactive:
            faults |= too_long
        self.skipped += [self._first_id + index for index in sorted(faults | too_long)]
        self._unanswered = set(faults)

        batches = []
        if len(indices):
            batches = dataset.batch_by_size(
                indices, max_tokens, max_sentences, required_batch_size_multiple
            )
        self._waiting = deque([*batches, *(np.array([index]) for index in faults)])
        return list(self._waiting)

    @property
    def done(self) -> bool:
        return not self._waiting

    def take(self, sample: dict[str, Any]) -> torch.Tensor | None:
        """The ids in `sample`, which is the next batch, or None for a line that is too long."""
        indices = self._waiting.popleft()
        if indices[0] in self._unanswered:
            return None
        # Collating sorts a batch by length, so its indices are no longer in order.
        ids = sample["id"] if "id" in sample else datasets.collate(self._dataset, indices)["id"]
        return ids + self._first_id

    def peek(self) -> dict[str, Any] | None:
        """The next batch to search, with its ids."""
        if self.done or self._waiting[0][0] in self._unanswered:
            return None
        sample = datasets.collate(self._dataset, self._waiting[0])
        return {**sample, "id": sample["id"] + self._first_id}


def skip_or_stop(sentence: int, why: str, may_skip: bool) -> None:
    """For a sentence that is too long to translate. `why` is the end of a message."""
    if not may_skip:
        raise WumbrError(
            f"line {sentence + 1} {why}, or give --skip-invalid-size-inputs-valid-test to leave it"
            " untranslated"
        )
    logger.warning("skipping line %d, which %s", sentence + 1, why)


def check_shard(shard: int, shards: int, sentences: int) -> None:
    if not 1 <= shards <= sentences:
        raise WumbrError(
            f"--num-shards must be between 1 and the {sentences} sentences, not {shards}"
        )
    if not 0 <= shard < shards:
        raise WumbrError(f"--shard-id must be between 0 and {shards - 1}, not {shard}")
