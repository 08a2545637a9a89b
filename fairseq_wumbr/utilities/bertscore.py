"""BERTScore's F1 (Zhang et al. 2020), scaled to 100, without idf weights or a baseline."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.encoding import EmbeddingCache, batches_by_length, in_groups
from fairseq_wumbr.utilities.pretrained import as_scores, choose_device, finite, loading, prepare
from fairseq_wumbr.utilities.protocol import Comparison, Matrix
from fairseq_wumbr.utilities.token_aggregation import aggregated_f1
from fairseq_wumbr.utilities.token_matching import Tokens, f1_matrix

# The layer that agreed best with people, as BERTScore's authors report it.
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
    logging.set_verbosity_error()  # or it lists the weights of the layers that we leave out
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
        # Otherwise a word is another token at the start of a text.
        tokenizer = AutoTokenizer.from_pretrained(
            name, add_prefix_space=True, trust_remote_code=False
        )
    if tokenizer.pad_token_id is None:
        raise WumbrError("it cannot pad; name a plain encoder, such as BERT or XLM-R")
    if tokenizer.model_max_length > config.max_position_embeddings:
        # It names no limit. RoBERTa's kin leave their first two positions unused.
        tokenizer.model_max_length = config.max_position_embeddings - 2
    return tokenizer, model
