"""fairseq's own generator on our members, as an engine for the scheduler."""

import itertools
import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from fairseq import search as stock_search
from fairseq.modules import BeamableMM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fairseq_wumbr.decoding import sampling, torch_ops
from fairseq_wumbr.decoding.engine import Batch, LoadedGroups
from fairseq_wumbr.decoding.search import (
    Search,
    SearchResult,
    repeating_tokens,
    without_unk_penalty,
)
from fairseq_wumbr.decoding.token_averaging import average_probabilities
from fairseq_wumbr.plugin.generation.search_plan import NO_STRATEGY
from fairseq_wumbr.plugin.generation.task_interface import NBest

#: A task's `build_generator`: (models, generation flags) -> its own generator.
Build = Callable[[list[Any], Namespace], Any]

# The flags that switch fairseq's sampling off. We always do the sampling ourselves.
NO_SAMPLING = {"sampling": False, "sampling_topk": -1, "sampling_topp": -1}


class KeyedSampling(stock_search.Search):
    """Draws the same samples as the fast decoder, for one batch with the `random_keys` [B].

    fairseq's own sampling depends on the batch, lacks epsilon, and raises when a forced EOS
    underflows. Its generator moves the unfinished samples to the front whenever one ends. So this
    class follows each sample from row to row, and gives it its own random numbers wherever it is.
    """

    def __init__(self, dictionary: Any, search: Search, group: int, random_keys: Tensor) -> None:
        super().__init__(dictionary)
        self.stop_on_max_len = True  # a sample whose score is not finite never ends
        self._search = search
        groups = random_keys.new_tensor([group])
        keys = sampling.sample_keys(search.seed, search.stream, groups, random_keys, search.size)[0]
        self._keys = keys.flatten()  # [B N], by sample
        self._samples = torch.arange(keys.numel(), device=keys.device).view_as(keys)  # by row
        self._drawn: list[Tensor] = []  # each step's tokens [B N], by sample

    def step(
        self, step: int, lprobs: Tensor, scores: Tensor, _tokens: Tensor, _ids: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, tokens and beams [B, N], from `lprobs` [B, N, V] and `scores` [B, N, step]."""
        search, (batch, size, _) = self._search, lprobs.shape
        uniform, eos = (
            sampling.uniform_numbers(self._keys[self._samples], step),
            search.vocabulary.eos,
        )
        rows = torch.arange(batch * size, device=lprobs.device).view(batch, size)
        tokens, totals = torch_ops.draw(lprobs.flatten(0, 1), search.truncation, eos, rows, uniform)
        self._drawn.append(torch.full_like(self._keys, eos).put_(self._samples, tokens))
        return (totals + scores[:, :, -1] if step else totals), tokens, rows % size

    def prune_sentences(self, kept: Tensor) -> None:
        """The generator calls this when it drops finished sentences."""
        self._samples = self._samples[kept]

    def update_constraints(self, rows: Tensor) -> None:
        """The generator calls this after each step, with the `rows` [B, N] in their new order."""
        self._samples = self._samples.gather(1, rows)

    def in_draw_order(self, lists: list[NBest]) -> list[NBest]:
        """Undo fairseq's sorting by score, after which the first few samples would be biased."""
        size, eos = self._search.size, self._search.vocabulary.eos
        drawn = torch.stack(self._drawn, 1).view(len(lists), size, -1).tolist()
        ordered = []
        for hypotheses, samples in zip(lists, drawn, strict=True):
            places = defaultdict(list)
            for place, tokens in enumerate(samples):
                places[tuple(tokens[: [*tokens, eos].index(eos) + 1])].append(place)
            # A task's own generator may have changed a sample, which then comes last.
            own = [places[tuple(each["tokens"].tolist())] for each in hypotheses]
            ranks = [copies.pop(0) if copies else size for copies in own]
            ordered.append([hypotheses[i] for i in np.argsort(ranks, kind="stable")])
        return ordered


class RepeatBlocker(torch.nn.Module):
    """Blocks repeated n-grams. fairseq's class needs a CUDA extension that a pip install lacks."""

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
    chunk_bytes = math.inf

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
        """The architecture is unknown, so this counts only the scores over the vocabulary."""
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
            generator.search = KeyedSampling(generator.tgt_dict, search, group, batch.random_keys)
        if search.no_repeat:
            generator.repeat_ngram_blocker = RepeatBlocker(search.no_repeat, search.vocabulary.pad)
        # Apply our length limit, unless the task has set one of its own.
        if (generator.max_len_a, generator.max_len_b) == (flags["max_len_a"], flags["max_len_b"]):
            generator.max_len_a, generator.max_len_b = 0, search.max_length
        generator.model.forward_encoder = partial(_encode, models, batch, search.vocabulary.pad)
        forced: dict[str, Any] = {"prefix_tokens": batch.prefix}
        forced["constraints"] = None if search.sampling else batch.constraints
        if batch.start is not None:
            forced["bos_token"] = batch.start
        assert batch.sample is not None
        lists = generator.generate(models, {**batch.sample, "id": batch.random_keys}, **forced)
        if search.sampling:
            lists = generator.search.in_draw_order(lists)
        return [[_found(hypotheses, search) for hypotheses in lists]]


def _score(models: list[Any], batch: Batch, search: Search) -> list[list[Tensor]]:
    """Teacher forcing, a sentence at a time, since all its positions' logits exist at once."""
    assert batch.targets is not None and batch.sample is not None
    vocabulary, scores = search.vocabulary, []
    start = vocabulary.eos if batch.start is None else batch.start
    _forget_beam_size(models)
    encoded = _encode(models, batch, vocabulary.pad, batch.sample["net_input"])
    for sentence, padded in enumerate(batch.targets):
        real = padded != vocabulary.pad
        block = slice(int(real[:, 0].sum())), slice(int(real.sum(1).max()))
        targets = padded[block]
        previous = F.pad(targets, (1, -1), value=start)
        copies = targets.new_full((len(targets),), sentence)
        by_member = []
        for model, whole in zip(models, encoded, strict=True):
            own = _reordered(model.encoder, whole, copies)
            logits, *rest = model.decoder(previous, encoder_out=own)
            logs = model.get_normalized_probs((logits / search.temperature, *rest), log_probs=True)
            by_member.append(logs.gather(2, targets[..., None])[..., 0].float())
        result = torch.zeros(padded.shape, device=padded.device)
        result[block] = average_probabilities(torch.stack(by_member))
        scores.append(result.masked_fill_(~real, 0).cpu())
    return [scores]


def _encode(models: list[Any], chunk: Batch, pad: int, inputs: dict[str, Any]) -> list[Any]:
    """Each model's encoding of the chunk's `inputs`, as it would be within the whole batch.

    Speech encoders read their padding, so the chunk keeps the batch's width. They and the LSTM
    also expect one source to fill that width, so the batch's longest is encoded with the chunk.
    """
    whole = chunk.whole or chunk
    lengths = whole.lengths(pad)
    if max(chunk.lengths(pad)) == max(lengths):
        return [model.encoder.forward_torchscript(inputs) for model in models]
    longest = whole[[lengths.index(max(lengths))]].sample
    assert longest is not None
    joined = dict(inputs)
    for name, first in longest["net_input"].items():
        if isinstance(first, Tensor) and first.shape[:1] == (1,) and name in inputs:
            joined[name] = torch.cat([first, inputs[name]])
    own = torch.arange(1, len(chunk.ids) + 1, device=chunk.source.device)
    encoders = [model.encoder for model in models]
    return [_reordered(each, each.forward_torchscript(joined), own) for each in encoders]


def _reordered(encoder: Any, encoded: Any, sentences: Tensor) -> Any:
    """The encoding of `sentences`. `encoded` stays as it is."""

    def copied(part: Any) -> Any:  # the convolutional models reorder their dictionaries in place
        return {name: copied(each) for name, each in part.items()} if type(part) is dict else part

    # The class's method, since a generator replaces BART's own by one that does nothing.
    return type(encoder).reorder_encoder_out(encoder, copied(encoded), sentences)


def _forget_beam_size(models: list[Any]) -> None:
    """BART and fconv remember a beam size, which would break a later search of another size."""
    for model in models:
        if hasattr(model, "set_beam_size"):
            model.set_beam_size(1)
            vars(model.encoder).pop("reorder_encoder_out", None)
        for module in model.modules():
            if isinstance(module, BeamableMM):
                module.set_beam_size(None)


def _found(hypotheses: NBest, search: Search) -> SearchResult:
    """The hypotheses that have a finite score, as our decoder would return them."""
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
