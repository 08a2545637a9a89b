"""Forced scoring: the log-probability of given targets. Shared prefixes are computed once."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fairseq_wumbr.decoding.ops import Affine, Ops
from fairseq_wumbr.decoding.search import Search, StepOptions, Truncation
from fairseq_wumbr.decoding.transformer import Transformer


def score_targets(model: Transformer, search: Search, targets: Tensor) -> Tensor:
    """The log of each group's mean probability [G, B, N, T] for the tokens `targets` [B, N, T].

    Padding scores 0. Of `search`, only the temperature and the members' weights apply.
    """
    batch, size, width = targets.shape
    vocabulary, options = search.vocabulary, search.options_at(0)
    tokens = targets.flatten(0, 1)
    lengths = (tokens != vocabulary.pad).sum(1)
    scores = torch.zeros(model.groups, batch * size, width)
    live = lengths.nonzero()[:, 0]  # [A], sorted by row
    rows = live // size

    for step in range(width):
        taken = tokens[live, step]
        scores[:, live, step] = model.score(options, rows, taken)
        going_on = lengths[live] > step + 1
        prefixes, order = (rows * vocabulary.size + taken)[going_on].sort()
        if len(prefixes) == 0:
            break
        live = live[going_on][order]
        distinct, rows = prefixes.unique_consecutive(return_inverse=True)
        distinct = distinct.repeat(model.groups, 1).numpy()
        model.advance(distinct % vocabulary.size, distinct // vocabulary.size)
    return scores.unflatten(1, (batch, size))


class TopTokenOps:
    """Wraps `ops`, so that forced scoring gives each position's highest log-probability.

    The decoder still continues with the target's token. This serves a single group.
    """

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def score(
        self, x: Tensor, output: Affine, options: StepOptions, rows: Tensor, tokens: Tensor
    ) -> Tensor:
        """The group's score, repeated for each member [M, A], so that averaging keeps it."""
        greedy = replace(options, truncation=Truncation(top_k=1), may_end=True)
        uniform = torch.full((1, len(rows)), 0.5, device=rows.device)
        _, scores = self._ops.draw(x, output, greedy, rows[None], uniform)
        return scores.expand(len(x), -1)
