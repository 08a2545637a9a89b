"""Ancestral sampling. Samples that share a prefix share a row of the model.

A sample's random numbers are a hash of the seed, the search, the sentence's id and the sample's
index. So it is the same sample in any batch, in any shard and on any device.
"""

import numpy as np
import torch
from torch import Tensor

from fairseq_wumbr.decoding.search import Search, SearchResult, collect
from fairseq_wumbr.decoding.transformer import Transformer

# The prefix number of a finished sample. It sorts after those of all unfinished ones.
ENDED = 2**62


def sample(model: Transformer, search: Search, keys: torch.Tensor) -> list[list[SearchResult]]:
    """One sample for each of the random `keys` [G, B, N]."""
    groups, batch, size = keys.shape
    vocabulary, group = search.vocabulary, np.arange(groups)[:, None]
    # A dummy sample, which fills up the groups that have fewer unfinished samples than others.
    spare = batch * size
    all_keys = np.pad(keys.flatten(1).numpy(), [(0, 0), (0, 1)])
    samples = np.tile(np.arange(spare), (groups, 1))  # [G, A], sorted by row
    rows = samples // size
    steps = []

    for step in range(search.max_length + 1):
        uniform = uniform_numbers(torch.from_numpy(all_keys[group, samples]), step)
        tokens, scores = model.draw(model.next_options(), rows, uniform)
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


def sample_keys(seed: int, stream: int, groups: Tensor, ids: Tensor, samples: int) -> Tensor:
    """One key [G, B, N] for each sample of the groups [G] and the sentences with `ids` [B]."""
    key = _child(_child(torch.full_like(groups, _signed(seed)), 0), stream)
    key = _child(_child(key, groups)[:, None], ids)
    return _child(key[:, :, None], torch.arange(samples, device=ids.device))


def uniform_numbers(keys: Tensor, step: int) -> Tensor:
    """A float32 in [0, 1) for each key."""
    return _shifted(_child(keys, step), 40) * 2.0**-24


# The hash is SplitMix64, on the signed integers that torch has.


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


_GOLDEN = _signed(0x9E3779B97F4A7C15)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """A logical shift to the right; torch has only the arithmetic one."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


def _child(key: Tensor, index: Tensor | int) -> Tensor:
    """Output number `index` of the generator whose state is `key`."""
    offset = (index + 1) * _GOLDEN
    x = key + (_signed(offset) if isinstance(offset, int) else offset)
    x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)
