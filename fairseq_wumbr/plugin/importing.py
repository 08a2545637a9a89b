"""Writes a published model's folder: a fairseq checkpoint, its dictionaries and its tokenizer."""

from pathlib import Path
from typing import Any

import torch
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf
from torch import Tensor

from fairseq_wumbr.posterior.learned import DICTIONARIES_KEY, make_record
from fairseq_wumbr.published.architecture import Architecture
from fairseq_wumbr.published.imported_model import FLAGS_FILE, SETTINGS_FILE, SIDES, Settings
from fairseq_wumbr.published.tokenizer import FAIRSEQ_SYMBOLS
from fairseq_wumbr.published.vocabulary import Vocabulary
from fairseq_wumbr.published.weights import OUTPUT_TABLE, SOURCE_TABLE, TARGET_TABLE


def write_model(
    folder: Path,
    architecture: Architecture,
    weights: dict[str, Tensor],
    vocabulary: Vocabulary,
    settings: Settings,
) -> None:
    flags = architecture.fairseq_flags() + _tying_flags(weights, vocabulary)
    symbols = dict(zip(SIDES, (vocabulary.source, vocabulary.target), strict=True))
    files = {
        **vocabulary.files,
        **{f"dict.{side}.txt": _dictionary(symbols[side]) for side in SIDES},
        SETTINGS_FILE: settings.as_json(),
        FLAGS_FILE: "".join(f"{flag}\n" for flag in flags).encode(),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)

    state = {
        "cfg": _stored_settings(flags),
        "model": weights,
        DICTIONARIES_KEY: make_record(symbols),
        # fairseq's loader expects the traces of a training run. These say that it has not begun.
        "optimizer_history": [
            {
                "criterion_name": "CrossEntropyCriterion",
                "optimizer_name": "FairseqAdam",
                "lr_scheduler_state": {"best": None},
                "num_updates": 0,
            }
        ],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }
    # Given a path, torch would turn a full disk into an error that does not say so.
    with (folder / "model.pt").open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            raise error.__context__ or error from None


def _tying_flags(weights: dict[str, Tensor], vocabulary: Vocabulary) -> list[str]:
    if weights[OUTPUT_TABLE] is not weights[TARGET_TABLE]:
        return []
    if weights[SOURCE_TABLE] is weights[TARGET_TABLE] and vocabulary.source == vocabulary.target:
        return ["--share-all-embeddings"]
    return ["--share-decoder-input-output-embed"]


def _dictionary(symbols: list[str]) -> bytes:
    """The symbols' counts were not published, and a model does not need them."""
    return "".join(f"{symbol} 1\n" for symbol in symbols[len(FAIRSEQ_SYMBOLS) :]).encode()


def _stored_settings(flags: list[str]) -> Any:
    """What `fairseq-train` would store in a checkpoint, given these flags."""
    words = [".", f"--source-lang={SIDES[0]}", f"--target-lang={SIDES[1]}", *flags]
    args = options.parse_args_and_arch(options.get_training_parser(), words)
    cfg = convert_namespace_to_omegaconf(args)
    return OmegaConf.to_container(cfg, resolve=True, enum_to_str=True)
