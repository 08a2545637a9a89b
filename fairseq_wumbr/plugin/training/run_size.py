"""Measures what IVON's defaults depend on: the corpus, the batch, the run's length and the model.

IVON's Hessian is that of the loss for one unit: a target token, or with --sentence-avg a sentence.
So the corpus is counted in those units, however ranks and --update-freq share them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from fairseq.utils import split_paths

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior import defaults

# The length that we assume for a run with neither --max-update nor --max-epoch.
ASSUMED_EPOCHS, ASSUMED_FINE_TUNING_EPOCHS = 20, 1


def describe_run(
    trainer: Any, batches: Any, ess: float | None, is_fine_tuning: bool
) -> defaults.Run:
    """`batches` is the first epoch's iterator, if there is one, and `ess` that flag's value."""
    cfg = trainer.cfg
    batches_per_update = trainer.data_parallel_world_size * cfg.optimization.update_freq[-1]
    if hasattr(batches, "frozen_batches"):
        tokens, sentences = _estimate_corpus(batches)
        batch_tokens = tokens / len(batches.frozen_batches)
        tokens_per_unit = tokens / sentences if _counts_sentences(trainer) else 1.0
        units = tokens / tokens_per_unit * _folders(trainer)
    elif ess is not None:
        batch_tokens = cfg.dataset.max_tokens or defaults.BATCH_TOKENS
        tokens_per_unit = 1.0
        units = ess / defaults.ESS_PER_UNIT
        tokens = units
    else:
        raise WumbrError(
            f"IVON cannot count the training set, because {_why_uncountable(trainer, batches)};"
            f" give --ess, as {defaults.ESS_PER_UNIT:g} times its target tokens"
        )
    updates_per_epoch = math.ceil(round(tokens / batch_tokens, 6) / batches_per_update)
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


def exact_count(trainer: Any, batches: Any) -> int:
    """The units of one epoch, for `--ess auto`, without the sentences that are too long."""
    if reason := _why_uncountable(trainer, batches):
        raise WumbrError(
            f"--ess auto cannot count the training set, because {reason}; give a number, such as"
            f" {defaults.ESS_PER_UNIT:g} times its target tokens"
        )
    return sum(_units_by_size(batches, _counts_sentences(trainer)))


def unit_name(trainer: Any) -> str:
    return "sentences" if _counts_sentences(trainer) else "target tokens"


def _why_uncountable(trainer: Any, batches: Any) -> str | None:
    criterion = trainer.get_criterion()
    if batches is None:
        return "the batches do not come from Trainer.get_train_iterator"
    if not hasattr(batches, "frozen_batches"):
        return "the task streams its data"
    if not hasattr(criterion, "sentence_avg"):
        return f"it is not known what {type(criterion).__name__} divides its loss by"
    if _folders(trainer) > 1:
        return "the data is in several folders, of which an epoch reads only one"
    if not _sizes_are_target_lengths(batches):
        return "the task's data set does not tell the lengths of its targets"
    return None


def _counts_sentences(trainer: Any) -> bool:
    return bool(getattr(trainer.get_criterion(), "sentence_avg", False))


def _folders(trainer: Any) -> int:
    """fairseq trains on one of a list of data folders in each epoch."""
    if not trainer.task.has_sharded_data(trainer.cfg.dataset.train_subset):
        return 1
    return max(len(split_paths(trainer.task.cfg.data)), 2)


def _estimate_corpus(batches: Any) -> tuple[float, float]:
    """One epoch's target tokens and sentences. Without sizes, the first batch stands for all."""
    if _sizes_are_target_lengths(batches):
        return sum(_units_by_size(batches, False)), sum(_units_by_size(batches, True))
    sentences = sum(len(batch) for batch in batches.frozen_batches)
    first_sentences = len(batches.frozen_batches[0])
    first_tokens = _collated_tokens(batches.first_batch) or first_sentences
    return sentences * first_tokens / first_sentences, sentences


def _sizes_are_target_lengths(batches: Any) -> bool:
    """Reading every batch could take hours, so the sizes are trusted if they fit the first one.

    They may leave out an end token, but must not count something else, such as audio frames.
    """
    try:
        by_size = sum(_units(batches.dataset.size(i), False) for i in batches.frozen_batches[0])
    except NotImplementedError:
        return False
    collated = _collated_tokens(batches.first_batch)
    return collated > 0 and collated / 2 <= by_size <= collated * 2


def _units_by_size(batches: Any, by_sentence: bool) -> list[int]:
    size = batches.dataset.size
    return [sum(_units(size(i), by_sentence) for i in batch) for batch in batches.frozen_batches]


def _units(size: Any, by_sentence: bool) -> int:
    """A size is a length, those of source and target, or one such for each language pair."""
    if isinstance(size, Mapping):
        return sum(_units(each, by_sentence) for each in size.values())
    if by_sentence:
        return 1
    return int(size[-1] if isinstance(size, tuple) else np.ravel(size)[-1])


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
    if scheduler._name in ("triangular", "manual"):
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
