"""Ancestral sampling, with one row for all the samples that share a prefix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_wumbr.decoding import streams
from fairseq_wumbr.decoding.rules import Search
from fairseq_wumbr.decoding.search_result import SearchResult, collect
from fairseq_wumbr.decoding.transformer import Transformer

# Sorts after every live prefix.
ENDED = 2**62


def sample(model: Transformer, search: Search, keys: Tensor) -> list[list[SearchResult]]:
    """One sample for each of the random `keys` [G, B, N]."""
    groups, batch, size = keys.shape
    vocabulary = search.vocabulary
    spare = batch * size  # stands in for the samples that a group has fewer than the largest
    keys = F.pad(keys.flatten(1), (0, 1))
    samples = torch.arange(spare, device=model.device).repeat(groups, 1)  # [G, A], sorted by row
    rows = samples // size
    token_columns, score_columns = [], []

    for step in range(search.max_length + 1):
        uniform = streams.uniform(keys.gather(1, samples), step)
        tokens, scores = model.draw(model.rules(), rows, uniform)
        token_columns.append(torch.full_like(keys, vocabulary.pad).scatter_(1, samples, tokens))
        score_columns.append(scores.new_zeros(keys.shape).scatter_(1, samples, scores))

        ended = (tokens == vocabulary.eos) | (samples == spare)
        prefixes, order = (rows * vocabulary.size + tokens).masked_fill_(ended, ENDED).sort()
        live = prefixes < ENDED
        first = live & (prefixes != F.pad(prefixes, (1, -1), value=-1))
        # The only wait for the device in a step: whether to stop, and how many rows remain.
        live_count, row_count = torch.stack([live, first]).sum(2).amax(1).tolist()
        if live_count == 0:
            break

        samples = samples.gather(1, order).masked_fill_(~live, spare)[:, :live_count]
        rows = (first[:, :live_count].cumsum(1) - 1).clamp_(min=0)
        distinct = prefixes.new_full((groups, row_count), ENDED)
        distinct.scatter_reduce_(1, rows, prefixes[:, :live_count], "amin")
        parents = (distinct // vocabulary.size).masked_fill_(distinct == ENDED, -1)
        model.advance(distinct % vocabulary.size, parents)

    tokens, scores = (
        torch.stack(columns, dim=2)[:, :spare].unflatten(1, (batch, size))
        for columns in (token_columns, score_columns)
    )
    return collect(tokens, scores, (tokens != vocabulary.pad).sum(3), search)
