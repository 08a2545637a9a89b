"""What a search looks for, and which tokens it may take at each step."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Vocabulary:
    """`eos` ends a hypothesis. Under some tasks it is a language tag."""

    size: int
    pad: int
    unk: int
    eos: int


@dataclass(frozen=True)
class Truncation:
    """Limits on what may be sampled; 0 switches one off. The best token always remains.

    `top_p` keeps the token that crosses it and, as in fairseq, overrides `top_k`.
    """

    top_k: int = 0
    top_p: float = 0.0
    epsilon: float = 0.0


@dataclass(frozen=True)
class StepRules:
    """Applied to the log-probabilities without renormalising them, as fairseq does.

    `limits` [G, R, 1 + n] holds the token that each row must take. Where that is padding, the row
    may take any but the n tokens after it.
    """

    vocabulary: Vocabulary
    temperature: float
    unk_penalty: float
    may_end: bool
    must_end: bool
    truncation: Truncation
    member_weights: tuple[float, ...] | None
    limits: Tensor | None = None

    def log_shares(self, members: int) -> list[float]:
        """The log of each member's share in its group's mean probability."""
        weights = self.member_weights or (1.0,) * members
        return [math.log(weight / sum(weights)) if weight else -math.inf for weight in weights]


@dataclass(frozen=True)
class Search:
    """`size` hypotheses for each sentence, from sampling or from a beam of that size.

    `member_weights` weighs the members within a group, whose probabilities are averaged.
    `stream` tells apart the random numbers of searches that share a seed and a group.
    No n-gram of `no_repeat` tokens occurs twice in a hypothesis; 0 switches that off.
    """

    vocabulary: Vocabulary
    size: int
    sampling: bool = False
    truncation: Truncation = Truncation()
    temperature: float = 1.0
    unk_penalty: float = 0.0
    length_penalty: float = 1.0
    min_length: int = 1
    max_length: int = 200
    member_weights: tuple[float, ...] | None = None
    seed: int = 1
    stream: int = 0
    no_repeat: int = 0

    def rules(self, step: int) -> StepRules:
        return StepRules(
            self.vocabulary,
            self.temperature,
            self.unk_penalty,
            may_end=step >= self.min_length,
            must_end=step >= self.max_length,
            truncation=self.truncation,
            member_weights=self.member_weights,
        )


# What a search returns.


@dataclass(frozen=True)
class SearchResult:
    """The n hypotheses of one search for one sentence: samples in draw order, beams best first.

    `tokens` and `token_scores` are [n, T], and mean something up to `lengths` [n], which counts
    the final EOS. `scores` [n] is fairseq's: the sum of `token_scores` over length ** lenpen.
    `logprobs` [n] is that sum without the penalty for unknown words. `alignments` is fairseq's.
    """

    tokens: np.ndarray
    token_scores: np.ndarray
    lengths: np.ndarray
    scores: np.ndarray
    logprobs: np.ndarray
    alignments: list[Any] | None = None


def collect(
    symbols: np.ndarray, parts: np.ndarray, sizes: np.ndarray, search: Search
) -> list[list[SearchResult]]:
    """By group and sentence, from tokens and their scores [G, B, N, T], and lengths [G, B, N].

    Hypotheses of length 0, or with a score that is not finite, are left out.
    """
    within = np.arange(symbols.shape[-1]) < sizes[..., None]
    totals = parts.sum(-1, dtype=np.float64, where=within)
    scores = totals / np.maximum(sizes, 1) ** float(search.length_penalty)
    logprobs = without_unk_penalty(totals, (symbols == search.vocabulary.unk) & within, search)
    present = (sizes > 0) & np.isfinite(totals)

    def one(group: int, sentence: int) -> SearchResult:
        at = group, sentence
        kept = np.flatnonzero(present[at])
        if not search.sampling:
            kept = kept[np.argsort(-scores[at][kept], kind="stable")]
        width = sizes[at].max()
        rows = symbols[at][kept, :width], parts[at][kept, :width]
        return SearchResult(*rows, sizes[at][kept], scores[at][kept], logprobs[at][kept])

    return [[one(g, b) for b in range(sizes.shape[1])] for g in range(sizes.shape[0])]


def without_unk_penalty(totals: np.ndarray, unknown: np.ndarray, search: Search) -> np.ndarray:
    """`unknown` [..., T] marks the unknown words. An infinite penalty leaves none to mark."""
    return totals + np.where(unknown, search.unk_penalty, 0.0).sum(-1)
