"""Finds the model's settings that differ from a checkpoint's.

fairseq checks only the weights' shapes, which head counts, activations and scales leave alone.
"""

import argparse
import logging
import re
from collections.abc import Mapping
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


def check_model(cfg: Any, state: Mapping[str, Any], resuming: bool) -> None:
    """`cfg` is this run's model configuration. Fine-tuning may change what resuming may not."""
    serious = []
    for name, (before, now) in _differences(stored_model(state), cfg).items():
        change = f"{spelled(name)} was {before} and is now {now}"
        if not _REGULARISES.search(name):
            serious.append(change)
        elif resuming:
            logger.warning("%s: the new value applies", change)
    if serious and resuming:
        raise WumbrError(
            f"it is a run of another model: {', '.join(serious)}; use the flags that it was"
            " trained with, or give it as --finetune-from-model, with a new --save-dir"
        )
    if serious:
        logger.warning("the weights were trained in another model: %s", ", ".join(serious))


def _differences(saved: Any, current: Any) -> dict[str, tuple[Any, Any]]:
    before, now = _flattened(saved), _flattened(current)
    old_arch, arch = (str(each.get("_name") or each.get("arch")) for each in (before, now))
    if ARCH_MODEL_REGISTRY.get(old_arch) is not ARCH_MODEL_REGISTRY.get(arch):
        return {"arch": (old_arch, arch)}

    # A namespace holds every other flag of the command too.
    names = _flags_of(arch) if isinstance(current, argparse.Namespace) else set(now)
    # fairseq-train leaves out a flag that was not given. Older releases and hydra leave out others.
    is_like_ours = isinstance(saved, argparse.Namespace) and "_name" in before
    if not (is_like_ours and isinstance(current, argparse.Namespace)):
        names &= before.keys() & now.keys()

    differences = {}
    for name in sorted(names):
        old, new = before.get(name), now.get(name)
        # Absent, None and False all mean off.
        if old != new and (old or new) and not _IRRELEVANT.search(name):
            differences[name] = old, new
    return differences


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


def _flattened(settings: Any, prefix: str = "") -> dict[str, Any]:
    """hydra's `encoder.embed_dim` becomes `encoder_embed_dim`, as the flag has it."""
    if OmegaConf.is_config(settings):
        settings = OmegaConf.to_container(settings, resolve=True, enum_to_str=True)
    elif isinstance(settings, argparse.Namespace):
        settings = vars(settings)
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{name}_")
        else:
            flat[f"{prefix}{name}"] = value
    return flat
