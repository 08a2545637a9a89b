"""Refuses a checkpoint whose task would lose its language tags, which gives fluent nonsense."""

import ast
import logging
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from fairseq import tasks

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.plugin.loading import stored_task
from fairseq_wumbr.plugin.read_once import read_once
from fairseq_wumbr.posterior.checkpoint import blaming

logger = logging.getLogger(__name__)

# The settings that say where the tags go.
TAG_SETTINGS = ("encoder_langtok", "decoder_langtok", "lang_tok_replacing_bos_eos", "prepend_bos")
# The methods through which a task decides what a model reads and how it searches.
INFERENCE = ("load_dataset", "build_dataset_for_inference", "build_generator", "inference_step")


def check_trained_task(path: str, args: Namespace) -> None:
    """`--model-overrides` changes what the checkpoint says, for a user who knows better."""
    state = read_once(path)
    with blaming(path):
        stored = stored_task(state)
    stored |= _overrides(args.model_overrides)
    trained, given = str(stored["task"]), args.mbr_task
    if trained == given:
        _check_tags(path, stored, args)
    elif _may_stand_in(given, trained):
        logger.warning("%s was trained with --task %s, and is decoded as %s", path, trained, given)
    else:
        raise WumbrError(
            f"{path} was trained with --task {trained}, not {given}; give that task and its flags,"
            f" or insist with --model-overrides \"{{'task': '{given}'}}\""
        )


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
