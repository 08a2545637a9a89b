"""BERTScore's F1 for every pair of two lists of encoded texts.

Each token is matched with the token of the other text that has the highest cosine. Precision is
the mean of those cosines over the candidate's tokens, and recall over the reference's.

The matrix is filled in tiles, of texts of like length that are padded with zeros. An approximation
compares many texts with few, so that laying out the many takes as long as the products.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fairseq_wumbr.utilities.encoding import batches_by_length
from fairseq_wumbr.utilities.onednn import linear

# oneDNN compiles a kernel for each new shape, which takes as long as a product. Spare rows make
# their number a multiple of this, so that few shapes occur.
ROW_STEP = 32


@dataclass(frozen=True)
class Tokens:
    """One text, or several of them and some spare rows."""

    vectors: Tensor  # [rows, D], of unit length
    weights: Tensor  # [tokens], or a grid of tokens and texts; the marks of start and end have none
    ids: Sequence[int] = ()  # of one text's tokens, in the vocabulary

    @property
    def nbytes(self) -> int:
        return self.vectors.nbytes

    @property
    def length(self) -> int:
        return self.weights.shape[0]


def f1_matrix(candidates: Sequence[Tokens], references: Sequence[Tokens]) -> Tensor:
    """[candidates, references]"""
    if len(candidates) < len(references):
        return f1_matrix(references, candidates).T.contiguous()  # F1 is symmetric
    device = candidates[0].vectors.device
    batches = list(batches_by_length([each.length for each in references], device))
    tiles = [_side_by_side([references[index] for index in batch]) for batch in batches]
    columns = torch.tensor([index for batch in batches for index in batch], device=device)
    matrix = torch.empty(len(candidates), len(references), device=device)
    # Beside one narrow tile there is room for more rows.
    times = 2 if len(tiles) == 1 else 1
    for batch in batches_by_length([each.length for each in candidates], device, times):
        left = _end_to_end([candidates[index] for index in batch])
        rows = torch.tensor(batch, device=device)
        matrix[rows[:, None], columns] = torch.cat([_f1(left, right) for right in tiles], dim=1)
    return matrix


def _side_by_side(texts: Sequence[Tokens]) -> Tokens:
    """With weights [tokens, texts]. A maximum over the tokens is then quick."""
    vectors = pad_sequence([each.vectors for each in texts]).flatten(0, 1)
    vectors = torch.nn.functional.pad(vectors, (0, 0, 0, -len(vectors) % ROW_STEP))
    return Tokens(vectors, pad_sequence([each.weights for each in texts]))


def _end_to_end(texts: Sequence[Tokens]) -> Tokens:
    """With weights [texts, tokens]. This takes one copy, and `pad_sequence` one for each text."""
    longest = max(each.length for each in texts)
    zeros = texts[0].vectors.new_zeros(max(longest, ROW_STEP), texts[0].vectors.shape[1])
    vectors, weights = [], []
    for each in texts:
        vectors.append(each.vectors)
        weights.append(each.weights)
        if missing := longest - each.length:
            vectors.append(zeros[:missing])
            weights.append(zeros[:missing, 0])
    vectors.append(zeros[: -len(texts) * longest % ROW_STEP])
    return Tokens(torch.cat(vectors), torch.cat(weights).view(len(texts), longest))


def _f1(candidates: Tokens, references: Tokens) -> Tensor:
    """[C, R], from weights [C, S] and [T, R]."""
    cosines = linear(candidates.vectors, references.vectors)
    cosines = cosines[: candidates.weights.numel(), : references.weights.numel()]
    cosines = cosines.view(*candidates.weights.shape, *references.weights.shape)  # [C, S, T, R]
    # Padding has a cosine of 0. With that floor everywhere, no score depends on its tile.
    precision = (cosines.amax(2).clamp_(min=0) * candidates.weights[..., None]).sum(1)
    recall = (cosines.amax(1).clamp_(min=0) * references.weights).sum(1)
    return (2 * precision * recall / (precision + recall)).nan_to_num_(0)
