"""`--ess auto`: an effective sample size in proportion to the training set.

IVON's Hessian is that of the loss for one unit: a target token, or with --sentence-avg a sentence.
So Bayes' rule asks for an ess of the number of units, however ranks and --update-freq share them.
"""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.posterior.hyperparameters import Hyperparameters

logger = logging.getLogger(__name__)

# For each unit. This gives about the default of 1e7 on Multi30k, where that was chosen.
DEFAULT_RATIO = 20.0


def auto_ratio(ess: object) -> float | None:
    """The ess for each unit that `auto` or `auto:RATIO` asks for. None for a plain number."""
    if ess == "auto":
        return DEFAULT_RATIO
    text = str(ess)
    try:
        number = float(text.removeprefix("auto:"))
    except ValueError:
        raise WumbrError(
            f"IVON needs --ess to be a number, auto, or auto:RATIO as in auto:200, not {text!r}"
        ) from None
    if not text.startswith("auto:"):
        return None
    if not 0 < number < math.inf:
        raise WumbrError(f"IVON needs the ratio in --ess {text} to be a positive number")
    return number


def hyperparameters(cfg: Any) -> Hyperparameters:
    """From the optimizer's flags. The default stands in for `auto`, which no draw ever sees."""
    if auto_ratio(cfg.ess) is None:
        return Hyperparameters.from_mapping(cfg)
    return Hyperparameters.from_mapping({**cfg, "ess": Hyperparameters.ess})


def store_as_number(cfg: Any) -> None:
    """argparse leaves the flag as text, and a checkpoint's `cfg` has always held a number."""
    if auto_ratio(cfg.ess) is None:
        cfg.ess = float(cfg.ess)


def keep_saved(cfg: Any, saved: float) -> None:
    """The Hessian and the mean were learned under the saved value's noise."""
    if auto_ratio(cfg.ess) is not None:
        logger.info(
            "--ess %s: the resumed run keeps its %g; give a number to change that", cfg.ess, saved
        )
        cfg.ess = saved


@exit_on_error()
def derive(trainer: Any, get_iterator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps `get_train_iterator`, since fairseq may build the optimizer before it has the data."""
    iterator = get_iterator(*args, **kwargs)
    cfg = trainer.cfg.optimizer
    if ratio := auto_ratio(cfg.ess):
        count, unit = _count_units(trainer, iterator)
        logger.info(
            "--ess %s is %.10g: %g times %s %s", cfg.ess, ratio * count, ratio, f"{count:,}", unit
        )
        cfg.ess = ratio * count
        trainer.optimizer.optimizer.param_groups[0]["ess"] = cfg.ess
    return iterator


@exit_on_error()
def require_derived(cfg: Any) -> None:
    if isinstance(cfg.ess, str):
        raise _refusal("the batches do not come from Trainer.get_train_iterator")


def _count_units(trainer: Any, iterator: Any) -> tuple[int, str]:
    """In one epoch of all ranks' batches, which leave out the sentences that are too long."""
    criterion = trainer.get_criterion()
    if not hasattr(criterion, "sentence_avg"):
        raise _refusal(f"it is not known what {type(criterion).__name__} divides its loss by")
    if trainer.task.has_sharded_data(trainer.cfg.dataset.train_subset):
        raise _refusal("the data is in several folders, of which an epoch reads only one")
    if not hasattr(iterator, "frozen_batches"):
        raise _refusal("the task streams its data")
    batches, dataset = iterator.frozen_batches, iterator.dataset

    def count(batch: Any) -> int:
        return sum(_units(dataset.size(index), criterion.sentence_avg) for index in batch)

    # Reading every batch could take hours, so the sizes are trusted if they fit the first one.
    # They may leave out an end token, but must not count something else, such as audio.
    counted = _collated_units(iterator.first_batch, criterion.sentence_avg)
    if not counted / 2 <= count(batches[0]) <= counted * 2:
        raise _refusal("the task's data set does not tell the lengths of its targets")
    return sum(map(count, batches)), "sentences" if criterion.sentence_avg else "target tokens"


def _units(size: Any, by_sentence: bool) -> int:
    """A size is a length, those of source and target, or one such for each language pair."""
    if isinstance(size, Mapping):
        return sum(_units(each, by_sentence) for each in size.values())
    if by_sentence:
        return 1
    return int(np.ravel(size)[-1])


def _collated_units(batch: Any, by_sentence: bool) -> int:
    if not isinstance(batch, Mapping):
        return 0
    if "ntokens" in batch and "target" in batch:
        return len(batch["target"]) if by_sentence else int(batch["ntokens"])
    return sum(_collated_units(each, by_sentence) for each in batch.values())


def _refusal(reason: str) -> WumbrError:
    return WumbrError(
        f"--ess auto cannot count the training set, because {reason}; give a number, such as"
        f" {DEFAULT_RATIO:g} times its target tokens"
    )
