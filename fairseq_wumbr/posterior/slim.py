"""Checkpoints without training state: a slim posterior, or one plain set of weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.dictionary_record import DICTIONARIES_KEY, read_record
from fairseq_wumbr.posterior.fingerprint import fingerprint
from fairseq_wumbr.posterior.gaussian import Posterior, fp32_weights
from fairseq_wumbr.posterior.learned import SLIM_KEY, check_version
from fairseq_wumbr.posterior.private_paths import without_paths

SLIM_VERSION = 1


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
