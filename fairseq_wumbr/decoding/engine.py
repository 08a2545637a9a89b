"""What the scheduler asks of an engine, which is our fast decoder or fairseq's generator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from fairseq_wumbr.decoding.search import Search, SearchResult


@dataclass(frozen=True)
class Batch:
    """The sentences to search for, with all that a task says about their search."""

    ids: Tensor
    #: Padded tokens [B, S], or speech [B, S, ...].
    source: Tensor
    #: Padded tokens [B, P] with which each sentence's hypotheses must begin.
    prefix: Tensor | None = None
    #: fairseq's lexical constraints.
    constraints: Tensor | None = None
    #: Padded hypotheses [B, N, T] for forced scoring, each with its prefix and its end token.
    targets: Tensor | None = None
    #: The token that the decoder reads first, if it is not the end token.
    start: int | None = None
    #: The batch as the task collated it.
    sample: Mapping[str, Any] | None = None
    #: Numbers [B] that fix each sentence's samples, in place of its id.
    keys: Tensor | None = None
    #: If this is a chunk, the batch that it was taken from.
    whole: "Batch | None" = None

    def __getitem__(self, sentences: list[int]) -> "Batch":
        parts = _select(vars(self), sentences, len(self.ids))
        return Batch(**parts | {"whole": self.whole or self})

    @property
    def random_keys(self) -> Tensor:
        return self.ids if self.keys is None else self.keys

    @property
    def is_text(self) -> bool:
        return not self.source.is_floating_point()

    def lengths(self, pad: int) -> list[int]:
        """The sources' lengths, in tokens or frames."""
        if self.is_text:
            return (self.source != pad).sum(1).tolist()
        lengths = self.sample and self.sample["net_input"].get("src_lengths")
        return lengths.tolist() if isinstance(lengths, Tensor) else [len(x) for x in self.source]


def _select(part: Any, sentences: list[int], size: int) -> Any:
    """Whatever in `part` has one entry for each of `size` sentences, cut down to `sentences`."""
    if isinstance(part, Mapping):
        return {name: _select(value, sentences, size) for name, value in part.items()}
    if isinstance(part, Tensor) and part.shape[:1] == (size,):
        return part[sentences]
    if isinstance(part, list) and len(part) == size:
        return [part[sentence] for sentence in sentences]
    return part


@dataclass(frozen=True)
class LoadedGroups:
    """Some groups whose weights are in memory.

    `search` gives its results by search, group and sentence. It takes several searches, so that
    they can share the encoder's work.

    `score` gives, by group and sentence, the log-probabilities [N, T] of the batch's `targets`,
    with 0 for padding.
    """

    search: Callable[[Batch, Sequence[Search]], Sequence[Sequence[Sequence[SearchResult]]]]
    score: Callable[[Batch, Search], Sequence[Sequence[Tensor]]]


class Engine(Protocol):
    """Members come in groups of `group_size`. Each runs one search on its mean probability."""

    groups: int
    group_size: int
    #: The memory that loading the largest group takes, or 0 if its weights are in memory anyway.
    group_bytes: int
    #: The memory to plan for one chunk's search on a CPU, if the user sets no budget.
    chunk_bytes: float
    #: How many groups to compute together, in batched matrix products.
    stacked_groups: int

    def chunk_tokens(self, max_tokens: int) -> int:
        """The largest chunk to search at once, in source tokens × hypotheses × members."""

    def sentence_bytes(self, length: int, search: Search) -> int:
        """An estimate of the memory that one group needs for a source of `length` tokens."""

    def load(self, groups: Sequence[int]) -> LoadedGroups:
        """Compute and arrange the weights of `groups`, at most `stacked_groups` of them."""

    def reset(self, limit: float) -> None:
        """Free the search's buffers, and from now on raise `MemoryError` past `limit` bytes."""
