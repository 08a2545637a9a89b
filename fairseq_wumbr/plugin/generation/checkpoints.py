"""Checks that the checkpoints of `--path` fit the task, before fairseq loads them.

With the wrong dictionaries or language tags, a model either crashes or writes fluent nonsense.
"""

import ast
import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils, tasks, utils

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.plugin.dictionaries import dictionary_mismatch
from fairseq_wumbr.plugin.loading import read_once, stored_task
from fairseq_wumbr.posterior.checkpoint import blaming
from fairseq_wumbr.posterior.learned import TABLES, fingerprint
from fairseq_wumbr.posterior.shadow_weights import drop_shadows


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
        if table is not None and len(table) != len(dictionary):
            raise WumbrError(
                f"{path} was trained with a {side} dictionary of {len(table)} symbols, but the"
                f" one in {data} has {len(dictionary)}; give the data folder and language pair that"
                " it was trained on"
            )
    if mismatch := dictionary_mismatch(path, state, dictionaries):
        raise WumbrError(
            f"{path} was trained with {mismatch}, unlike the one in {data}; give the data folder"
            " and language pair that it was trained on. If you changed its embeddings to match,"
            " put the new dictionaries beside it, and delete any 'wumbr_dictionaries' in it"
        )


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


def check_trained_task(path: str, args: Namespace) -> None:
    """Refuse a task or tags other than in training. `--model-overrides` can overrule this."""
    state = read_once(path)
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
    _check_language_order(path, stored, vars(args))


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


def _check_language_order(path: str, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Tags get their ids in the order of `--langs`, so another order would swap languages."""
    then, now = _languages(stored), _languages(given)
    if then != now and sorted(then) == sorted(now) and not given.get("fixed_dictionary"):
        raise WumbrError(
            f"{path} was trained with its languages in another order; give --langs {','.join(then)}"
        )


def _languages(settings: Mapping[str, Any]) -> list[str]:
    """The languages in the multilingual tasks' order. Empty if their file is not here."""

    def listed(name: str) -> list[str]:
        value = settings.get(name) or []
        return value.split(",") if isinstance(value, str) else list(map(str, value))

    if file := settings.get("lang_dict"):
        if not os.path.isfile(file):
            return []
        with open(file, encoding="utf-8", errors="replace") as lines:
            return [line.strip() for line in lines if line.strip()]
    return listed("langs") or sorted({x for pair in listed("lang_pairs") for x in pair.split("-")})
