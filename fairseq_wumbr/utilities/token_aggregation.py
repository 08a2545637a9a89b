"""BERTScore against all references at once, which are merged into one.

The merged reference has the commonest tokens of the vocabulary, each with its mean vector. Recall
is a sum over the references' tokens, so it becomes a weighted sum over those. Precision needs each
reference's best match. It takes the best that a reference is expected to have, as if the reference
held each token independently of the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fairseq_wumbr.utilities.onednn import linear
from fairseq_wumbr.utilities.token_matching import Tokens

# Of a token's matches. A reference that lacks all the others is taken to have the last.
BEST_MATCHES = 4


@dataclass(frozen=True)
class _Line:
    """The tokens of several texts, one after another."""

    vectors: Tensor  # [tokens, D]
    weights: Tensor  # [tokens]
    owners: Tensor  # [tokens], the number of each one's text
    lengths: Tensor  # [texts]

    @classmethod
    def of(cls, texts: Sequence[Tokens]) -> "_Line":
        vectors = torch.cat([each.vectors for each in texts])
        lengths = torch.tensor([each.length for each in texts], device=vectors.device)
        weights = torch.cat([each.weights for each in texts])
        return cls(vectors, weights, torch.repeat_interleave(lengths), lengths)


@dataclass(frozen=True)
class _Merged:
    vectors: Tensor  # [size, D]
    weights: Tensor  # [size], each token's part in recall
    presence: Tensor  # [size], the share of the references that have it


def aggregated_f1(
    candidates: Sequence[Tokens], references: Sequence[Tokens], shares: Tensor, size: int
) -> Tensor:
    """[candidates]. `shares` [references] are positive and add up to 1. `size` tokens are kept."""
    line = _Line.of(references)
    merged = _merge(line, [id for each in references for id in each.ids], shares, size)
    if candidates is not references:
        line = _Line.of(candidates)

    cosines = linear(line.vectors, merged.vectors).clamp_(min=0)  # [tokens, size]
    recall = torch.segment_reduce(cosines, "max", lengths=line.lengths) @ merged.weights
    top, places = cosines.topk(min(BEST_MATCHES, len(merged.weights)))
    lacks = (1 - merged.presence[places[:, :-1]]).cumprod(dim=1)  # this match, and all better ones
    expected = top[:, 0] + (lacks * top.diff(dim=1)).sum(dim=1)
    precision = _sums(expected * line.weights, line.owners, len(candidates))
    return (2 * precision * recall / (precision + recall)).nan_to_num_(0)


def _merge(line: _Line, ids: list[int], shares: Tensor, size: int) -> _Merged:
    distinct, kinds = torch.tensor(ids, device=shares.device).unique(return_inverse=True)
    own = shares[line.owners]  # [tokens]
    counts = _sums(own, kinds, len(distinct))
    kept = counts.argsort(descending=True, stable=True)[:size]
    # A sparse product, since weighing each vector first would copy them all.
    cells = torch.stack([kinds, torch.arange(len(ids), device=shares.device)])
    parts = torch.sparse_coo_tensor(
        cells, own / counts[kinds], (len(distinct), len(ids)), check_invariants=False
    )
    weights = _sums(own * line.weights, kinds, len(distinct))[kept]
    held = (kinds * len(shares) + line.owners).unique()  # each kind once for each text
    presence = _sums(shares[held % len(shares)], held // len(shares), len(distinct))
    return _Merged((parts @ line.vectors)[kept], weights / weights.sum(), presence[kept])


def _sums(values: Tensor, index: Tensor, length: int) -> Tensor:
    return values.new_zeros(length).index_add_(0, index, values)
