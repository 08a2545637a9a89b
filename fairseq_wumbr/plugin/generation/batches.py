"""Follows the batches that fairseq's commands ask for, to know each sentence's id and the end."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.decoding.engine import Batch


class Batches:
    """`fairseq-generate` reads one data set. `fairseq-interactive` makes one for each buffer of
    lines, numbers each from 0, and does not pass the numbers on.
    """

    def __init__(self) -> None:
        self._waiting: deque[np.ndarray] = deque()
        self._dataset: Any = ()
        self.first_id = 0

    def start(self, dataset: Any) -> None:
        self.first_id += len(self._dataset)
        self._dataset = dataset

    def expect(self, batches: Iterable[np.ndarray]) -> None:
        self._waiting = deque(batches)

    @property
    def done(self) -> bool:
        return not self._waiting

    def take(self, sample: dict[str, Any]) -> torch.Tensor:
        """The ids of the sentences in `sample`, which is the next batch."""
        indices = self._waiting.popleft()
        # Collating sorts a batch by length, so its indices are no longer in order.
        ids = sample["id"] if "id" in sample else self._collate(indices)["id"]
        return ids + self.first_id

    def peek(self, device: torch.device) -> Batch | None:
        if self.done:
            return None
        sample = self._collate(self._waiting[0])
        source = sample["net_input"]["src_tokens"]
        return Batch((sample["id"] + self.first_id).to(device), source.to(device))

    def _collate(self, indices: np.ndarray) -> dict[str, Any]:
        return self._dataset.collater([self._dataset[index] for index in indices])


def check_shard(shard: int, shards: int, sentences: int) -> None:
    if not 1 <= shards <= sentences:
        raise WumbrError(
            f"--num-shards must be between 1 and the {sentences} sentences, not {shards}"
        )
    if not 0 <= shard < shards:
        raise WumbrError(f"--shard-id must be between 0 and {shards - 1}, not {shard}")
