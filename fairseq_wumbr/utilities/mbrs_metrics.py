"""The metrics of the mbrs package, such as BLEURT and MetricX, on their own scales.

A metric for which lower is better is negated.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import fields
from enum import Enum
from typing import Any

import numpy as np
import torch

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.pretrained import (
    choose_device,
    first_line,
    keeping_root_logger,
    loading,
)
from fairseq_wumbr.utilities.protocol import Comparison, Matrix, Query

_PRECISION_FIELDS = {"float16": "fp16", "bfloat16": "bf16"}


class _Adapter:
    def __init__(self, name: str, metric: Any):
        self._name, self._metric = name, metric

    @torch.inference_mode()
    def _call(self, method: Callable[..., torch.Tensor], *arguments: object) -> Matrix:
        try:
            with warnings.catch_warnings():
                # mbrs causes this warning when it pads BLEURT's input, but has truncated already.
                warnings.filterwarnings("ignore", message="`max_length` is ignored")
                values = method(*arguments).double().cpu().numpy()
        except ValueError as error:  # such as MetricX-24's, when it has no source
            raise WumbrError(f"mbrs:{self._name} failed: {first_line(error)}") from None
        if not np.isfinite(values).all():
            raise WumbrError(f"mbrs:{self._name} gave NaN or infinity; choose another utility")
        return values if self._metric.HIGHER_IS_BETTER else -values


class MbrsUtility(_Adapter):
    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        pairwise = self._metric.pairwise_scores
        return [
            self._call(pairwise, list(each.candidates), list(each.references), each.source)
            for each in batch
        ]


class MbrsScorer(_Adapter):
    def scores(self, batch: Sequence[Query]) -> list[Matrix]:
        if any(each.source is None for each in batch):
            raise WumbrError(f"mbrs:{self._name} needs the source text")
        texts = [text for each in batch for text in each.candidates]
        sources = [each.source for each in batch for _ in each.candidates]
        values = self._call(self._metric.scores, texts, sources).reshape(-1)
        return np.split(values, np.cumsum([len(each.candidates) for each in batch])[:-1])


def load_mbrs(
    name: str, config: str | None, device: str | None, precision: str
) -> MbrsUtility | MbrsScorer:
    """`config` is `KEY=VALUE,…`, for the fields of the metric's own `Config`."""
    on_cpu = choose_device(device).type == "cpu"
    with loading("mbrs", name), keeping_root_logger():
        from mbrs.metrics import MetricReferenceless, Metrics, get_metric

        if name not in Metrics.__members__:
            raise WumbrError(f"mbrs has only {', '.join(Metrics.__members__)}")
        kind = get_metric(name)
        defaults = {each.name: each.default for each in fields(kind.Config)}
        values: dict[str, Any] = {"cpu": on_cpu} if "cpu" in defaults else {}
        if half := _PRECISION_FIELDS.get(precision):
            if on_cpu or half not in defaults:
                raise WumbrError(f"mbrs cannot run it in {precision} here; use float32")
            values[half] = True
        own = kind.Config(**values | _parse_config(config, defaults))
        _repair_sentencepiece()
        try:
            metric = kind(own)
        except KeyError as error:  # BLEURT and MetricX look their model up in a table
            if error.args != (getattr(own, "model", None),):
                raise
            raise WumbrError(f"mbrs does not know {own.model}; give its name on the hub") from None
    adapter = MbrsScorer if isinstance(metric, MetricReferenceless) else MbrsUtility
    return adapter(name, metric)


def _repair_sentencepiece() -> None:
    """Let MetricX's tokenizer load, which reads a SentencePiece model through protobuf.

    Recent sentencepiece ships a schema that needs protobuf 5, but mbrs installs COMET, which pins
    protobuf at 4. transformers ships a copy of the schema that works with that version.
    """
    import sentencepiece

    try:
        import sentencepiece.sentencepiece_model_pb2
    except ImportError:
        from transformers.utils import sentencepiece_model_pb2_new

        sentencepiece.sentencepiece_model_pb2 = sentencepiece_model_pb2_new


def _parse_config(config: str | None, defaults: dict[str, Any]) -> dict[str, Any]:
    import yaml

    values: dict[str, Any] = {}
    for item in config.split(",") if config else ():
        key, equals, text = (part.strip() for part in item.partition("="))
        if not equals or key not in defaults:
            raise WumbrError(
                f"its config has no {item!r}; give KEY=VALUE with the keys {', '.join(defaults)}"
            )
        default = defaults[key]
        if isinstance(default, Enum):
            if text not in (choices := type(default).__members__):
                raise WumbrError(f"{key} in its config must be one of {', '.join(choices)}")
            values[key] = choices[text]
        else:
            values[key] = text if isinstance(default, str) else yaml.safe_load(text)
    return values
