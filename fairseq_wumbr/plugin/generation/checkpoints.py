"""Checks that the checkpoints of `--path` fit the task, before fairseq loads them.

With the wrong dictionaries or language tags, a model either crashes or writes fluent nonsense.
"""

import ast
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils, models, tasks, utils
from fairseq.models.bart import BARTModel, mbart_large_architecture

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.plugin.dictionaries import dictionary_mismatch
from fairseq_wumbr.plugin.language_tags import (
    DATA_TAGS_SETTING,
    languages,
    tag_mismatch,
    takes_langs,
)
from fairseq_wumbr.plugin.loading import architecture_of, read_once, stored_task
from fairseq_wumbr.posterior.checkpoint import blaming
from fairseq_wumbr.posterior.learned import TABLES, fingerprint, read_record
from fairseq_wumbr.posterior.shadow_weights import drop_shadows

# Some of mBART-50's checkpoints name this architecture, which fairseq released as `mbart_large`.
# The user's own --user-dir may have registered it already, for the same reason.
if "denoising_large" not in models.ARCH_MODEL_REGISTRY:
    models.register_model_architecture("bart", "denoising_large")(mbart_large_architecture)


def checkpoint_paths(path: str, suffix: str) -> list[str]:
    """The files that fairseq will load."""
    return [
        checkpoint_utils.get_maybe_sharded_checkpoint_filename(name, suffix, 0, 1)
        for name in utils.split_paths(path)
    ]


def check_dictionaries(path: str, data: str, source: Any, target: Any) -> None:
    state = read_once(path)
    dictionaries = {"source": source, "target": target}
    for side, dictionary in dictionaries.items():
        table = state["model"].get(TABLES[side])
        if table is None or len(table) == len(dictionary):
            continue
        with blaming(path):
            if len(table) == len(dictionary) + 1 and _drops_mask_row(state, dictionary):
                continue
            is_multilingual = takes_langs(stored_task(state))
        languages_hint = ", and all its languages in --langs" if is_multilingual else ""
        raise WumbrError(
            f"{path} was trained with a {side} dictionary of {len(table)} symbols, but the one in"
            f" {data} has {len(dictionary)}; give the data folder and language pair that it was"
            f" trained on{languages_hint}"
        )
    if mismatch := dictionary_mismatch(path, state, dictionaries):
        raise WumbrError(
            f"{path} was trained with {mismatch}, unlike the one in {data}; give the data folder"
            " and language pair that it was trained on. If you changed its embeddings to match,"
            " put the new dictionaries beside it, and delete any 'wumbr_dictionaries' in it"
        )


def _drops_mask_row(state: Mapping[str, Any], dictionary: Any) -> bool:
    """Whether fairseq will cut off the table's last row as it loads the model.

    BART does so if the task has no <mask>, which only pre-training needs. A checkpoint that records
    its dictionaries was trained with the whole table, so there the missing symbol is a mistake.
    """
    is_bart = models.ARCH_MODEL_REGISTRY.get(architecture_of(state)) is BARTModel
    return is_bart and "<mask>" not in dictionary and not read_record(state)


def identify(path: str) -> CheckpointId:
    """A checkpoint's name and the fingerprint of its weights, for the pool file.

    The fingerprint is the same for `checkpoint_last.pt`, that epoch's file and an exported copy.
    The name keeps only the last folder, since pool files are shared with others.
    """
    weights = drop_shadows(read_once(path)["model"])
    # Half precision, so that `wumbr export --half` changes nothing.
    heads = (weights[name].reshape(-1)[:256].half() for name in sorted(weights) if "weight" in name)
    return CheckpointId("/".join(Path(path).absolute().parts[-2:]), f"{fingerprint(heads):08x}")


# The task that a checkpoint was trained with, and its language tags


# The settings that say where the tags go.
TAG_SETTINGS = ("encoder_langtok", "decoder_langtok", "lang_tok_replacing_bos_eos", "prepend_bos")
# The methods through which a task decides what a model reads and how it searches.
INFERENCE = ("load_dataset", "build_dataset_for_inference", "build_generator", "inference_step")


def match_trained_task(path: str, args: Namespace) -> None:
    """Refuse a task or tags other than in training. `--model-overrides` can overrule this.

    Flags of a multilingual task that were left out, and that the checkpoint settles, are filled in.
    """
    state = read_once(path)
    if any(".moe_layer." in name for name in state["model"]):
        raise WumbrError(
            f"{path} is a mixture of experts, which fairseq 0.12.2 cannot build; use one of"
            " NLLB-200's dense models"
        )
    with blaming(path):
        stored = stored_task(state)
    stored |= _overrides(args.model_overrides)
    trained, given = str(stored["task"]), args.mbr_task
    if trained != given and not _may_stand_in(given, trained):
        raise WumbrError(
            f"{path} was trained with --task {trained}, not {given}; give that task and its flags,"
            f" or insist with --model-overrides \"{{'task': '{given}'}}\""
        )
    _check_tags(path, stored, args)
    if takes_langs(vars(args)):
        _complete_multilingual_flags(stored, args)
    if mismatch := tag_mismatch(stored, vars(args)):
        raise WumbrError(f"{path} was trained with {mismatch}")


def _complete_multilingual_flags(stored: Mapping[str, Any], args: Namespace) -> None:
    """Supply what a user of NLLB-200 would have to copy out, such as its 202 languages in order."""
    if stored.get(DATA_TAGS_SETTING):
        setattr(args, DATA_TAGS_SETTING, True)
    # Without a list of languages, the task takes those of --lang-pairs.
    goes_by_pairs = args.lang_pairs and not stored.get("langs")
    if not (args.langs or args.lang_dict or goes_by_pairs):
        args.langs = languages(stored) or None
    # Once the languages are listed, decoding has no use for the pairs, but the task demands them.
    if args.lang_pairs is None and (args.langs or args.lang_dict):
        args.lang_pairs = f"{args.source_lang}-{args.target_lang}"

    # NLLB-200 comes with one file for all languages.
    folder = Path(utils.split_paths(args.data)[0])
    is_named = args.fixed_dictionary or args.source_dict or args.target_dict
    has_own = (folder / f"dict.{args.source_lang}.txt").is_file()
    if not is_named and not has_own and (folder / "dictionary.txt").is_file():
        args.fixed_dictionary = str(folder / "dictionary.txt")


def _overrides(text: str) -> dict[str, Any]:
    try:
        overrides = ast.literal_eval(text)
    except (SyntaxError, ValueError):
        overrides = None
    if not isinstance(overrides, dict):
        raise WumbrError(f"--model-overrides must be a Python dict of literals, not {text}")
    if not isinstance(overrides.get("task", ""), str):
        return overrides.pop("task") | overrides  # fairseq's form for one group's settings
    return overrides


def _may_stand_in(given: str, trained: str) -> bool:
    """Whether the task `given` can decode a model of the task `trained`."""
    if trained not in tasks.TASK_REGISTRY:
        return False
    now, then = tasks.get_task(given), tasks.get_task(trained)
    if issubclass(now, then) and not now.__module__.startswith("fairseq."):
        return True  # a third party's way to decode that task's models
    return all(getattr(now, method) is getattr(then, method) for method in INFERENCE)


def _check_tags(path: str, stored: Mapping[str, Any], args: Namespace) -> None:
    if getattr(args, "langtoks", None):  # overrides the flags below
        return
    for name in TAG_SETTINGS:
        if name not in stored or not hasattr(args, name):
            continue
        then = stored[name] or None
        if then == (getattr(args, name) or None):
            continue
        flag = spelled(name) if then in (None, True) else f"{spelled(name)} {then}"
        if then is None:
            raise WumbrError(f"{path} was trained without {flag}; drop that flag")
        raise WumbrError(f"{path} was trained with {flag}; give that flag")
