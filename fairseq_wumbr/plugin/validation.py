"""Scores a validation set with a posterior's mean and with its draws, for `wumbr inspect`."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from fairseq import utils
from torch import Tensor

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.fast_engine import Group, FastEngine, best_ops
from fairseq_wumbr.decoding.ops import Ops
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search import Search, Vocabulary
from fairseq_wumbr.decoding.forced_scoring import TopTokenOps
from fairseq_wumbr.plugin.generation.architecture import describe, obstacle, own_weights
from fairseq_wumbr.plugin.validation_data import MAX_TOKENS, load_batches, load_model_and_task
from fairseq_wumbr.posterior.checkpoint import load_posterior
from fairseq_wumbr.posterior.draw_check import TEMPERATURES, DrawCheck, TokenScores, compare_scores
from fairseq_wumbr.posterior.members import DEFAULT_SAMPLES

logger = logging.getLogger(__name__)

# Each computes a state dict.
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
    """The draws are those that decoding takes with the same seed."""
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


def fast_scores(
    vocabulary: Vocabulary, model: Any, members: Members, batches: list[Any]
) -> Scores:
    """By the decoder's forced scoring: one pass for the reference, and one for the top tokens."""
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
    """For any architecture. fairseq's generator cannot serve, as it tells no top token."""
    states, found = [member() for member in members], []
    for sample in batches:
        total = torch.tensor(-math.inf)
        for state in states:
            model.load_state_dict(dict(state))
            logs = model.get_normalized_probs(model(**sample["net_input"]), log_probs=True)
            total = torch.logaddexp(logs, total.to(logs))
        average = total - math.log(len(states))
        found.append((average.gather(2, sample["target"][..., None])[..., 0], average.amax(2)))
    return found
