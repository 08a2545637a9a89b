"""Prepares any task's data set for decoding: one language pair, and nothing that is too long."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from fairseq.data import LanguagePairDataset, RoundRobinZipDatasets, data_utils


def single_pair(dataset: Any) -> Any:
    """`multilingual_translation` wraps its data in a set whose indices are not the ids."""
    if isinstance(dataset, RoundRobinZipDatasets) and dataset.eval_key is not None:
        return dataset.datasets[dataset.eval_key]
    return dataset


def inference_dataset(task: Any, *args: Any, **kwargs: Any) -> Any:
    """The task's `build_dataset_for_inference`, whose sizes may not count the tags that it adds."""
    dataset = single_pair(task.build_dataset_for_inference(*args, **kwargs))
    if isinstance(dataset, LanguagePairDataset) and dataset.tgt is None:
        dataset.src_sizes = np.array([len(dataset.src[i]) for i in range(len(dataset))])
    return dataset


def ordered_indices(dataset: Any, seed: int = 1) -> np.ndarray:
    """In the order in which fairseq batches them."""
    dataset.set_epoch(1)
    with data_utils.numpy_seed(seed):
        return np.asarray(dataset.ordered_indices(), dtype=np.int64)


def own_limit(max_positions: Any) -> Any:
    """`multilingual_translation` gives its limit by language pair, of which one is in use."""
    return min(max_positions.values()) if isinstance(max_positions, Mapping) else max_positions


def too_long(dataset: Any, indices: np.ndarray, max_positions: Any) -> dict[int, str]:
    """The sentences that the model has no positions for, each with the end of a message."""
    max_positions = own_limit(max_positions)
    if max_positions is None:
        return {}
    _, left_out = dataset.filter_indices_by_size(indices, max_positions)
    why = (
        f"is longer than the limit of {max_positions} source and target tokens; split or shorten it"
    )
    return dict.fromkeys(map(int, left_out), why)


def too_large(dataset: Any, indices: np.ndarray, max_tokens: int | None) -> dict[int, str]:
    """The sentences that fit in no batch, each with the end of a message."""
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
