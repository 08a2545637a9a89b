"""Finds the model's settings that differ from a checkpoint's.

fairseq checks only the weights' shapes, which head counts, activations and scales leave alone.
"""

import argparse
import copy
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_REGISTRY
from omegaconf import OmegaConf

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.plugin.loading import stored_model

logger = logging.getLogger(__name__)

# These act only in training, so the weights still mean the same.
_REGULARISES = re.compile(r"dropout|layerdrop|quant_noise|^mask_|freez|grad_mult")
# These concern memory, devices, files that are read once, and the longest input.
_IRRELEVANT = re.compile(
    r"_activations$|^min_params_to_wrap$|^tpu$|^ddp_backend$|^export$|^data$|_path$"
    r"|pretrained_|^w2v_args|positions$|^tokens_per_sample$|(^|_)_name$|^arch$"
)
# Fine-tuning prunes a model, or gives it a new head, on purpose.
_FOR_FINE_TUNING = re.compile(
    r"^(en|de)coder_layers$|_to_keep$|_to_remove$|_reg_scale_factor$|^pooler_|classification_head"
)
# Weights that were shared compute the same once each has its own copy.
_SHARES = re.compile(r"^(share|tie|tied)_")


def check_resumed_model(cfg: Any, state: Mapping[str, Any]) -> None:
    """`cfg` is this run's model configuration."""
    saved = stored_model(state)
    differences = _differences(saved, cfg)
    old_arch, arch = _arch(saved), _arch(cfg)
    if ARCH_MODEL_REGISTRY.get(old_arch) is not ARCH_MODEL_REGISTRY.get(arch):
        differences = {"arch": (old_arch, arch)}
    serious = []
    for name, (before, now) in differences.items():
        if _REGULARISES.search(name):
            logger.info("%s: the new value applies", _change(name, before, now))
        else:
            serious.append(_change(name, before, now))
    if serious:
        raise WumbrError(
            f"it is a run of another model: {', '.join(serious)}; use the flags that it was"
            " trained with"
        )


def changes_of_meaning(cfg: Any, state: Mapping[str, Any]) -> list[str]:
    """What would make the weights in `state` compute something else, if they were fine-tuned."""
    changes = []
    for name, (before, now) in _differences(stored_model(state), cfg).items():
        is_untied = _SHARES.search(name) and not now
        if not (is_untied or _REGULARISES.search(name) or _FOR_FINE_TUNING.search(name)):
            changes.append(_change(name, before, now))
    return changes


def _change(name: str, before: object, now: object) -> str:
    return f"{spelled(name)} was {before} and is now {now}"


def _arch(settings: Any) -> str:
    flat = flattened(settings)
    return str(flat.get("_name") or flat.get("arch"))


def _differences(saved: Any, current: Any) -> dict[str, tuple[Any, Any]]:
    old_arch, arch = _arch(saved), _arch(current)
    before, now = flattened(_with_defaults(saved, old_arch)), flattened(current)
    for settings in (before, now):
        if settings.get("share_all_embeddings"):  # which not every checkpoint spells out
            settings["share_decoder_input_output_embed"] = True

    # A namespace holds every other flag of the command too.
    names = _flags_of(arch) if isinstance(current, argparse.Namespace) else set(now)
    # fairseq-train leaves out a flag that was not given. Older releases and hydra leave out others.
    is_same_class = ARCH_MODEL_REGISTRY.get(old_arch) is ARCH_MODEL_REGISTRY.get(arch)
    is_like_ours = is_same_class and isinstance(saved, argparse.Namespace) and "_name" in before
    if not (is_like_ours and isinstance(current, argparse.Namespace)):
        names &= before.keys() & now.keys()

    differences = {}
    for name in sorted(names):
        old, new = before.get(name), now.get(name)
        # Absent, None and False all mean off.
        if old != new and (old or new) and not _IRRELEVANT.search(name):
            differences[name] = old, new
    return differences


def _with_defaults(saved: Any, arch: str) -> Any:
    """As fairseq loads it. An old checkpoint lacks the flags that were invented after it."""
    if not isinstance(saved, argparse.Namespace) or arch not in ARCH_CONFIG_REGISTRY:
        return saved
    completed = copy.copy(saved)
    with suppress(AttributeError, TypeError):
        ARCH_CONFIG_REGISTRY[arch](completed)
    return argparse.Namespace(**vars(completed) | vars(saved))


def _flags_of(arch: str) -> set[str]:
    parser = argparse.ArgumentParser(add_help=False)
    ARCH_MODEL_REGISTRY[arch].add_args(parser)
    names = {action.dest for action in parser._actions}
    # An architecture also sets some that have no flag.
    defaults = argparse.Namespace()
    try:
        ARCH_CONFIG_REGISTRY[arch](defaults)
    except (AttributeError, TypeError):
        logger.debug("%s needs flags to give its defaults; comparing those set so far", arch)
    return names | set(vars(defaults))


def flattened(settings: Any, prefix: str = "") -> dict[str, Any]:
    """hydra's `encoder.embed_dim` becomes `encoder_embed_dim`, as the flag has it."""
    if OmegaConf.is_config(settings):
        settings = OmegaConf.to_container(settings, resolve=True, enum_to_str=True)
    elif isinstance(settings, argparse.Namespace):
        settings = vars(settings)
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{name}_")
        else:
            flat[f"{prefix}{name}"] = value
    return flat
