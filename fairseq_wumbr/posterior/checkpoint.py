"""Reads checkpoints without trusting them, and the posterior in them."""

import functools
import os
import re
import stat
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError, is_out_of_memory
from fairseq_wumbr.posterior.foreign import is_ivon_opt_state, state_from_flat_layout
from fairseq_wumbr.posterior.gaussian import MEAN_ONLY, Posterior, VarianceMisfitError
from fairseq_wumbr.posterior.learned import SLIM_KEY, LearnedState, is_own_state, state_by_name
from fairseq_wumbr.posterior.mapped import can_be_mapped
from fairseq_wumbr.posterior.slim import posterior_from_slim
from fairseq_wumbr.posterior.stored_settings import check_settings
from fairseq_wumbr_hook.plain_data import allow_plain_data

Reader = Callable[[StrPath], Mapping[str, Any]]  # such as `read_checkpoint`


def read_checkpoint(path: StrPath) -> dict[str, Any]:
    """A fairseq checkpoint as saved, with its tensors on the CPU and mapped from the file."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise WumbrError(f"{path} is a folder, pipe or device; name a checkpoint file")
        is_zip = can_be_mapped(path)
    except OSError as error:
        raise WumbrError(f"cannot read the checkpoint {path}: {error.strerror}") from None

    allow_plain_data()
    try:
        if is_zip:
            _verify_checksums(os.path.realpath(path), status.st_size, status.st_mtime_ns)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch remarks on a foreign pickle before refusing it
            state = torch.load(os.fspath(path), "cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # damaged bytes can raise anything in an unpickler
        if is_out_of_memory(error):
            raise WumbrError(f"there is not enough memory to read {path}; free some") from None
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise WumbrError(
                f"{path} was not loaded, because it names {named[1]}, which could run code;"
                " a checkpoint may hold only tensors and plain data"
            ) from None
        raise WumbrError(
            f"{path} is cut short, damaged or not a checkpoint; copy it again or use an earlier one"
        ) from None

    model = state.get("model") if isinstance(state, dict) else None
    entries = model.items() if isinstance(model, dict) else ()
    if not entries or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in entries):
        raise WumbrError(f"{path} is not a fairseq checkpoint: it has no weights under 'model'")
    with blaming(path):
        check_settings(state)
    return state


def require_fairseq(state: Mapping[str, Any], path: StrPath) -> None:
    """Other projects keep their weights under 'model' too, but lack what fairseq's loader needs."""
    # The second of each is what older releases wrote.
    for names in (("cfg", "args"), ("optimizer_history", "best_loss"), ("extra_state", "epoch")):
        if all(state.get(name) is None for name in names):
            raise WumbrError(
                f"{path} is not a fairseq checkpoint: it has no '{names[0]}'; give a file that"
                " fairseq-train or `wumbr export` wrote"
            )


@functools.lru_cache(maxsize=256)
def _verify_checksums(path: str, *_version: int) -> None:
    """torch writes a checksum for each tensor but never checks one. A file is read through once."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.CRC:  # 0 if the writer switched them off
                with archive.open(entry) as stream:
                    while stream.read(1 << 20):
                        pass


@contextmanager
def blaming(path: StrPath) -> Iterator[None]:
    """Name `path` in whatever goes wrong while its contents are interpreted."""
    try:
        yield
    except VarianceMisfitError as error:
        raise VarianceMisfitError(f"{path}: {error}") from None
    except WumbrError as error:
        raise WumbrError(f"{path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise WumbrError(
            f"{path} has a missing or malformed entry ({error!r}); use the file as it was saved"
        ) from None


def has_posterior(state: Mapping[str, Any]) -> bool:
    optimizer = state.get("last_optimizer_state")
    return SLIM_KEY in state or is_own_state(optimizer) or is_ivon_opt_state(optimizer)


def learned_state(state: Mapping[str, Any]) -> LearnedState | None:
    """IVON's state in a full checkpoint, in either layout."""
    optimizer = state.get("last_optimizer_state")
    if is_own_state(optimizer):
        return state_by_name(state["last_optimizer_state"], state["model"])
    if is_ivon_opt_state(optimizer):
        return state_from_flat_layout(state)
    return None


def posterior_in(state: Mapping[str, Any], path: StrPath) -> Posterior:
    """The posterior in `state`, which was read from `path`."""
    with blaming(path):
        if SLIM_KEY in state:
            return posterior_from_slim(state)
        if learned := learned_state(state):
            return learned.posterior(state["model"])
    require_fairseq(state, path)
    raise WumbrError(
        f"{path} holds no posterior: it was not trained with --optimizer ivon, or was saved without"
        f" its optimizer's state; {MEAN_ONLY}"
    )


def load_posterior(path: StrPath) -> Posterior:
    """The posterior in an IVON checkpoint or a slim export. Raises `WumbrError` if it has none."""
    return posterior_in(read_checkpoint(path), path)
