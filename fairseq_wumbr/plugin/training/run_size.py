"""Measures what IVON's defaults depend on: the corpus, the batch, the run's length and the model.

IVON's Hessian is that of the loss for one unit: a target token, or with --sentence-avg a sentence.
So the corpus is counted in those units, however ranks and --update-freq share them.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from fairseq.utils import split_paths

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior import defaults

# The length that we assume for a run with neither --max-update nor --max-epoch.
ASSUMED_EPOCHS, ASSUMED_FINE_TUNING_EPOCHS = 20, 1
# These schedulers take rates from flags of their own, which could be on any optimizer's scale.
OWN_RATES = {"triangular": "--max-lr", "manual": "--epoch2lr and --update2lr"}


@dataclass(frozen=True)
class Epoch:
    """The size of one pass over the training set, without the sentences that are too long."""

    tokens: float  # of the targets
    sentences: int
    batches: int
    is_exact: bool  # False if the tokens were estimated from the first batch


def count_epoch(batches: Any) -> Epoch | None:
    """`batches` is the first epoch's iterator. None if there is none, or if it streams its data."""
    if not hasattr(batches, "frozen_batches"):
        return None
    planned = batches.frozen_batches
    if not _sizes_are_target_lengths(batches):
        sentences = sum(len(batch) for batch in planned)
        first_tokens = _collated_tokens(batches.first_batch) or len(planned[0])
        estimate = sentences * first_tokens / len(planned[0])
        return Epoch(estimate, sentences, len(planned), is_exact=False)
    tokens = sentences = 0
    for batch in planned:
        lengths = _target_lengths(batches.dataset, batch)
        tokens += sum(lengths)
        sentences += len(lengths)
    return Epoch(tokens, sentences, len(planned), is_exact=True)


def describe_run(
    trainer: Any, batches: Any, epoch: Epoch | None, ess: float | None, is_fine_tuning: bool
) -> defaults.Run:
    """`epoch` is the count of `batches`, and `ess` that flag's value."""
    cfg = trainer.cfg
    batches_per_update = trainer.data_parallel_world_size * cfg.optimization.update_freq[-1]
    if epoch is not None:
        batch_tokens = epoch.tokens / epoch.batches
        tokens_per_unit = epoch.tokens / epoch.sentences if _counts_sentences(trainer) else 1.0
        units = epoch.tokens / tokens_per_unit * _folders(trainer)
        batches_per_epoch: float = epoch.batches
    elif ess is not None:
        batch_tokens = cfg.dataset.max_tokens or defaults.BATCH_TOKENS
        tokens_per_unit = 1.0
        units = ess / defaults.ESS_PER_UNIT
        batches_per_epoch = units / batch_tokens
    else:
        raise WumbrError(
            f"IVON cannot count the training set, because {_why_no_epoch(batches)}; give --ess, as"
            f" {defaults.ESS_PER_UNIT:g} times its target tokens"
        )
    updates_per_epoch = math.ceil(batches_per_epoch / batches_per_update)
    first_epoch = getattr(batches, "epoch", 1)
    weights, width, layers, is_post_norm = _model_shape(trainer.get_model())
    return defaults.Run(
        units=units,
        tokens_per_unit=tokens_per_unit,
        batch_tokens=batch_tokens * batches_per_update,
        updates=_planned_updates(cfg.optimization, updates_per_epoch, first_epoch, is_fine_tuning),
        weights=weights,
        width=width,
        layers=layers,
        is_post_norm=is_post_norm,
        has_warm_up=_has_warm_up(cfg.lr_scheduler),
        is_fine_tuning=is_fine_tuning,
    )


def exact_count(trainer: Any, batches: Any, epoch: Epoch | None) -> int:
    """The units of one epoch, for `--ess auto`. `epoch` is the count of `batches`."""
    criterion = trainer.get_criterion()
    if epoch is None:
        reason = _why_no_epoch(batches)
    elif not hasattr(criterion, "sentence_avg"):
        reason = f"it is not known what {type(criterion).__name__} divides its loss by"
    elif _folders(trainer) > 1:
        reason = "the data is in several folders, of which an epoch reads only one"
    elif not epoch.is_exact:
        reason = "the task's data set does not tell the lengths of its targets"
    else:
        return epoch.sentences if _counts_sentences(trainer) else int(epoch.tokens)
    raise WumbrError(
        f"--ess auto cannot count the training set, because {reason}; give a number, such as"
        f" {defaults.ESS_PER_UNIT:g} times its target tokens"
    )


def unit_name(trainer: Any) -> str:
    return "sentences" if _counts_sentences(trainer) else "target tokens"


def _why_no_epoch(batches: Any) -> str:
    if batches is None:
        return "the batches do not come from Trainer.get_train_iterator"
    return "the task streams its data"


def _counts_sentences(trainer: Any) -> bool:
    return bool(getattr(trainer.get_criterion(), "sentence_avg", False))


def _folders(trainer: Any) -> int:
    """fairseq trains on one of a list of data folders in each epoch."""
    if not trainer.task.has_sharded_data(trainer.cfg.dataset.train_subset):
        return 1
    return max(len(split_paths(trainer.task.cfg.data)), 2)


def _sizes_are_target_lengths(batches: Any) -> bool:
    """Reading every batch could take hours, so the sizes are trusted if they fit the first one.

    They may leave out an end token, but must not count something else, such as audio frames.
    """
    try:
        by_size = sum(_target_lengths(batches.dataset, batches.frozen_batches[0]))
    except NotImplementedError:
        return False
    collated = _collated_tokens(batches.first_batch)
    return collated > 0 and collated / 2 <= by_size <= collated * 2


def _target_lengths(dataset: Any, batch: Iterable[int]) -> list[int]:
    return [length for index in batch for length in _lengths_in(dataset.size(index))]


def _lengths_in(size: Any) -> list[int]:
    """A size is a length, those of source and target, or one such for each language pair."""
    if isinstance(size, Mapping):
        return [length for each in size.values() for length in _lengths_in(each)]
    return [int(size[-1] if isinstance(size, tuple) else np.ravel(size)[-1])]


def _collated_tokens(batch: Any) -> int:
    """A batch of a multilingual task holds one batch for each language pair."""
    if not isinstance(batch, Mapping):
        return 0
    if "ntokens" in batch:
        return int(batch["ntokens"])
    return sum(_collated_tokens(each) for each in batch.values())


def _planned_updates(limits: Any, per_epoch: int, first_epoch: int, is_fine_tuning: bool) -> int:
    ends = []
    if limits.max_update > 0:
        ends.append(limits.max_update)
    if limits.max_epoch > 0:
        ends.append(max(limits.max_epoch - first_epoch + 1, 1) * per_epoch)
    assumed_epochs = ASSUMED_FINE_TUNING_EPOCHS if is_fine_tuning else ASSUMED_EPOCHS
    return min(ends, default=assumed_epochs * per_epoch)


def _has_warm_up(scheduler: Any) -> bool:
    if scheduler._name in OWN_RATES:
        return True  # they can rise from a low rate
    names = ("warmup_updates", "warmup_steps", "phase_ratio")
    return any(getattr(scheduler, name, None) for name in names)


def _model_shape(model: Any) -> tuple[int, int, int, bool]:
    """The number of weights, the width, the number of Transformer layers, and post-norm or not.

    The width is the median of the weight matrices' shorter sides, so that it needs no flag's name.
    """
    weights = list(model.parameters())
    sides = [min(len(w), w.numel() // len(w)) for w in weights if w.dim() > 1 and w.numel()]
    layers = [module for module in model.modules() if hasattr(module, "normalize_before")]
    return (
        sum(weight.numel() for weight in weights if weight.requires_grad),
        int(np.median(sides)) if sides else 1,
        len(layers),
        any(not layer.normalize_before for layer in layers),
    )
