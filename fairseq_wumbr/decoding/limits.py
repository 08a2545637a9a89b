"""Which token each row must take next, or may not take: forced prefixes and repeated n-grams."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_wumbr.decoding.search import Search, StepRules


class Limits:
    """Follows the rows of one search, which begin with the tokens `start` [G, B].

    `prefix` [B, P] is forced on each sentence's hypotheses, but for its padding.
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

    def rules(self, sentences: Tensor) -> StepRules:
        """For the next token of the rows, which belong to `sentences` [G, R]."""
        rules = self._search.rules(self._step)
        if rules.must_end:
            return rules
        if self._step < self._prefix.shape[1]:
            rules = replace(rules, may_end=True)  # as in fairseq, a prefix overrides --min-len
            limits = self._prefix[sentences, self._step, None]
        elif self._search.no_repeat:
            limits = torch.full_like(sentences, self._pad)[..., None]
        else:
            return rules
        if self._search.no_repeat:
            banned = repeating_tokens(self._history, self._search.no_repeat, self._pad)
            limits = torch.cat([limits, banned], dim=2)
        return replace(rules, limits=limits)


def repeating_tokens(history: Tensor, size: int, pad: int) -> Tensor:
    """The tokens [..., n] that would repeat an n-gram of `size` in `history` [..., T], or `pad`.

    The history opens with the start token. That alone is never banned: it is often the end token.
    """
    if size == 1:
        return history[..., 1:]
    if history.shape[-1] < size:
        return history[..., :0]
    ngrams = history.unfold(-1, size, 1)
    repeats = (ngrams[..., :-1] == history[..., None, 1 - size :]).all(-1)
    return ngrams[..., -1].masked_fill(~repeats, pad)
