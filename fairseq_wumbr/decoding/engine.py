"""What the scheduler needs from a decoder, be it ours or fairseq's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from fairseq_wumbr.decoding.search import Search, SearchResult


@dataclass(frozen=True)
class Batch:
    """`source` is padded tokens [B, S], or speech [B, S, ...].

    `keys`, or else the `ids`, fix each sentence's random numbers.

    The decoder reads `start` first, or else the end token. Its hypotheses then begin with the
    padded `prefix` [B, P]. `constraints` is fairseq's, and `sample` is all that the task collated.
    `targets` [B, N, T] holds padded hypotheses to score, each with its prefix and its end token.
    `whole` is the batch that this one was taken from, if it is a chunk.
    """

    ids: Tensor
    source: Tensor
    prefix: Tensor | None = None
    constraints: Tensor | None = None
    targets: Tensor | None = None
    start: int | None = None
    sample: Mapping[str, Any] | None = None
    keys: Tensor | None = None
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
        """Of the sources, in tokens or frames."""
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
    """Some groups with their weights in place.

    `search` answers by search, group and sentence; searches of one batch can share the encoder's
    work. `score` gives, by group and sentence, the log-probabilities [N, T] of the batch's
    `targets`, with 0 for padding.
    """

    search: Callable[[Batch, Sequence[Search]], Sequence[Sequence[Sequence[SearchResult]]]]
    score: Callable[[Batch, Search], Sequence[Sequence[Tensor]]]


class Engine(Protocol):
    """Members come in groups of `group_size`. Each runs one search on its mean probability."""

    groups: int
    group_size: int
    #: The memory for the weights of the largest group.
    group_bytes: int
    #: How many groups are best run as one.
    stacked_groups: int

    def chunk_tokens(self, max_tokens: int) -> int:
        """The most source tokens times hypotheses times members to search at once."""

    def sentence_bytes(self, length: int, search: Search) -> int:
        """About the most of a GPU's memory that one group takes for a source of `length`."""

    def load(self, groups: Sequence[int]) -> LoadedGroups:
        """Compute and arrange the weights of `groups`, at most `stacked_groups` of them."""

    def reset(self, limit: float) -> None:
        """Free the search's buffers, and from now on raise `MemoryError` past `limit` bytes."""
