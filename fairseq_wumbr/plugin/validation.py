"""Scores a validation set with a posterior's mean and with its draws, for `wumbr inspect`."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from fairseq import checkpoint_utils, tasks, utils
from fairseq.tasks.translation import TranslationConfig
from omegaconf import OmegaConf
from torch import Tensor

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError, is_out_of_memory
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.fast_engine import FastEngine, Group, best_ops
from fairseq_wumbr.decoding.forced_scoring import TopTokenOps
from fairseq_wumbr.decoding.ops import Ops
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search import Search, Vocabulary
from fairseq_wumbr.decoding.token_averaging import average_in_place
from fairseq_wumbr.plugin.generation.checkpoints import check_dictionaries
from fairseq_wumbr.plugin.generation.engines import describe, obstacle, own_weights
from fairseq_wumbr.plugin.loading import admit_checkpoint
from fairseq_wumbr.posterior.checkpoint import blaming, load_posterior
from fairseq_wumbr.posterior.draw_check import TEMPERATURES, DrawCheck, TokenScores, compare_scores
from fairseq_wumbr.posterior.members import DEFAULT_SAMPLES

logger = logging.getLogger(__name__)

MAX_TOKENS = 4096

# Each member is a function that computes its state dict.
Members = Sequence[Callable[[], dict[str, Tensor]]]
# For each batch, the log-probabilities [B, T] of the reference's tokens and of the top ones.
Scores = list[tuple[Tensor, Tensor]]


@torch.no_grad()
def check_draws(
    path: StrPath,
    data: StrPath,
    *,
    subset: str = "valid",
    samples: int = DEFAULT_SAMPLES,
    temperatures: Sequence[float] = TEMPERATURES,
    seed: int = 1,
    cpu: bool = False,
) -> DrawCheck:
    """Compare the mean with draws, which are those that decoding takes with the same seed."""
    posterior = load_posterior(path)
    model, task = load_model_and_task(os.fspath(path), os.fspath(data))
    batches, symbols = load_batches(task, model, subset), task.target_dictionary
    real = [batch["target"] != symbols.pad() for batch in batches]
    lengths = torch.cat([mask.sum(1) for mask in real])
    sentence = torch.arange(len(lengths)).repeat_interleave(lengths).numpy()
    if torch.cuda.is_available() and not cpu:
        model, batches = model.cuda(), utils.move_to_cuda(batches)

    vocabulary = Vocabulary(len(symbols), symbols.pad(), symbols.unk(), symbols.eos())
    score: Callable[[Any, Members, list[Any]], Scores] = partial(fast_scores, vocabulary)
    if reason := _why_plain(model, posterior.mean):
        logger.info("scoring with fairseq's model, because %s", reason)
        score = plain_scores

    def scored(members: Members, label: str) -> TokenScores:
        logger.info("scoring %s", label)
        reference, top = (
            torch.cat([each.cpu()[mask] for each, mask in zip(column, real, strict=True)]).double()
            for column in zip(*score(model, members, batches), strict=True)
        )
        if not reference.isfinite().all():
            raise WumbrError(f"{path}: the loss of {label} is not finite")
        return TokenScores(sentence, reference.numpy(), top.numpy())

    mean = scored([partial(dict, posterior.mean)], "the mean")
    by_temperature = {}
    for temperature in sorted(set(temperatures)):
        draws = [partial(posterior.draw, seed, index, temperature) for index in range(samples)]
        by_temperature[temperature] = scored(draws, f"the draws at temperature {temperature:g}")
    return compare_scores(mean, by_temperature, samples)


def _why_plain(model: Any, mean: Any) -> str | None:
    if reason := obstacle(model):
        return reason
    if own_weights(model, mean).keys() != own_weights(model, model.state_dict()).keys():
        return "fairseq renamed parameters while loading it"
    return None


def fast_scores(vocabulary: Vocabulary, model: Any, members: Members, batches: list[Any]) -> Scores:
    """Score with the fast decoder, in one pass for the reference and one for the top tokens."""
    device = next(model.parameters()).device

    def weights(member: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return own_weights(model, member())

    def forced(ops: Ops) -> list[Tensor]:
        group = Group(describe(model), [partial(weights, member) for member in members])
        scheduler, found = Scheduler(FastEngine([group], ops), device, MAX_TOKENS), []
        for sample in batches:
            source, targets = sample["net_input"]["src_tokens"], sample["target"][:, None]
            batch = Batch(sample["id"], source, targets=targets)
            by_sentence = scheduler.score(batch, Search(vocabulary, 1))
            found.append(torch.cat([groups[0] for groups in by_sentence]))
        return found

    ops = best_ops(device, torch.float32)
    return list(zip(forced(ops), forced(cast(Ops, TopTokenOps(ops))), strict=True))


def plain_scores(model: Any, members: Members, batches: list[Any]) -> Scores:
    """Score with fairseq's model, of any architecture. Its generator gives no top token's score."""
    states, found = [member() for member in members], []
    device = next(model.parameters()).device
    for sample in batches:
        for seen, state in enumerate(states):
            model.load_state_dict(dict(state))
            logs = model.get_normalized_probs(model(**sample["net_input"]), log_probs=True)
            if seen == 0:
                average = logs
            else:  # a running mean, since all the members' distributions would take much memory
                pair = torch.stack([average, logs])
                average = average_in_place(pair, (seen, 1), lambda shares: shares.to(device))
        found.append((average.gather(2, sample["target"][..., None])[..., 0], average.amax(2)))
    return found


# Loading the model and its validation set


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
    """The collated batches of `subset`, without the sentences that are too long for `model`."""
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
    """Turn a failure of fairseq's readers, which may be a bare Exception, into one message."""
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
