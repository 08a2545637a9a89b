"""Checkpoints without training state: a slim posterior, or one plain set of weights."""

import copy
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

import torch
from omegaconf import Node
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.gaussian import Posterior, fp32_weights
from fairseq_wumbr.posterior.learned import (
    DICTIONARIES_KEY,
    SLIM_KEY,
    check_version,
    fingerprint,
    read_record,
)

SLIM_VERSION = 1

# fairseq would take an empty one of these for the working directory, or for an address.
_NONE_WHEN_UNSET = re.compile(r"user_dir|load_pretrained_\w+|distributed_init_method")

# The start of a path: /home, ~/data, file:///shared or C:\data. The // of https:// is not one.
_START = r"(?:/(?!/)\S|~\w*/|(?:file|tcp)://|[A-Za-z]:\\)"
# Inside a table that is stored as text, such as --extra-data "{'mono': '/data/mono'}".
_QUOTED_PATH = re.compile(rf"""(['"]){_START}[^'"]*\1""")
_PATH = re.compile(rf"^//|(?:^|[\s:,=]){_START}")


def plain_checkpoint(
    source: Mapping[str, Any], weights: Mapping[str, Tensor], half: bool = False
) -> dict[str, Any]:
    """`weights`, with just what fairseq needs from the checkpoint `source` to build their model."""
    state = {key: without_paths(source[key]) for key in ("args", "cfg") if key in source}
    state |= {key: source[key] for key in ("optimizer_history", "task_state") if key in source}
    if record := read_record(source):
        state[DICTIONARIES_KEY] = record
    return state | {"extra_state": {}, "model": _stored(weights, half)}


def slim_checkpoint(
    source: Mapping[str, Any], posterior: Posterior, half: bool = False
) -> dict[str, Any]:
    """A plain checkpoint of the mean, with log σ beside it."""
    state = plain_checkpoint(source, posterior.mean, half)
    return state | {
        SLIM_KEY: {
            "version": SLIM_VERSION,
            "log_sigma": _stored(posterior.log_sigma, half),
            "tied": dict(posterior.tied),
            "initial_share": posterior.initial_share,
            "edited": posterior.edited,
            "fingerprint": fingerprint(state["model"][name] for name in posterior.log_sigma),
        }
    }


def posterior_from_slim(state: Mapping[str, Any]) -> Posterior:
    slim = state[SLIM_KEY]
    check_version(slim["version"], SLIM_VERSION)
    mean, log_sigma = fp32_weights(state["model"], slim["tied"]), fp32_weights(slim["log_sigma"])
    trained = (mean[name] for name in log_sigma if name in mean)  # `Posterior` objects to the rest
    edited = slim["edited"] or slim["fingerprint"] != fingerprint(trained)
    return Posterior(mean, log_sigma, dict(slim["tied"]), slim["initial_share"], edited)


def _stored(tensors: Mapping[str, Tensor], half: bool) -> dict[str, Tensor]:
    """Copies, because a view would be saved with all of its storage. Tied names keep sharing."""
    places = {name: (t.data_ptr(), t.shape, t.stride()) for name, t in tensors.items()}
    copies: dict[object, Tensor] = {}
    for name, tensor in tensors.items():
        if places[name] not in copies:
            dtype = torch.float16 if half and tensor.is_floating_point() else tensor.dtype
            copies[places[name]] = copy = tensor.to(dtype, copy=True)
            # fairseq's `_float_tensor` buffers hold whatever was in memory, and are never read.
            if half and copy.isinf().any() and not name.endswith("._float_tensor"):
                raise WumbrError(f"{name} has values too large for half precision; drop --half")
    return {name: copies[place] for name, place in places.items()}


def without_paths(settings: Any) -> Any:
    """A copy of a checkpoint's `cfg` or `args`, without the training machine's paths.

    fairseq stores every flag, often several times, so paths are found by their look, not by name.
    """
    return _cleaned("", copy.deepcopy(settings))


def _cleaned(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return _cleaned_text(name, value)
    if isinstance(value, list | tuple):
        return type(value)(_cleaned(name, item) for item in value)
    if isinstance(value, dict):
        return {key: _cleaned(str(key), item) for key, item in value.items()}
    if isinstance(value, Namespace):
        vars(value).update(_cleaned(name, vars(value)))
    elif isinstance(value, Node):
        # Not through omegaconf's methods, which would resolve interpolations.
        for part in vars(value).keys() & {"_content", "_val"}:
            vars(value)[part] = _cleaned(name, vars(value)[part])
    return value


def _cleaned_text(name: str, text: str) -> str | None:
    text = _QUOTED_PATH.sub(r"\1\1", text)
    if not _PATH.search(text):
        return text
    if name == "data":
        # By its last name, such as data-bin, `wumbr translate` finds that folder near the export.
        return PureWindowsPath(re.split(r"(?<=..):", text)[0]).name  # splits at / and at \
    return None if _NONE_WHEN_UNSET.fullmatch(name) else ""
