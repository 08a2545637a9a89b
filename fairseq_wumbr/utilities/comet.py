"""COMET (Rei et al. 2020) as a utility and as a metric, scaled to 100.

A regression model encodes source, translation and reference apart, and only its small head sees
them together. So we encode each distinct string once. Other models go through `predict_step`.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, product

import numpy as np
import torch

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.comet_checkpoint import load_comet
from fairseq_wumbr.utilities.onednn import linear, use_onednn
from fairseq_wumbr.utilities.pretrained import choose_device
from fairseq_wumbr.utilities.protocol import Comparison, Matrix

logger = logging.getLogger(__name__)

# These bound memory. A CPU gains nothing from more, and loses time to padding.
BATCH_TOKENS = {"cpu": 512, "accelerator": 8192}
HEAD_PAIRS = 1024
JOINT_BATCH = 16


class Comet:
    """`model` is a hub name, a folder or a checkpoint. `device` defaults to a GPU, if any."""

    def __init__(self, model: str, device: str | None = None) -> None:
        self._device = choose_device(device)
        self._model = load_comet(model).to(self._device)
        use_onednn(self._model)

        kind = type(self._model).__name__
        self._separable = kind == "RegressionMetric"
        inputs = self._model.hparams.get("input_segments", ["ref"])
        self._reads_references = kind != "ReferencelessRegression" and "ref" in inputs
        if not self._reads_references:
            logger.warning(
                "the COMET model %s reads no references: it scores each translation on its own, "
                "against the source",
                model,
            )
        elif not self._separable:
            logger.warning(
                "the COMET model %s is a %s, whose embeddings we cannot reuse: scoring pair by "
                "pair, which is slow",
                model,
                kind,
            )

    @torch.inference_mode()
    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        compute = self._separate_matrices if self._separable else self._joint_matrices
        matrices: list[Matrix] = []
        # The blocks of one pool come together, and share many of their strings.
        for source, group in groupby(batch, key=lambda comparison: comparison.source):
            if source is None:
                raise WumbrError("the COMET utility needs the source text")
            matrices += compute(source, list(group))
        return matrices

    @torch.inference_mode()
    def score(self, triples: Sequence[tuple[str, str, str]]) -> Matrix:
        """The score of each (source, translation, reference). Memory grows with their number."""
        if not self._separable:
            return self._score_jointly(triples)
        embeddings = self._embed([text for triple in triples for text in triple])
        return _scaled(self._model.estimate(*embeddings.unflatten(0, (-1, 3)).unbind(1)).score)

    def _separate_matrices(self, source: str, group: list[Comparison]) -> Iterator[Matrix]:
        sides = [[source], *(side for each in group for side in (each.candidates, each.references))]
        embeddings = self._embed([text for side in sides for text in side])
        of_source, *of_sides = embeddings.split([len(side) for side in sides])
        for candidates, references in zip(of_sides[::2], of_sides[1::2], strict=True):
            yield _scaled(self._head(of_source, candidates, references))

    def _joint_matrices(self, source: str, group: list[Comparison]) -> Iterator[Matrix]:
        for each in group:
            triples = list(product([source], each.candidates, each.references))
            yield self._score_jointly(triples).reshape(len(each.candidates), -1)

    def _embed(self, texts: Sequence[str]) -> torch.Tensor:
        """[texts, D], through COMET's own truncation, layer mixing and pooling."""
        encoder = self._model.encoder
        row = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        distinct = list(row)
        tokens = encoder.tokenizer(distinct, truncation=True, max_length=encoder.max_positions)
        lengths = [len(ids) for ids in tokens["input_ids"]]
        embeddings = torch.empty(len(distinct), encoder.output_units, device=self._device)
        budget = BATCH_TOKENS["cpu" if self._device.type == "cpu" else "accelerator"]
        for batch in _batches_by_length(lengths, budget):
            inputs = encoder.prepare_sample([distinct[index] for index in batch]).to(self._device)
            embeddings[batch] = self._model.get_sentence_embedding(
                inputs["input_ids"], inputs["attention_mask"]
            )
        return embeddings[[row[text] for text in texts]]

    def _head(self, s: torch.Tensor, c: torch.Tensor, r: torch.Tensor) -> torch.Tensor:
        """`model.estimate` for all pairs: source [1, D], candidates [C, D], references [R, D].

        The first layer reads (c, r, c·r, |c − r|, c·s, |c − s|). Four of these six blocks depend on
        one side alone, so they are multiplied once for each string instead of once for each pair.
        """
        layers = self._model.estimator.ff
        first, rest = layers[0], layers[1:]
        w_c, w_r, w_cr, w_cs = self._first_layer_blocks
        of_candidate = linear(c, w_c, first.bias) + linear(_compare(c, s), w_cs)  # [C, H]
        of_reference = linear(r, w_r)  # [R, H]

        scores = c.new_empty(len(c), len(r))
        step = max(1, HEAD_PAIRS // len(r))
        for start in range(0, len(c), step):
            rows = slice(start, start + step)
            hidden = linear(_compare(c[rows, None], r), w_cr)  # [rows, R, H]
            scores[rows] = rest(hidden.add_(of_candidate[rows, None]).add_(of_reference))[..., 0]
        return scores

    @cached_property
    def _first_layer_blocks(self) -> list[torch.Tensor]:
        widths = [count * self._model.encoder.output_units for count in (1, 1, 2, 2)]
        return [part.contiguous() for part in self._model.estimator.ff[0].weight.split(widths, 1)]

    def _score_jointly(self, triples: Sequence[tuple[str, str, str]]) -> Matrix:
        """What `model.predict` computes, without starting a Lightning trainer for each pool."""
        if not self._reads_references:
            triples = [(source, text, "") for source, text, _ in triples]
        distinct = sorted(dict.fromkeys(triples), key=lambda triple: sum(map(len, triple)))
        scores: dict[tuple[str, str, str], float] = {}
        for start in range(0, len(distinct), JOINT_BATCH):
            batch = distinct[start : start + JOINT_BATCH]
            samples = [{"src": s, "mt": c, "ref": r} for s, c, r in batch]
            inputs = self._model.prepare_for_inference(samples)
            inputs = self._model.transfer_batch_to_device(inputs, self._device, 0)
            scores.update(zip(batch, _scaled(self._model.predict_step(inputs).scores), strict=True))
        return np.array([scores[triple] for triple in triples])


def _compare(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.cat([a * b, (a - b).abs()], dim=-1)


def _scaled(scores: torch.Tensor) -> Matrix:
    return 100 * scores.cpu().numpy().astype(np.float64)


def _batches_by_length(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Indices in batches of like length, each within `budget` tokens when padded, or of one."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > budget:
            yield batch
            batch = []
        batch.append(index)
    yield batch
