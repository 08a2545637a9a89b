"""What an IVON run stores in a checkpoint: the optimizer's state, and checks of what it is for."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.gaussian import (
    MEAN_ONLY,
    Posterior,
    VarianceMisfitError,
    fp32_weights,
    log_sigma_from_hessian,
)

STATE_VERSION = 1
SLIM_KEY = "wumbr_posterior"  # a slim posterior has no optimizer, and keeps its variances here

# Starts the names of a criterion's own parameters, which are trained but are no part of the model.
CRITERION = "criterion:"


@dataclass(frozen=True, eq=False, repr=False)
class LearnedState:
    """Tensors are by parameter name, a tied parameter's under its first name only."""

    hess: Mapping[str, Tensor]
    momentum: Mapping[str, Tensor]  # empty if it was not saved
    tied: Mapping[str, str]
    group: Mapping[str, Any]  # ess and weight_decay; with the momentum, also beta1 and clip_radius
    steps: int
    initial_share: float | None
    edited: bool = False

    def posterior(self, model: Mapping[str, Tensor]) -> Posterior:
        """The Gaussian around the state dict `model`."""
        ess, weight_decay = float(self.group["ess"]), float(self.group["weight_decay"])
        log_sigma = {
            name: log_sigma_from_hessian(name, hess, ess, weight_decay)
            for name, hess in self.hess.items()
        }
        mean = fp32_weights(model, self.tied)
        return Posterior(mean, log_sigma, self.tied, self.initial_share, self.edited)


def fingerprint(tensors: Iterable[torch.Tensor]) -> int:
    """Tells whether weights are still the ones that a Hessian was learned at.

    It is a checksum of each tensor's first values: enough to notice averaging, and free to compute.
    """
    heads = torch.cat([tensor.reshape(-1)[:256].float() for tensor in tensors])
    return zlib.crc32(heads.cpu().numpy().astype("<f4").tobytes())


def is_own_state(optimizer: object) -> bool:
    return isinstance(optimizer, dict) and "ivon_version" in optimizer


def check_version(found: object, known: int) -> None:
    if found != known:
        raise WumbrError(
            f"its format is version {found}, and this fairseq_wumbr reads version {known};"
            " upgrade fairseq_wumbr"
        )


def state_by_name(optimizer: Mapping[str, Any], model: Mapping[str, Tensor]) -> LearnedState:
    """Read the state that `--optimizer ivon` saved beside the state dict `model`."""
    check_version(optimizer["ivon_version"], STATE_VERSION)
    names = [name for name in optimizer["hess"] if not name.startswith(CRITERION)]
    if missing := [name for name in names if name not in model]:
        raise VarianceMisfitError(
            f"it has a Hessian for {missing[0]}, but no such weight; {MEAN_ONLY}"
        )
    return LearnedState(
        hess={name: optimizer["hess"][name] for name in names},
        momentum={name: optimizer["momentum"][name] for name in names},
        tied=dict(optimizer["tied"]),
        group=optimizer["settings"],
        steps=int(optimizer["steps"]),
        initial_share=float(optimizer["initial_share"]),
        edited=optimizer["fingerprint"] != fingerprint(model[name] for name in names),
    )


# Under this key, a checkpoint has a checksum and the size of each dictionary it was trained with.
DICTIONARIES_KEY = "wumbr_dictionaries"
# The embeddings of each side's symbols, which are all that a model knows of a dictionary.
TABLES = {"source": "encoder.embed_tokens.weight", "target": "decoder.embed_tokens.weight"}


def checksum(symbols: Sequence[str]) -> int:
    """Of the symbols in their order. The counts in a dictionary file do not matter to a model."""
    return zlib.crc32("\n".join(symbols).encode())


def make_record(symbols_by_side: Mapping[str, Sequence[str]]) -> dict[str, int]:
    record = {}
    for side, symbols in symbols_by_side.items():
        record[side], record[f"{side}_size"] = checksum(symbols), len(symbols)
    return record


def read_record(state: Mapping[str, Any]) -> dict[str, int]:
    """Empty for a checkpoint that IVON did not train.

    Earlier releases stored no sizes. The variances still have them, even if the weights were cut.
    """
    record = dict(state.get(DICTIONARIES_KEY, {}))
    if is_own_state(state.get("last_optimizer_state")):
        optimizer = state["last_optimizer_state"]
        variances, tied = optimizer["hess"], optimizer["tied"]
    elif slim := state.get(SLIM_KEY):
        variances, tied = slim["log_sigma"], slim["tied"]
    else:
        return record
    for side, table in TABLES.items():
        name = tied.get(table, table)
        if side in record and name in variances:
            record.setdefault(f"{side}_size", len(variances[name]))
    return record
