"""What a search returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fairseq_wumbr.decoding.rules import Search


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
