"""Cosines between the embeddings of a sentence-transformers model, scaled to 100."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.pretrained import (
    EmbeddingCache,
    as_scores,
    batches_by_length,
    choose_device,
    finite,
    in_groups,
    loading,
    prepare,
    stacked,
)
from fairseq_wumbr.utilities.protocol import Comparison, Matrix, Query


class SentenceEncoder:
    """`model` is a hub name or a folder. `kind` is what an error calls it."""

    def __init__(
        self,
        model: str,
        device: str | None = None,
        precision: str = "float32",
        kind: str = "embedding",
    ):
        self._device = choose_device(device)
        with loading(kind, model, extra="labse"):
            from sentence_transformers import SentenceTransformer

            _refuse_own_code(Path(model))
            self._model = SentenceTransformer(model, device=str(self._device))
        prepare(self._model, self._device, precision)
        #: Gives a unit vector for each string.
        self.embed = EmbeddingCache(self._encode).get

    def _encode(self, texts: list[str]) -> Iterator[tuple[str, Tensor]]:
        for batch in batches_by_length(self._lengths(texts), self._device):
            own = [texts[index] for index in batch]
            vectors = self._model.encode(
                own, batch_size=len(own), convert_to_tensor=True, show_progress_bar=False
            )
            yield from zip(own, torch.nn.functional.normalize(finite(vectors)), strict=True)

    def _lengths(self, texts: list[str]) -> list[int]:
        """Lengths in tokens. The library would batch by characters, which needs more padding."""
        tokenizer = getattr(self._model, "tokenizer", None)
        if not callable(tokenizer):  # a model of word vectors, which pads nothing
            return [1] * len(texts)
        tokens = tokenizer(texts, truncation=True, max_length=self._model.max_seq_length)
        return [len(ids) for ids in tokens["input_ids"]]

    def score(self, pairs: Sequence[tuple[str, ...]]) -> Matrix:
        """The cosine of each pair of strings. Memory grows with their number."""
        unit = self.embed(text for pair in pairs for text in pair)
        return as_scores(torch.stack([unit[first] @ unit[second] for first, second in pairs]))


def _refuse_own_code(folder: Path) -> None:
    """Refuse a model that names classes of its own.

    sentence-transformers refuses those for a model on the hub, but imports them for a local folder.
    """
    if not folder.is_dir():
        return
    for path in folder.rglob("*.json"):
        if path.name == "modules.json":
            classes = [module["type"] for module in json.loads(path.read_bytes())]
        elif path.name in ("router_config.json", "config.json"):
            classes = list(json.loads(path.read_bytes()).get("types", {}).values())
        elif path.name == "wordembedding_config.json":
            classes = [json.loads(path.read_bytes())["tokenizer_class"]]
        else:
            continue
        for name in classes:
            if not name.startswith("sentence_transformers."):
                raise WumbrError(f"{path} names the class {name}, which could run any code")


class Embedding:
    """A utility: the cosine between a candidate and a reference."""

    def __init__(self, encoder: SentenceEncoder):
        self._encoder = encoder

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        matrices = []
        for group, texts in in_groups(batch, lambda each: each.texts):
            unit = self._encoder.embed(texts)
            for each in group:
                cosines = stacked(unit, each.candidates) @ stacked(unit, each.references).T
                matrices.append(as_scores(cosines))
        return matrices


class Similarity:
    """A scorer: the cosine between a candidate and the source."""

    def __init__(self, encoder: SentenceEncoder):
        self._encoder = encoder

    def scores(self, batch: Sequence[Query]) -> list[Matrix]:
        scores = []
        for group, texts in in_groups(batch, lambda each: [each.source or "", *each.candidates]):
            unit = self._encoder.embed(texts)
            for each in group:
                scores.append(as_scores(stacked(unit, each.candidates) @ unit[each.source or ""]))
        return scores
