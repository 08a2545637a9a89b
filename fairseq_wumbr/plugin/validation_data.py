"""A checkpoint's model and its validation set, for `wumbr inspect --data`."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fairseq import checkpoint_utils, tasks
from fairseq.tasks.translation import TranslationConfig
from omegaconf import OmegaConf

from fairseq_wumbr.core.errors import WumbrError, is_out_of_memory
from fairseq_wumbr.plugin.generation.checkpoints import check_dictionaries
from fairseq_wumbr.plugin.loading import admit_checkpoint
from fairseq_wumbr.posterior.checkpoint import blaming

logger = logging.getLogger(__name__)

MAX_TOKENS = 4096
# Only these of the stored task's settings are used, so that a checkpoint cannot have a tokenizer
# built or a module imported.
DATA_SETTINGS = (
    "source_lang",
    "target_lang",
    "dataset_impl",
    "left_pad_source",
    "truncate_source",
    "max_source_positions",
    "max_target_positions",
)


def load_model_and_task(path: str, data: str) -> tuple[Any, Any]:
    state = admit_checkpoint(path)
    with blaming(path):
        stored = state["args"] if state.get("args") is not None else state["cfg"]["task"]
        stored = stored if isinstance(stored, Mapping) else vars(stored)
        name = stored.get("_name") or stored.get("task")
        if name not in ("translation", "translation_mbr"):
            raise WumbrError(f"--data serves --task translation, and this is of {name!r}; drop it")
        settings = {key: stored[key] for key in DATA_SETTINGS if stored.get(key) is not None}
    if not os.path.isdir(data):
        raise WumbrError(f"--data {data} is no folder; give the one that fairseq-train was given")
    # Without a whole configuration, these have nothing to take their defaults from.
    unset = {"train_subset": "train", "dataset_impl": None, "required_seq_len_multiple": 1}
    with _reading(data):
        config = TranslationConfig(_name="translation", data=data, **unset | settings)
        task = tasks.setup_task(OmegaConf.structured(config))
    check_dictionaries(path, data, task.source_dictionary, task.target_dictionary)
    models, _ = checkpoint_utils.load_model_ensemble([path], task=task)
    return models[0].eval(), task


def load_batches(task: Any, model: Any, subset: str) -> list[dict[str, Any]]:
    """Collated, without the sentences that are too long for `model`."""
    data = task.cfg.data
    with _reading(data):
        task.load_dataset(subset)
        dataset = task.dataset(subset)
        if dataset.tgt is None:
            raise WumbrError(f"{subset} in {data} has no translations; choose a --valid-subset")
        indices, long = dataset.filter_indices_by_size(
            dataset.ordered_indices(), model.max_positions()
        )
        if len(indices) < 2:
            raise WumbrError(f"{subset} in {data} needs two sentences or more that fit the model")
        max_tokens = max(MAX_TOKENS, int(dataset.num_tokens_vec(indices).max()))
        batches = [
            dataset.collater([dataset[index] for index in batch])
            for batch in dataset.batch_by_size(indices, max_tokens)
        ]
    if long:
        logger.warning(
            "%d sentence(s) of %s are too long for the model: skipped", len(long), subset
        )
    for batch in batches:
        sides = (batch["net_input"]["src_tokens"], task.src_dict), (batch["target"], task.tgt_dict)
        if any(tokens.max() >= len(dictionary) for tokens, dictionary in sides):
            raise WumbrError(f"{subset} in {data} was binarised with other dictionaries")
    return batches


@contextmanager
def _reading(data: str) -> Iterator[None]:
    """fairseq's readers raise anything, down to a bare Exception."""
    try:
        yield
    except Exception as error:
        if isinstance(error, WumbrError) or is_out_of_memory(error):
            raise
        detail = str(error).partition("\n")[0][:200] or type(error).__name__
        raise WumbrError(
            f"cannot read --data {data} ({detail}); give the folder that fairseq-train was given,"
            " and one of its sets as --valid-subset"
        ) from None
