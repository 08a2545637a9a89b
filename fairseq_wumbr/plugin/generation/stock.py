"""fairseq's own generator on our members, as an engine for the scheduler."""

import copy
import itertools
import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from fairseq import search as stock_search
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fairseq_wumbr.decoding import streams, torch_ops
from fairseq_wumbr.decoding.engine import Batch, LoadedGroups
from fairseq_wumbr.decoding.limits import repeating_tokens
from fairseq_wumbr.decoding.rules import Search
from fairseq_wumbr.decoding.search_result import SearchResult, without_unk_penalty
from fairseq_wumbr.plugin.generation.task_generator import NO_SAMPLING, NO_STRATEGY, Build


class KeyedSampling(stock_search.Search):
    """fairseq's sampling draws by batch, lacks epsilon, and raises when a forced EOS underflows."""

    def __init__(self, dictionary: Any, search: Search, group: int) -> None:
        super().__init__(dictionary)
        self._search, self._group = search, group

    def step(
        self, step: int, lprobs: Tensor, scores: Tensor, _tokens: Tensor, ids: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, tokens and beams [B, N], from `lprobs` [B, N, V] and `scores` [B, N, step]."""
        search, (batch, size, _) = self._search, lprobs.shape
        group = ids.new_tensor([self._group])
        keys = streams.sample_keys(search.seed, search.stream, group, ids, size)[0]
        beams = torch.arange(size, device=ids.device).repeat(batch, 1)
        uniform, eos = streams.uniform(keys, step), search.vocabulary.eos
        rows = torch.arange(batch * size, device=ids.device).view(batch, size)
        tokens, totals = torch_ops.draw(lprobs.flatten(0, 1), search.truncation, eos, rows, uniform)
        return (totals + scores[:, :, -1] if step else totals), tokens, beams


class RepeatBlocker(torch.nn.Module):
    """fairseq's own blocks nothing without its CUDA extension, which a pip install lacks."""

    def __init__(self, size: int, pad: int) -> None:
        super().__init__()
        self._size, self._pad = size, pad

    def forward(self, tokens: Tensor, lprobs: Tensor, _batch: int, _beam: int, step: int) -> Tensor:
        banned = repeating_tokens(tokens[:, : step + 1], self._size, self._pad)
        forced = lprobs.isfinite().sum(1, keepdim=True) == 1  # by a prefix, which may repeat
        return lprobs.scatter_(1, banned.masked_fill(forced, self._pad), -math.inf)


class StockEngine:
    """`groups` holds a function for each member that gives its model, ready for inference.

    `build(models, flags)` is the task's own `build_generator`.
    """

    stacked_groups = 1

    def __init__(
        self,
        groups: Sequence[Sequence[Callable[[], Any]]],
        model_bytes: int,
        build: Build,
        generation: dict[str, Any],
    ) -> None:
        self._groups, self._build, self._flags = groups, build, generation
        self.groups, self.group_size = len(groups), len(groups[0])
        self.group_bytes = model_bytes * self.group_size

    def chunk_tokens(self, max_tokens: int) -> int:
        return 5 * max_tokens  # what fairseq takes for one model with its default beam

    def sentence_bytes(self, length: int, search: Search) -> int:
        """Of a model that may be anything, only the vocabulary's part is known."""
        return search.size * search.vocabulary.size * (12 * self.group_size + 16)

    def load(self, groups: Sequence[int]) -> LoadedGroups:
        (group,) = groups
        models = [member() for member in self._groups[group]]

        def search(batch: Batch, searches: Sequence[Search]) -> list[list[list[SearchResult]]]:
            return [self._run(models, group, batch, each) for each in searches]

        return LoadedGroups(search, partial(_score, models))

    def reset(self, limit: float) -> None:
        """fairseq keeps no buffers between batches, and takes no limit."""

    def _run(
        self, models: list[Any], group: int, batch: Batch, search: Search
    ) -> list[list[SearchResult]]:
        flags = {**self._flags, **NO_SAMPLING, "beam": search.size}
        if search.sampling:  # references are sampled whatever search finds the candidates
            flags |= NO_STRATEGY
        _forget_beam_size(models)
        generator = self._build(models, Namespace(**flags))
        if search.sampling:
            generator.search = KeyedSampling(generator.tgt_dict, search, group)
        if search.no_repeat:
            generator.repeat_ngram_blocker = RepeatBlocker(search.no_repeat, search.vocabulary.pad)
        # The length limit follows the whole batch's width, which a chunk of speech has lost.
        longest = int(generator.max_len_a * batch.source.shape[1] + generator.max_len_b)
        generator.max_len_a, generator.max_len_b = 0, longest
        forced: dict[str, Any] = {"prefix_tokens": batch.prefix}
        forced["constraints"] = None if search.sampling else batch.constraints
        if batch.start is not None:
            forced["bos_token"] = batch.start
        lists = generator.generate(models, _sample(batch, search), **forced)

        found = []
        for sentence, hypotheses in zip(batch.random_keys.tolist(), lists, strict=True):
            # fairseq sorts samples by score, and then the first few are no fair subset.
            if search.sampling:
                shuffler = np.random.default_rng([search.seed % 2**64, group, sentence])
                hypotheses = [hypotheses[i] for i in shuffler.permutation(len(hypotheses))]
            found.append(_found(hypotheses, search))
        return [found]


def _score(models: list[Any], batch: Batch, search: Search) -> list[list[Tensor]]:
    """Teacher forcing, a sentence at a time, since all its positions' logits exist at once."""
    assert batch.targets is not None
    vocabulary, scores = search.vocabulary, []
    start = vocabulary.eos if batch.start is None else batch.start
    _forget_beam_size(models)
    inputs = _sample(batch, search)["net_input"]
    encoded = [model.encoder.forward_torchscript(inputs) for model in models]
    for sentence, padded in enumerate(batch.targets):
        real = padded != vocabulary.pad
        block = slice(int(real[:, 0].sum())), slice(int(real.sum(1).max()))
        targets = padded[block]
        previous = F.pad(targets, (1, -1), value=start)
        copies = targets.new_full((len(targets),), sentence)
        by_member = []
        for model, whole in zip(models, encoded, strict=True):
            # The convolutional models reorder their dictionary in place.
            own = model.encoder.reorder_encoder_out(copy.copy(whole), copies)
            logits, *rest = model.decoder(previous, encoder_out=own)
            logs = model.get_normalized_probs((logits / search.temperature, *rest), log_probs=True)
            by_member.append(logs.gather(2, targets[..., None])[..., 0].float())
        result = torch.zeros(padded.shape, device=padded.device)
        result[block] = torch.stack(by_member).logsumexp(0) - math.log(len(models))
        scores.append(result.masked_fill_(~real, 0).cpu())
    return [scores]


def _sample(batch: Batch, search: Search) -> dict[str, Any]:
    """The chunk as the task would have collated it."""
    assert batch.sample is not None
    inputs = dict(batch.sample["net_input"])
    if not batch.is_text and "src_tokens" in inputs:
        # A speech encoder makes its mask as wide as the longest source.
        inputs["src_tokens"] = batch.source[:, : max(batch.lengths(search.vocabulary.pad))]
    return {**batch.sample, "id": batch.random_keys, "net_input": inputs}


def _forget_beam_size(models: list[Any]) -> None:
    """A generator tells BART its beam size, and BART would go on assuming it."""
    for model in models:
        if hasattr(model, "set_beam_size"):
            model.set_beam_size(1)
            vars(model.encoder).pop("reorder_encoder_out", None)


def _found(hypotheses: list[dict[str, Any]], search: Search) -> SearchResult:
    """Those with a finite score."""
    scores = np.array(torch.stack([h["score"] for h in hypotheses]).tolist() if hypotheses else [])
    finite = np.isfinite(scores)
    hypotheses = list(itertools.compress(hypotheses, finite))
    if not hypotheses:
        nothing = np.empty(0)
        return SearchResult(nothing, nothing, nothing, nothing, nothing)
    tokens, token_scores = (
        pad_sequence([h[key] for h in hypotheses], batch_first=True).cpu().numpy()
        for key in ("tokens", "positional_scores")
    )
    totals = token_scores.sum(1, dtype=np.float64)
    return SearchResult(
        tokens,
        token_scores,
        np.array([len(h["tokens"]) for h in hypotheses]),
        scores[finite],
        without_unk_penalty(totals, tokens == search.vocabulary.unk, search),
        [h["alignment"] for h in hypotheses],
    )
