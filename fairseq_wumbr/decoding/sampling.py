"""Ancestral sampling, with one row for all the samples that share a prefix."""

import numpy as np
import torch

from fairseq_wumbr.decoding import streams
from fairseq_wumbr.decoding.search import Search, SearchResult, collect
from fairseq_wumbr.decoding.transformer import Transformer

# Sorts after every live prefix.
ENDED = 2**62


def sample(model: Transformer, search: Search, keys: torch.Tensor) -> list[list[SearchResult]]:
    """One sample for each of the random `keys` [G, B, N]."""
    groups, batch, size = keys.shape
    vocabulary, group = search.vocabulary, np.arange(groups)[:, None]
    spare = batch * size  # stands in for the samples that a group has fewer than the largest
    all_keys = np.pad(keys.flatten(1).numpy(), [(0, 0), (0, 1)])
    samples = np.tile(np.arange(spare), (groups, 1))  # [G, A], sorted by row
    rows = samples // size
    steps = []

    for step in range(search.max_length + 1):
        uniform = streams.uniform(torch.from_numpy(all_keys[group, samples]), step)
        tokens, scores = model.draw(model.rules(), rows, uniform)
        steps.append((samples, tokens, scores))

        ended = (tokens == vocabulary.eos) | (samples == spare)
        live_count = (~ended).sum(1).max()
        if live_count == 0:
            break
        prefixes = np.where(ended, ENDED, rows * vocabulary.size + tokens)
        order = prefixes.argsort(kind="stable")[:, :live_count]
        prefixes = prefixes[group, order]
        first = prefixes < ENDED
        samples = np.where(first, samples[group, order], spare)
        first[:, 1:] &= prefixes[:, 1:] != prefixes[:, :-1]
        rows = np.maximum(first.cumsum(1) - 1, 0)

        distinct = np.full((groups, rows.max() + 1), ENDED)
        distinct[first.nonzero()[0], rows[first]] = prefixes[first]
        parents, tokens = np.divmod(distinct, vocabulary.size)
        model.advance(tokens, np.where(distinct == ENDED, -1, parents))

    all_tokens = np.full((groups, spare + 1, len(steps)), vocabulary.pad, np.int32)
    all_scores = np.zeros(all_tokens.shape, np.float32)
    for step, (samples, tokens, scores) in enumerate(steps):
        all_tokens[group, samples, step], all_scores[group, samples, step] = tokens, scores
    tokens, scores = (
        a[:, :spare].reshape(groups, batch, size, -1) for a in (all_tokens, all_scores)
    )
    return collect(tokens, scores, (tokens != vocabulary.pad).sum(3), search)
