"""What the scheduler needs from a decoder, be it ours or fairseq's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fairseq_wumbr.decoding.rules import Search
from fairseq_wumbr.decoding.search_result import SearchResult


@dataclass(frozen=True)
class Batch:
    """`source` [B, S] is padded. `prefix` and `constraints` are fairseq's, by sentence.

    `targets` [B, N, T] holds padded hypotheses to score, each with its end token.
    """

    ids: Tensor
    source: Tensor
    prefix: Tensor | None = None
    constraints: Tensor | None = None
    targets: Tensor | None = None

    def __getitem__(self, sentences: list[int]) -> "Batch":
        parts = {name: part[sentences] for name, part in vars(self).items() if part is not None}
        return Batch(**parts)


@dataclass(frozen=True)
class LoadedGroups:
    """Some groups with their weights in place. Both functions answer by group and sentence.

    `score` gives the log-probabilities [N, T] of the batch's `targets`, with 0 for padding.
    """

    search: Callable[[Batch, Search], Sequence[Sequence[SearchResult]]]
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

    def load(self, groups: Sequence[int]) -> LoadedGroups:
        """Compute and arrange the weights of `groups`, at most `stacked_groups` of them."""

    def reset(self, limit: float) -> None:
        """Free the search's buffers, and from now on raise `MemoryError` past `limit` bytes."""
