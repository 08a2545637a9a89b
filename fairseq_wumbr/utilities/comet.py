"""COMET (Rei et al. 2020) as a utility, a scorer and a metric, scaled to 100.

A regression model encodes source, translation and reference apart, and only its small head sees
them together. So we encode each distinct string once. Other models go through `predict_step`.
"""

import inspect
import logging
import pickle
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.catalogue import DEFAULT_QE_MODEL
from fairseq_wumbr.utilities.pretrained import (
    EmbeddingCache,
    as_scores,
    batches_by_length,
    choose_device,
    finite,
    first_line,
    in_groups,
    keeping_root_logger,
    linear,
    loading,
    prepare,
    stacked,
)
from fairseq_wumbr.utilities.protocol import Comparison, Matrix, Query

logger = logging.getLogger(__name__)

# The pairs that go through a regression model's head at once.
HEAD_PAIRS = 1024
# The batch size for models that encode the texts of a pair together.
JOINT_BATCH = 16


class _Model:
    """`model` is a hub name, a folder or a checkpoint. `device` defaults to a GPU, if any."""

    def __init__(self, model: str, device: str | None, precision: str):
        self._device = choose_device(device)
        self._model = load_comet(model)
        # Only the encoder runs in half precision. The head is small, and rounding it causes ties.
        prepare(self._model.encoder, self._device, precision)
        for part in self._model.children():
            if part is not self._model.encoder:
                prepare(part, self._device, "float32")
        self._model.to(self._device)
        if precision != "float32":
            self._model.encoder.register_forward_hook(lambda _, __, output: _in_float32(output))
        self._kind = type(self._model).__name__
        self._embed = EmbeddingCache(self._encode).get

    def _encode(self, texts: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Each text's embedding, by COMET's own truncation, layer mixing and pooling."""
        encoder = self._model.encoder
        tokens = encoder.tokenizer(texts, truncation=True, max_length=encoder.max_positions)
        for batch in batches_by_length([len(ids) for ids in tokens["input_ids"]], self._device):
            own = [texts[index] for index in batch]
            inputs = encoder.prepare_sample(own).to(self._device)
            vectors = self._model.get_sentence_embedding(
                inputs["input_ids"], inputs["attention_mask"]
            )
            yield from zip(own, vectors.clone(), strict=True)

    def _without_references(self, batch: Sequence[Query]) -> list[Matrix]:
        if self._kind != "ReferencelessRegression":
            return self._jointly([list(product([_source(q)], q.candidates)) for q in batch])
        scores = []
        for group, texts in in_groups(batch, lambda each: [_source(each), *each.candidates]):
            embeddings = self._embed(texts)
            for each in group:
                c = stacked(embeddings, each.candidates)
                s = embeddings[_source(each)].expand_as(c)
                inputs = torch.cat([c, s, _compare(c, s)], dim=1)
                scores.append(as_scores(self._model.estimator(inputs)[:, 0]))
        return scores

    def _jointly(self, lists: Sequence[Sequence[tuple[str, ...]]]) -> list[Matrix]:
        """What `model.predict` computes, without starting a Lightning trainer for each pool.

        An item is (source, translation, reference), or the first two. All lists share the batches.
        """
        distinct = dict.fromkeys(item for items in lists for item in items)
        ordered = sorted(distinct, key=lambda item: sum(map(len, item)))
        scores: dict[tuple[str, ...], float] = {}
        for start in range(0, len(ordered), JOINT_BATCH):
            batch = ordered[start : start + JOINT_BATCH]
            samples = [dict(zip(("src", "mt", "ref"), item, strict=False)) for item in batch]
            inputs = self._model.prepare_for_inference(samples)
            inputs = self._model.transfer_batch_to_device(inputs, self._device, 0)
            values = as_scores(self._model.predict_step(inputs).scores)
            scores.update(zip(batch, values, strict=True))
        return [np.array([scores[item] for item in items]) for items in lists]


class Comet(_Model):
    """COMET as a utility (`matrices`), and as a metric for evaluation (`score`)."""

    def __init__(self, model: str, device: str | None = None, precision: str = "float32"):
        super().__init__(model, device, precision)
        self._separable = self._kind == "RegressionMetric"
        inputs = self._model.hparams.get("input_segments", ["ref"])
        self._reads_references = self._kind != "ReferencelessRegression" and "ref" in inputs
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
                self._kind,
            )

    @torch.inference_mode()
    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        compute = self._separate_matrices if self._separable else self._joint_matrices
        matrices: list[Matrix] = []
        for group, texts in in_groups(batch, lambda each: [_source(each), *each.texts]):
            matrices += compute(group, texts)
        return matrices

    @torch.inference_mode()
    def score(self, triples: Sequence[tuple[str, str, str]]) -> Matrix:
        """The score of each (source, translation, reference). Memory grows with their number."""
        if not self._reads_references:
            queries = [Query([text], source) for source, text, _ in triples]
            return np.concatenate(self._without_references(queries))
        if not self._separable:
            return self._jointly([triples])[0]
        embeddings = self._embed(text for triple in triples for text in triple)
        sides = (stacked(embeddings, side) for side in zip(*triples, strict=True))
        return as_scores(self._model.estimate(*sides).score)

    def _separate_matrices(self, group: list[Comparison], texts: list[str]) -> Iterator[Matrix]:
        embeddings = self._embed(texts)
        for each in group:
            sides = [_source(each)], each.candidates, each.references
            yield as_scores(self._head(*(stacked(embeddings, side) for side in sides)))

    def _joint_matrices(self, group: list[Comparison], _texts: list[str]) -> Iterator[Matrix]:
        if not self._reads_references:
            scores = self._without_references([Query(c.candidates, c.source) for c in group])
            for each, own in zip(group, scores, strict=True):
                yield np.repeat(own[:, None], len(each.references), axis=1)
            return
        lists = [list(product([_source(c)], c.candidates, c.references)) for c in group]
        for each, own in zip(group, self._jointly(lists), strict=True):
            yield own.reshape(len(each.candidates), -1)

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


class CometQe(_Model):
    """COMET as a scorer. The model must work without references, as CometKiwi and XCOMET do."""

    def __init__(self, model: str, device: str | None = None, precision: str = "float32"):
        super().__init__(model, device, precision)
        inputs = self._model.hparams.get("input_segments", [])
        if self._kind != "ReferencelessRegression" and "src" not in inputs:
            raise WumbrError(
                f"the COMET model {model} cannot score without references; use it with the "
                "utility comet, or give cometqe a model such as CometKiwi or XCOMET"
            )

    @torch.inference_mode()
    def scores(self, batch: Sequence[Query]) -> list[Matrix]:
        return self._without_references(batch)


def _source(pool: Comparison | Query) -> str:
    if pool.source is None:
        raise WumbrError("the COMET utility needs the source text")
    return pool.source


def _compare(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """COMET's features of two embeddings: their product, and their absolute difference."""
    return torch.cat([a * b, (a - b).abs()], dim=-1)


def _in_float32(output: Any) -> Any:
    """An encoder's output, with its states in float32."""
    if isinstance(output, dict):
        return {key: _in_float32(value) for key, value in output.items()}
    if isinstance(output, tuple | list):
        return tuple(map(_in_float32, output))
    return finite(output) if torch.is_tensor(output) and output.is_floating_point() else output


# Loading a COMET model from disk or from the Hugging Face hub, without running code in its file.
#
# COMET's own loader leaves the file to Lightning, whose releases before 2.6 unpickle anything. It
# also lets weights that the checkpoint lacks stay random. So we read the file and build the model.


class _Unused:
    """Stands for a class that a checkpoint names, but that scoring does not need."""


# Lightning before 1.5 keyed each callback's state by the callback's class.
_OLD_CALLBACKS: list[Any] = [
    (_Unused, "pytorch_lightning.callbacks.early_stopping.EarlyStopping"),
    (_Unused, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"),
]


def load_comet(name: str) -> Any:
    """Return the `CometModel`, on the CPU and in evaluation mode.

    `name` is a hub name, a folder with `hparams.yaml` and `checkpoints/model.ckpt`, or a checkpoint
    file whose `hparams.yaml` is one folder up, as `comet-train` leaves it.
    """
    with loading("COMET", name):
        return _build(_import_model_classes(), *_locate(name))


def _import_model_classes() -> dict[str, Any]:
    with keeping_root_logger():
        from comet.models import str2model
    return str2model


def _locate(name: str) -> tuple[Path, Path]:
    """The paths of `hparams.yaml` and of the checkpoint."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    # Not resolved: in the hub's cache both files are links into a folder of blobs.
    path = Path(name).absolute()
    if path.is_file():
        return path.parent.parent / "hparams.yaml", path
    files = ["hparams.yaml", "checkpoints/model.ckpt"]
    if not path.is_dir():
        try:
            path = Path(snapshot_download(name, allow_patterns=files))
        except (OSError, ValueError) as error:
            # Offline or behind a mirror, the hub's error does not tell that a model is gated.
            if isinstance(error, GatedRepoError) or name == DEFAULT_QE_MODEL:
                raise WumbrError(
                    f"it is gated, and the Hugging Face hub did not supply it ({first_line(error)})"
                    f"; accept its licence at https://huggingface.co/{name} and set HF_TOKEN to an "
                    "access token of that account, or name a local copy or another model"
                ) from None
            raise WumbrError(
                "there is no such file or folder, and the Hugging Face hub did not supply it "
                f"({first_line(error)}); check the name, or name a local copy"
            ) from None
    return path / files[0], path / files[1]


def _build(classes: dict[str, Any], hparams_path: Path, checkpoint_path: Path) -> Any:
    import yaml

    hparams = yaml.safe_load(hparams_path.read_bytes())
    if not isinstance(hparams, dict) or hparams.get("class_identifier") not in classes:
        raise WumbrError(f"{hparams_path} needs a class_identifier, one of {', '.join(classes)}")
    model_class = classes[hparams["class_identifier"]]

    checkpoint = _read(checkpoint_path)

    # As in COMET, the settings come from the checkpoint. hparams.yaml gives only the class, and a
    # mark for the models that name sparsemax but were trained with softmax.
    settings = {**checkpoint["hyper_parameters"], "load_pretrained_weights": False}
    if hparams.get("layer_transformation") == "sparsemax_patch":
        settings["layer_transformation"] = "softmax"
    # Whether the training machine was offline says nothing about this one.
    settings.pop("local_files_only", None)
    accepted = inspect.signature(model_class).parameters
    model = model_class(**{key: value for key, value in settings.items() if key in accepted})

    # Not strict: older releases of transformers saved buffers and a pooler that are gone.
    weights = checkpoint["state_dict"]
    missing = [key for key, _ in model.named_parameters() if key not in weights]
    if missing:
        raise WumbrError(f"{checkpoint_path} lacks {len(missing)} weights, such as {missing[0]}")
    model.load_state_dict(weights, strict=False)
    return model.eval().requires_grad_(False)


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream, torch.serialization.safe_globals(_OLD_CALLBACKS):
        try:
            checkpoint = torch.load(stream, map_location="cpu", weights_only=True)
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError):
            raise WumbrError(
                "its checkpoint is damaged, or holds objects that could run code when loaded"
            ) from None
    needed = {"hyper_parameters", "state_dict"}
    if not (isinstance(checkpoint, dict) and needed <= checkpoint.keys()):
        raise WumbrError(f"{path} is not a checkpoint that COMET saved")
    return checkpoint
