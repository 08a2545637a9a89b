"""How the neural utilities feed their encoders: each string once, in batches of like length."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from threading import Lock
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T")
E = TypeVar("E", bound=Sized)

# These bound memory. A CPU gains nothing from more, and loses time to padding.
BATCH_TOKENS = {"cpu": 512, "accelerator": 8192}
# The pools that are encoded together have about so many strings.
GROUP_TEXTS = 1024
CACHE_BYTES = 256 * 2**20


class EmbeddingCache(Generic[E]):
    """Remembers what `encode` gave for the latest strings, whichever pool they came from."""

    def __init__(self, encode: Callable[[list[str]], Iterable[tuple[str, E]]]):
        self._encode = encode
        self._held: OrderedDict[str, E] = OrderedDict()
        self._bytes = 0
        self._lock = Lock()  # threads may share a `Reranker`

    def get(self, texts: Iterable[str]) -> dict[str, E]:
        with self._lock:
            return self._get(texts)

    def _get(self, texts: Iterable[str]) -> dict[str, E]:
        wanted = dict.fromkeys(texts)
        if missing := [text for text in wanted if text not in self._held]:
            for text, embedding in self._encode(missing):
                self._held[text] = embedding
                self._bytes += embedding.nbytes
        for text in wanted:
            self._held.move_to_end(text)
        while self._bytes > CACHE_BYTES and len(self._held) > len(wanted):
            self._bytes -= self._held.popitem(last=False)[1].nbytes
        return {text: self._held[text] for text in wanted}


def stacked(embeddings: dict[str, Tensor], texts: Sequence[str]) -> Tensor:
    """[texts, D]"""
    return torch.stack([embeddings[text] for text in texts])


def in_groups(
    batch: Sequence[T], texts_of: Callable[[T], Iterable[str]]
) -> Iterator[tuple[list[T], list[str]]]:
    """Runs of `batch` with their distinct strings. Small pools thus fill batches together."""
    group: list[T] = []
    texts: dict[str, None] = {}
    for each in batch:
        group.append(each)
        texts.update(dict.fromkeys(texts_of(each)))
        if len(texts) >= GROUP_TEXTS:
            yield group, list(texts)
            group, texts = [], {}
    if group:
        yield group, list(texts)


def batches_by_length(
    lengths: Sequence[int], device: torch.device, times: int = 1
) -> Iterator[list[int]]:
    """Indices in batches of like length: of one, or within `times` × `BATCH_TOKENS` when padded."""
    budget = times * BATCH_TOKENS["cpu" if device.type == "cpu" else "accelerator"]
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
