"""Writes a published model in fairseq's formats: its folder, and binarised data for it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from fairseq import options
from fairseq.data import Dictionary, indexed_dataset
from fairseq.dataclass.configs import FairseqConfig
from omegaconf import OmegaConf
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.posterior.learned import DICTIONARIES_KEY, make_record
from fairseq_wumbr.published.architecture import Architecture
from fairseq_wumbr.published.imported_model import (
    FLAGS_FILE,
    SETTINGS_FILE,
    SIDES,
    ImportedModel,
    Settings,
)
from fairseq_wumbr.published.tokenizer import FAIRSEQ_SYMBOLS, Tokenizer
from fairseq_wumbr.published.vocabulary import Vocabulary
from fairseq_wumbr.published.weights import OUTPUT_TABLE, SOURCE_TABLE, TARGET_TABLE

logger = logging.getLogger(__name__)

# The task's settings that the checkpoint stores. fairseq gives the others their defaults.
TASK_SETTINGS = (
    "data",
    "source_lang",
    "target_lang",
    "max_source_positions",
    "max_target_positions",
)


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
    return "".join(f"{symbol} 0\n" for symbol in symbols[len(FAIRSEQ_SYMBOLS) :]).encode()


def _stored_settings(flags: list[str]) -> Any:
    """The checkpoint's settings for these flags, in the form that `fairseq-train` stores."""
    words = [".", f"--source-lang={SIDES[0]}", f"--target-lang={SIDES[1]}", *flags]
    args = options.parse_args_and_arch(options.get_training_parser(), words)
    args._name = args.arch
    task = {name: getattr(args, name) for name in TASK_SETTINGS} | {"_name": args.task}
    defaults = OmegaConf.structured(FairseqConfig)
    cfg: Any = OmegaConf.to_container(defaults, resolve=True, enum_to_str=True)
    return cfg | {"model": args, "task": task}


# Binarised data


def write_data(
    folder: Path,
    model: ImportedModel,
    languages: tuple[str, str],
    texts: Mapping[str, Sequence[str]],
) -> None:
    """`texts` has each split's file of sources and, if it has one, its file of targets.

    The sentences are stored with their tags, so that fairseq's plain translation task can train on
    them. mBART is the exception: its target's tag starts the decoder, which takes fairseq's task
    for mBART, and that adds the tags itself.
    """
    has_own_task = model.settings.layout == "tag_as_start"
    _copy_all_but_weights(folder, model, languages, has_own_task)
    tags = model.tags(*languages)
    frames = [
        (tags.before_source, ["</s>"] if has_own_task else ["</s>", *tags.after_source]),
        (tags.before_target, ["</s>"]),
    ]
    for place, (side, language) in enumerate(zip(SIDES, languages, strict=True)):
        tokenizer = Tokenizer(model, language, language)
        dictionary = Dictionary.load(str(model.dictionary_file(side)))
        for split, files in texts.items():
            if place < len(files):
                prefix = str(folder / f"{split}.{'-'.join(languages)}.{language}")
                _binarise(files[place], prefix, tokenizer, dictionary, *frames[place])


def _copy_all_but_weights(
    folder: Path, model: ImportedModel, languages: tuple[str, str], has_own_task: bool
) -> None:
    """A checkpoint that is trained on this data then finds here all that it needs to translate."""
    copies = {
        model.tokenizer_file.name: model.tokenizer_file,
        FLAGS_FILE: model.folder / FLAGS_FILE,
    }
    for side, language in zip(SIDES, languages, strict=True):
        copies[f"dict.{side}.txt"] = copies[f"dict.{language}.txt"] = model.dictionary_file(side)
    try:
        files = {name: path.read_bytes() for name, path in copies.items()}
    except OSError as error:
        raise WumbrError(
            f"cannot read {error.filename}: {error.strerror}; run `wumbr import` again"
        ) from None
    if has_own_task:
        flags = f"--task=translation_from_pretrained_bart\n--langs={','.join(languages)}\n"
        files[FLAGS_FILE] += flags.encode()
    pair = {"source_lang": languages[0], "target_lang": languages[1]}
    files[SETTINGS_FILE] = msgspec.structs.replace(model.settings, **pair).as_json()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _binarise(
    file: str,
    prefix: str,
    tokenizer: Tokenizer,
    dictionary: Any,
    before: list[str],
    after: list[str],
) -> None:
    builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(dictionary))
    lines = tokens = unknown = 0
    for line in read_lines(file):
        ids = [dictionary.index(each) for each in (*before, *tokenizer.symbols(line), *after)]
        builder.add_item(torch.tensor(ids))
        lines, tokens, unknown = lines + 1, tokens + len(ids), unknown + ids.count(dictionary.unk())
    builder.finalize(f"{prefix}.idx")
    share = f"{unknown / tokens:.2%}"
    logger.info("%s: %d lines, %d tokens, %s of them unknown", file, lines, tokens, share)
