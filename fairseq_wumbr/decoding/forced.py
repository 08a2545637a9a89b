"""Forced scoring: the log-probability of given targets, with one row for each distinct prefix."""

import torch
from torch import Tensor

from fairseq_wumbr.decoding.search import Search
from fairseq_wumbr.decoding.transformer import Transformer


def score_targets(model: Transformer, search: Search, targets: Tensor) -> Tensor:
    """The log of each group's mean probability [G, B, N, T] for the tokens `targets` [B, N, T].

    Padding scores 0. Of `search`, only the temperature and the members' weights apply.
    """
    batch, size, width = targets.shape
    vocabulary, rules = search.vocabulary, search.rules(0)
    tokens = targets.flatten(0, 1)
    lengths = (tokens != vocabulary.pad).sum(1)
    scores = torch.zeros(model.groups, batch * size, width)
    live = lengths.nonzero()[:, 0]  # [A], sorted by row
    rows = live // size

    for step in range(width):
        taken = tokens[live, step]
        scores[:, live, step] = model.score(rules, rows, taken)
        going_on = lengths[live] > step + 1
        prefixes, order = (rows * vocabulary.size + taken)[going_on].sort()
        if len(prefixes) == 0:
            break
        live = live[going_on][order]
        distinct, rows = prefixes.unique_consecutive(return_inverse=True)
        distinct = distinct.repeat(model.groups, 1).numpy()
        model.advance(distinct % vocabulary.size, distinct // vocabulary.size)
    return scores.unflatten(1, (batch, size))
