"""One call of `Translator.translate`: from sources, some of them bad, to a result for each."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from fairseq import utils

from fairseq_wumbr.core.decision import Translation
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import MAX_TEXT_CHARACTERS
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.generation.generator import Outcome
from fairseq_wumbr.plugin.generation import datasets
from fairseq_wumbr.plugin.generation.task_wrapper import TaskWrapper


class SourceError(WumbrError):
    """One source cannot be translated. `why` completes a sentence that starts with its name."""

    def __init__(self, place: int, why: str) -> None:
        super().__init__(place, why)
        self.why = why

    def __str__(self) -> str:
        return f"sources[{self.args[0]}] {self.why}"


@dataclass(frozen=True)
class BatchLimits:
    """`positions` is fairseq's limit for one sentence. The others are for a batch."""

    positions: Any
    tokens: int
    sentences: int | None


class Call:
    """`errors` holds, by their place in `sources`, the ones that cannot be translated.

    Sources that `are_raw_text` go into the pools as they are, with the words that the model lacks.
    """

    def __init__(
        self,
        task: TaskWrapper,
        limits: BatchLimits,
        sources: Sequence[Any],
        encode: Callable[[str], str],
        are_raw_text: bool,
    ) -> None:
        self._are_raw_text = are_raw_text
        self._decoder, self._limits, self._sources = task.decoder, limits, sources
        self.errors: dict[int, WumbrError] = {}
        self._places: list[int] = []  # of the data set's sentences
        tokens, lengths = [], []
        for place, source in enumerate(sources):
            try:
                own_tokens, length = _read(task, source, encode)
            except WumbrError as error:
                self._fail(place, str(error))
                continue
            self._places.append(place)
            tokens.append(own_tokens)
            lengths.append(length)

        self._indices = np.empty(0, dtype=np.int64)
        if self._places:
            self._dataset = dataset = task.build_dataset_for_inference(tokens, lengths)
            indices = datasets.ordered_indices(dataset)
            faults = datasets.too_large(dataset, indices, limits.tokens)
            faults |= datasets.too_long(dataset, indices, limits.positions)
            for index, why in faults.items():
                self._fail(self._places[index], why)
            self._indices = datasets.without(indices, faults)

    def translate(
        self, first_id: int, seed: int | None, return_errors: bool
    ) -> list[Translation | WumbrError]:
        """The sources are numbered from `first_id`."""
        results: dict[int, Translation | WumbrError] = {}
        waiting = self._batches(seed)
        while waiting:
            indices = waiting.pop(0)
            try:
                batch, outcomes = self._search(indices, first_id, seed)
            except WumbrError as error:
                if len(indices) > 1:  # one at a time, to learn which it was
                    waiting += np.split(indices, len(indices))
                    continue
                failure = self._fail(self._places[indices[0]], f"failed ({error})")
                if not return_errors:
                    raise failure from error
                continue
            faults = self._decoder.generator.cut_off(batch, outcomes)
            for row, each in enumerate(outcomes):
                place = each.decision.pool.id - first_id
                results[place] = each.translation()
                if why := faults.get(row):
                    failure = self._fail(place, why)
                    if not return_errors:
                        raise failure
        results |= self.errors
        return [results[place] for place in range(len(self._sources))]

    def _fail(self, place: int, why: str) -> WumbrError:
        self.errors[place] = SourceError(place, why)
        return self.errors[place]

    def _batches(self, seed: int | None) -> list[np.ndarray]:
        if not len(self._indices):
            return []
        dataset, limits, groups = self._dataset, self._limits, [self._indices]
        # --max-len-a follows a batch's longest source, and a speech encoder reads its padding.
        padding_counts = self._decoder.generator.plan.length_ratio or not self._decoder.reads_text
        if seed is not None and padding_counts:
            sizes = np.array([dataset.num_tokens(index) for index in self._indices])
            groups = [self._indices[sizes == size] for size in np.unique(sizes)]
        return [
            np.asarray(batch)
            for group in groups
            for batch in dataset.batch_by_size(group, limits.tokens, limits.sentences)
        ]

    def _search(
        self, indices: np.ndarray, first_id: int, seed: int | None
    ) -> tuple[Batch, list[Outcome]]:
        device = next(self._decoder.models[0].parameters()).device
        sample = datasets.collate(self._dataset, indices)
        places = [self._places[index] for index in sample["id"].tolist()]
        sample = utils.apply_to_sample(lambda tensor: tensor.to(device), sample)
        batch = self._decoder.batch(sample, torch.tensor(places) + first_id)
        if seed is not None:
            keys = [_key(self._sources[place]) for place in places]
            batch = replace(batch, keys=torch.tensor(keys, device=device))
        raw = [self._sources[place] for place in places] if self._are_raw_text else None
        return batch, self._decoder.generator.translate(batch, seed=seed, raw_sources=raw)


def _read(task: TaskWrapper, source: object, encode: Callable[[str], str]) -> tuple[Any, int]:
    """Its tokens and their number; for speech, its path and the number of frames."""
    if not isinstance(source, str):
        raise WumbrError(f"is of type {type(source).__name__}; give a string")
    if len(source) > MAX_TEXT_CHARACTERS:
        raise WumbrError(
            f"is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters; split or shorten it"
        )
    try:
        source.encode()
    except UnicodeError:
        raise WumbrError("holds half of a character (a lone surrogate); mend the text") from None
    try:
        tokens, lengths = task.get_interactive_tokens_and_lengths([source], encode)
    except (OSError, ValueError, RuntimeError, EOFError, WumbrError) as error:
        raise WumbrError(f"cannot be read by the task ({error}); mend it") from None
    return tokens[0], lengths[0]


def _key(text: str) -> int:
    """63 bits that are the same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1
