"""BERTScore's F1 (Zhang et al. 2020), scaled to 100, without idf weights or a baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.pretrained import (
    EmbeddingCache,
    as_scores,
    batches_by_length,
    choose_device,
    finite,
    in_groups,
    linear,
    loading,
    prepare,
)
from fairseq_wumbr.utilities.protocol import Comparison, Matrix

# For each model, the layer that BERTScore's authors found to agree best with human judgements.
LAYERS = {
    "bert-base-chinese": 8,
    "bert-base-multilingual-cased": 9,
    "bert-base-uncased": 9,
    "distilbert-base-uncased": 5,
    "roberta-base": 10,
    "roberta-large": 17,
    "xlm-roberta-base": 9,
    "xlm-roberta-large": 17,
}


@dataclass(frozen=True)
class Tokens:
    """The encoded tokens of one text, or of a tile of several texts with padding."""

    vectors: Tensor  # [rows, D], of unit length
    # Each token's share in its text's mean: 0 for padding, and for the start and end tokens.
    weights: Tensor  # [tokens], with a second axis for the texts of a tile
    ids: Sequence[int] = ()  # for one text, its tokens' ids in the vocabulary

    @property
    def nbytes(self) -> int:
        return self.vectors.nbytes

    @property
    def length(self) -> int:
        return self.weights.shape[0]


class BertScore:
    """`model` is a hub name or a folder, then `:LAYER` unless `LAYERS` has it."""

    def __init__(self, model: str, device: str | None = None, precision: str = "float32"):
        self._device = choose_device(device)
        with loading("BERTScore", model, extra="labse"):
            self._tokenizer, self._model = _load(*_name_and_layer(model))
        prepare(self._model, self._device, precision)
        self._embed = EmbeddingCache(self._encode).get

    @torch.inference_mode()
    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        matrices = []
        for group, texts in in_groups(batch, lambda each: each.texts):
            tokens = self._embed(texts)
            for each in group:
                candidates = [tokens[text] for text in each.candidates]
                references = [tokens[text] for text in each.references]
                matrices.append(as_scores(f1_matrix(candidates, references)))
        return matrices

    @torch.inference_mode()
    def aggregated(self, comparison: Comparison, shares: Matrix, size: int) -> Matrix:
        tokens = self._embed(comparison.texts)
        candidates = references = [tokens[text] for text in comparison.references]
        if comparison.candidates != comparison.references:
            candidates = [tokens[text] for text in comparison.candidates]
        own = torch.tensor(shares, dtype=torch.float32, device=self._device)
        return as_scores(aggregated_f1(candidates, references, own, size))

    def _encode(self, texts: list[str]) -> Iterator[tuple[str, Tokens]]:
        tokenizer = self._tokenizer
        ids = tokenizer([text.strip() for text in texts], truncation=True)["input_ids"]
        marks = {tokenizer.cls_token_id, tokenizer.sep_token_id}
        for batch in batches_by_length([len(each) for each in ids], self._device):
            rows = [torch.tensor(ids[index], device=self._device) for index in batch]
            states = self._model(
                input_ids=pad_sequence(rows, True, tokenizer.pad_token_id),
                attention_mask=pad_sequence([torch.ones_like(row) for row in rows], True),
            ).last_hidden_state
            for index, own in zip(batch, finite(states), strict=True):
                vectors = torch.nn.functional.normalize(own[: len(ids[index])])
                counted = vectors.new_tensor([each not in marks for each in ids[index]])
                yield (
                    texts[index],
                    Tokens(vectors, counted / counted.sum().clamp(min=1), ids[index]),
                )


def _name_and_layer(model: str) -> tuple[str, int]:
    name, colon, layer = model.rpartition(":")
    if colon and layer.isdecimal():
        return name, int(layer)
    if (known := LAYERS.get(model.rpartition("/")[2])) is None:
        raise WumbrError(f"say which layer to read, as in {model}:9")
    return model, known


def _load(name: str, layer: int) -> tuple[Any, Any]:
    """The tokenizer, and the model without the layers above `layer`."""
    from transformers import AutoConfig, AutoModel, AutoTokenizer, logging

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise WumbrError("it has a decoder; name a plain encoder, such as BERT or XLM-R")
    if layer > config.num_hidden_layers:
        raise WumbrError(f"it has only {config.num_hidden_layers} layers")
    config.num_hidden_layers = layer
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or it would list the weights of the layers left out
    try:
        model, report = AutoModel.from_pretrained(
            name, config=config, output_loading_info=True, trust_remote_code=False
        )
    finally:
        logging.set_verbosity(verbosity)
    if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
        raise WumbrError(f"it lacks {len(missing)} weights, such as {missing[0]}")

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if type(tokenizer).__name__.startswith("RobertaTokenizer"):
        # Without the space, a word would get a different token at the start of a text.
        tokenizer = AutoTokenizer.from_pretrained(
            name, add_prefix_space=True, trust_remote_code=False
        )
    if tokenizer.pad_token_id is None:
        raise WumbrError(
            "its tokenizer has no padding token; name a plain encoder, such as BERT or XLM-R"
        )
    if tokenizer.model_max_length > config.max_position_embeddings:
        # The tokenizer names no limit. Models like RoBERTa leave their first two positions unused.
        tokenizer.model_max_length = config.max_position_embeddings - 2
    return tokenizer, model


# BERTScore's F1 for every pair of two lists of encoded texts.
#
# Each token is matched with the token of the other text that has the highest cosine. Precision is
# the mean of those cosines over the candidate's tokens, and recall over the reference's.
#
# The matrix is filled in tiles. A tile holds texts of similar length, padded with zeros. When many
# texts are compared with few, as in an approximation, copying the many into tiles takes as long as
# the matrix products do. So the longer list gets the layout that is cheaper to make.

# oneDNN compiles a kernel for each new shape, which takes as long as a product. We pad the rows of
# a tile to a multiple of this, so that few shapes occur.
ROW_STEP = 32


def f1_matrix(candidates: Sequence[Tokens], references: Sequence[Tokens]) -> Tensor:
    """The F1 of every pair, [candidates, references]."""
    if len(candidates) < len(references):
        return f1_matrix(references, candidates).T.contiguous()  # F1 is symmetric
    device = candidates[0].vectors.device
    batches = list(batches_by_length([each.length for each in references], device))
    tiles = [_side_by_side([references[index] for index in batch]) for batch in batches]
    columns = torch.tensor([index for batch in batches for index in batch], device=device)
    matrix = torch.empty(len(candidates), len(references), device=device)
    # If all references fit in one tile, there is memory to spare for larger tiles of candidates.
    times = 2 if len(tiles) == 1 else 1
    for batch in batches_by_length([each.length for each in candidates], device, times):
        left = _end_to_end([candidates[index] for index in batch])
        rows = torch.tensor(batch, device=device)
        matrix[rows[:, None], columns] = torch.cat([_f1(left, right) for right in tiles], dim=1)
    return matrix


def _side_by_side(texts: Sequence[Tokens]) -> Tokens:
    """A tile with weights [tokens, texts], in which a maximum over the tokens is quick."""
    vectors = pad_sequence([each.vectors for each in texts]).flatten(0, 1)
    vectors = torch.nn.functional.pad(vectors, (0, 0, 0, -len(vectors) % ROW_STEP))
    return Tokens(vectors, pad_sequence([each.weights for each in texts]))


def _end_to_end(texts: Sequence[Tokens]) -> Tokens:
    """A tile with weights [texts, tokens]. One `cat` is faster than `pad_sequence` would be."""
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
    """F1 [C, R] between a tile of C texts of S tokens, and one of R texts of T tokens."""
    cosines = linear(candidates.vectors, references.vectors)
    cosines = cosines[: candidates.weights.numel(), : references.weights.numel()]
    cosines = cosines.view(*candidates.weights.shape, *references.weights.shape)  # [C, S, T, R]
    # Padding has a cosine of 0. Raising all maxima to 0 keeps a score independent of the padding.
    precision = (cosines.amax(2).clamp_(min=0) * candidates.weights[..., None]).sum(1)
    recall = (cosines.amax(1).clamp_(min=0) * references.weights).sum(1)
    return _harmonic_mean(precision, recall)


def _harmonic_mean(precision: Tensor, recall: Tensor) -> Tensor:
    return (2 * precision * recall / (precision + recall)).nan_to_num_(0)


# The approximation `aggregate`: BERTScore against all references, merged into one.
#
# The merged reference has the references' most frequent tokens, each with its mean vector. Recall
# is a sum over the references' tokens, so it becomes a weighted sum over the merged ones. Precision
# needs each candidate token's best match in each reference. We use the expected best match, as if
# each merged token occurred in a reference independently of the others.

# How many of a token's best matches enter that expectation. A reference that lacks all the better
# ones is assumed to have the last.
BEST_MATCHES = 4


@dataclass(frozen=True)
class _Concatenated:
    """The tokens of several texts, one after another."""

    vectors: Tensor  # [tokens, D]
    weights: Tensor  # [tokens]
    owners: Tensor  # [tokens], the index of the text that each belongs to
    lengths: Tensor  # [texts]

    @classmethod
    def of(cls, texts: Sequence[Tokens]) -> "_Concatenated":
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
    """F1 [candidates] against a merged reference of `size` tokens.

    `shares` [references] are positive and add up to 1.
    """
    tokens = _Concatenated.of(references)
    merged = _merge(tokens, [id for each in references for id in each.ids], shares, size)
    if candidates is not references:
        tokens = _Concatenated.of(candidates)

    cosines = linear(tokens.vectors, merged.vectors).clamp_(min=0)  # [tokens, size]
    recall = torch.segment_reduce(cosines, "max", lengths=tokens.lengths) @ merged.weights
    top, places = cosines.topk(min(BEST_MATCHES, len(merged.weights)))
    # The probability that a reference lacks a match and all better ones.
    lacks = (1 - merged.presence[places[:, :-1]]).cumprod(dim=1)
    expected = top[:, 0] + (lacks * top.diff(dim=1)).sum(dim=1)
    precision = _sums(expected * tokens.weights, tokens.owners, len(candidates))
    return _harmonic_mean(precision, recall)


def _merge(tokens: _Concatenated, ids: list[int], shares: Tensor, size: int) -> _Merged:
    distinct, types = torch.tensor(ids, device=shares.device).unique(return_inverse=True)
    own = shares[tokens.owners]  # [tokens]
    counts = _sums(own, types, len(distinct))
    kept = counts.argsort(descending=True, stable=True)[:size]
    # A sparse product, since weighing each vector first would copy them all.
    cells = torch.stack([types, torch.arange(len(ids), device=shares.device)])
    parts = torch.sparse_coo_tensor(
        cells, own / counts[types], (len(distinct), len(ids)), check_invariants=False
    )
    weights = _sums(own * tokens.weights, types, len(distinct))[kept]
    held = (types * len(shares) + tokens.owners).unique()  # each token type once for each text
    presence = _sums(shares[held % len(shares)], held // len(shares), len(distinct))
    return _Merged((parts @ tokens.vectors)[kept], weights / weights.sum(), presence[kept])


def _sums(values: Tensor, index: Tensor, length: int) -> Tensor:
    return values.new_zeros(length).index_add_(0, index, values)
