"""What a search looks for, which tokens it may take at each step, and what it returns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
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
    """Top-k, top-p and epsilon sampling. 0 switches one off, and the best token always remains.

    `top_p` keeps the token that crosses it and, as in fairseq, overrides `top_k`.
    """

    top_k: int = 0
    top_p: float = 0.0
    epsilon: float = 0.0


@dataclass(frozen=True)
class StepOptions:
    """How one step turns the members' logits into scores for the next token.

    As in fairseq, penalties and bans change the log-probabilities without renormalising them.
    `limits` [G, R, 1 + n] holds first the token that each row must take. Where that is padding, the
    row is free, except that the n tokens after it are banned.
    """

    vocabulary: Vocabulary
    temperature: float
    unk_penalty: float
    may_end: bool
    must_end: bool
    truncation: Truncation
    member_weights: tuple[float, ...] | None
    limits: Tensor | None = None


@dataclass(frozen=True)
class Search:
    """`size` hypotheses for each sentence, from sampling or from a beam of that size.

    `member_weights` weighs the members within a group, whose probabilities are averaged.
    `stream` gives different random numbers to searches that share a seed and a group.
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

    def likely_length(self, source_length: int) -> int:
        """The tokens to plan memory for in a hypothesis: a few more than its source has."""
        return min(max(source_length + 4, self.min_length + 1), self.max_length + 1)

    def options_at(self, step: int) -> StepOptions:
        return StepOptions(
            self.vocabulary,
            self.temperature,
            self.unk_penalty,
            may_end=step >= self.min_length,
            must_end=step >= self.max_length,
            truncation=self.truncation,
            member_weights=self.member_weights,
        )


class TokenLimits:
    """Works out each row's forced prefix and banned n-grams, as one search advances.

    The rows begin with the tokens `start` [G, B]. Each sentence's hypotheses must then begin with
    its `prefix` [B, P], whose padding forces nothing.
    """

    def __init__(self, search: Search, start: Tensor, prefix: Tensor | None) -> None:
        self._search, self._pad = search, search.vocabulary.pad
        self._history = start[..., None]  # [G, R, T]
        self._step = 0
        self._prefix = start.new_empty(start.shape[1], 0) if prefix is None else prefix
        # Unused rows belong to sentence B.
        self._prefix = F.pad(self._prefix, (0, 0, 0, 1), value=self._pad)

    def advance(self, tokens: Tensor, parents: Tensor) -> None:
        """As `Transformer.advance`, with no negative parents."""
        self._step += 1
        if self._search.no_repeat:
            kept = self._history.gather(1, parents[..., None].expand(-1, -1, self._step))
            self._history = torch.cat([kept, tokens[..., None]], dim=2)

    def next_options(self, sentences: Tensor) -> StepOptions:
        """For the next token of the rows, which belong to `sentences` [G, R]."""
        options = self._search.options_at(self._step)
        if options.must_end:
            return options
        if self._step < self._prefix.shape[1]:
            options = replace(options, may_end=True)  # as in fairseq, a prefix overrides --min-len
            limits = self._prefix[sentences, self._step, None]
        elif self._search.no_repeat:
            limits = torch.full_like(sentences, self._pad)[..., None]
        else:
            return options
        if self._search.no_repeat:
            banned = repeating_tokens(self._history, self._search.no_repeat, self._pad)
            limits = torch.cat([limits, banned], dim=2)
        return replace(options, limits=limits)


def repeating_tokens(history: Tensor, size: int, pad: int) -> Tensor:
    """The tokens [..., n] that would repeat an n-gram of `size` in `history` [..., T], or `pad`.

    The history opens with the start token, which is not banned as a unigram, because it is usually
    the end token too.
    """
    if size == 1:
        return history[..., 1:]
    if history.shape[-1] < size:
        return history[..., :0]
    ngrams = history.unfold(-1, size, 1)
    repeats = (ngrams[..., :-1] == history[..., None, 1 - size :]).all(-1)
    return ngrams[..., -1].masked_fill(~repeats, pad)


@dataclass(frozen=True)
class SearchResult:
    """The n hypotheses of one search for one sentence: samples in draw order, beams best first.

    `tokens` and `token_scores` are [n, T], and are valid up to `lengths` [n], which counts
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
    tokens: np.ndarray, token_scores: np.ndarray, lengths: np.ndarray, search: Search
) -> list[list[SearchResult]]:
    """The results by group and sentence, from tokens and scores [G, B, N, T] and lengths [G, B, N].

    Hypotheses of length 0, or with a score that is not finite, are left out.
    """
    within = np.arange(tokens.shape[-1]) < lengths[..., None]
    totals = token_scores.sum(-1, dtype=np.float64, where=within)
    scores = totals / np.maximum(lengths, 1) ** float(search.length_penalty)
    logprobs = without_unk_penalty(totals, (tokens == search.vocabulary.unk) & within, search)
    present = (lengths > 0) & np.isfinite(totals)

    def one(group: int, sentence: int) -> SearchResult:
        at = group, sentence
        kept = np.flatnonzero(present[at])
        if not search.sampling:
            kept = kept[np.argsort(-scores[at][kept], kind="stable")]
        width = lengths[at].max()
        rows = tokens[at][kept, :width], token_scores[at][kept, :width]
        return SearchResult(*rows, lengths[at][kept], scores[at][kept], logprobs[at][kept])

    return [[one(g, b) for b in range(lengths.shape[1])] for g in range(lengths.shape[0])]


def without_unk_penalty(totals: np.ndarray, unknown: np.ndarray, search: Search) -> np.ndarray:
    """Take `--unkpen` back out of the scores `totals`. `unknown` [..., T] marks unknown words."""
    return totals + np.where(unknown, search.unk_penalty, 0.0).sum(-1)
