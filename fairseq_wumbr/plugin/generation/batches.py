"""Cuts any task's data set into batches, leaving out the sentences that are too long."""

import logging
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from fairseq.data import LanguagePairDataset, RoundRobinZipDatasets, data_utils

from fairseq_wumbr.core.errors import WumbrError

logger = logging.getLogger(__name__)


class Batches:
    """Plans the batches of fairseq's commands, and keeps track of which one is next.

    `fairseq-generate` reads one data set. `fairseq-interactive` makes one for each buffer of lines,
    numbers each from 0, and does not pass the numbers on. So the sentences' ids come from here.

    `skipped` holds the ids of the sentences that were too long to translate.
    """

    def __init__(self, shard: int, shards: int) -> None:
        self._shard, self._shards = shard, shards
        self._waiting: deque[np.ndarray] = deque()
        self._dataset: Any = ()
        self._first_id = 0
        self._unanswered: set[int] = set()  # the data set's indices that are not translated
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
        """The batches of `dataset`. The options after `interactive` are fairseq's.

        An `interactive` line that is too long gets a batch of its own, so that fairseq prints it.
        """
        self._first_id += len(self._dataset)
        self._dataset = dataset
        indices = ordered_indices(dataset, seed)
        # Shards go by id, so they fit together whatever batch size each was run with.
        indices = indices[indices % self._shards == self._shard]
        long = too_long(dataset, indices, max_positions)
        indices = without(indices, long)
        faults = too_large(dataset, indices, max_tokens)
        indices = without(indices, faults)
        if faults and not interactive:
            raise WumbrError(f"line {min(faults) + 1} {faults[min(faults)]}")
        for index, why in sorted((faults | long).items()):
            skip_or_stop(self._first_id + index, why, ignore_invalid_inputs)
        if interactive:
            faults |= long
        self.skipped += [self._first_id + index for index in sorted(faults | long)]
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
        ids = sample["id"] if "id" in sample else collate(self._dataset, indices)["id"]
        return ids + self._first_id

    def peek(self) -> dict[str, Any] | None:
        """The next batch to search, with its ids."""
        if self.done or self._waiting[0][0] in self._unanswered:
            return None
        sample = collate(self._dataset, self._waiting[0])
        return {**sample, "id": sample["id"] + self._first_id}


def skip_or_stop(sentence: int, why: str, may_skip: bool) -> None:
    """Report a sentence that is too long to translate. `why` follows its name in the message."""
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


# Data sets


def single_pair(dataset: Any) -> Any:
    """`multilingual_translation` wraps its data in a set whose indices are not the ids."""
    if isinstance(dataset, RoundRobinZipDatasets) and dataset.eval_key is not None:
        return dataset.datasets[dataset.eval_key]
    return dataset


def inference_dataset(task: Any, *args: Any, **kwargs: Any) -> Any:
    """The task's `build_dataset_for_inference`, with sizes that count the tags which it adds."""
    dataset = single_pair(task.build_dataset_for_inference(*args, **kwargs))
    if isinstance(dataset, LanguagePairDataset) and dataset.tgt is None:
        dataset.src_sizes = np.array([len(dataset.src[i]) for i in range(len(dataset))])
    return dataset


def ordered_indices(dataset: Any, seed: int = 1) -> np.ndarray:
    """The sentences' indices, in the order in which fairseq batches them."""
    dataset.set_epoch(1)
    with data_utils.numpy_seed(seed):
        return np.asarray(dataset.ordered_indices(), dtype=np.int64)


def own_limit(max_positions: Any) -> Any:
    """`multilingual_translation` gives its limit by language pair, of which one is in use."""
    return min(max_positions.values()) if isinstance(max_positions, Mapping) else max_positions


def too_long(dataset: Any, indices: np.ndarray, max_positions: Any) -> dict[int, str]:
    """The sentences over the model's length limit, each with a message to follow its name."""
    max_positions = own_limit(max_positions)
    if max_positions is None:
        return {}
    _, left_out = dataset.filter_indices_by_size(indices, max_positions)
    why = (
        f"is longer than the limit of {max_positions} source and target tokens; split or shorten it"
    )
    return dict.fromkeys(map(int, left_out), why)


def too_large(dataset: Any, indices: np.ndarray, max_tokens: int | None) -> dict[int, str]:
    """The sentences that fit in no batch, each with a message to follow its name."""
    if max_tokens is None:
        return {}
    try:
        sizes = dataset.num_tokens_vec(indices)
    except NotImplementedError:
        sizes = np.array([dataset.num_tokens(index) for index in indices])
    why = f"has more tokens than --max-tokens {max_tokens}; raise that"
    return dict.fromkeys(indices[sizes > max_tokens].tolist(), why)


def without(indices: np.ndarray, left_out: Mapping[int, object]) -> np.ndarray:
    return indices[~np.isin(indices, list(left_out))]


def collate(dataset: Any, indices: np.ndarray) -> dict[str, Any]:
    return dataset.collater([dataset[index] for index in indices])
