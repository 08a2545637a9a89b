"""The posterior-sampling sequence generator: search with every group, pool, choose."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

import numpy as np
import torch

from fairseq_wumbr.core.decision import Decision, Translation
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.core.threshold import Threshold
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search import SearchResult
from fairseq_wumbr.generation.length_limit import cut_off, search_to_the_end
from fairseq_wumbr.generation.model_features import ModelFeatures
from fairseq_wumbr.generation.search_plan import SearchPlan
from fairseq_wumbr.mbr.reranker import Reranker, check_script

# One sentence's best candidates, in the form that fairseq's commands print.
Printed = list[dict[str, Any]]


class Text(Protocol):
    """Tokens to the text that utilities see, which has no language tags."""

    @property
    def unprinted(self) -> set[int]:
        """The target tokens that are left out."""

    def sources(self, source: torch.Tensor) -> list[str] | None:
        """None for speech."""

    def targets(self, sentences: list[list[int]]) -> list[str]: ...


@dataclass(frozen=True)
class Results:
    """What the searches of a batch found, by sentence and group.

    `features` has those of `ModelFeatures`, by sentence and candidate.
    """

    candidates: list[list[SearchResult]]
    references: list[list[SearchResult]] | None = None
    features: list[list[dict[str, float]]] | None = None


@dataclass(frozen=True)
class Outcome:
    """Of one sentence. `tokens` is the winner's length, with its end token."""

    decision: Decision
    abstained: bool
    printed: Printed
    tokens: int

    def translation(self) -> Translation:
        parts = {field.name: getattr(self.decision, field.name) for field in fields(Decision)}
        return Translation(**parts, abstained=self.abstained)


class PosteriorSequenceGenerator:
    """With `overlap`, the next batch is searched while this one is reranked and printed.

    If the reranker's `script_is_guessed`, the first batch must bear it out.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        plan: SearchPlan,
        reranker: Reranker,
        *,
        threshold: Threshold | None,
        text: Text,
        overlap: bool,
        model_features: ModelFeatures | None = None,
        script_is_guessed: bool = False,
    ) -> None:
        # fairseq's commands read these two.
        self.eos, self.symbols_to_strip_from_output = plan.candidates.vocabulary.eos, text.unprinted
        self.plan, self.overlap = plan, overlap
        self._scheduler, self._reranker = scheduler, reranker
        self._model_features = model_features
        self._threshold, self._text = threshold, text
        self._worker = ThreadPoolExecutor(1)
        self._ahead: tuple[Batch, Future[Results]] | None = None
        self._script_is_guessed = script_is_guessed

    def generate(self, models: object, sample: dict[str, Any], **forced: Any) -> list[Printed]:
        """fairseq's interface. As its own generator does, this ignores `models`."""
        return [each.printed for each in self.translate(batch_of(sample, **forced))]

    def translate(
        self,
        batch: Batch,
        upcoming: Batch | None = None,
        *,
        seed: int | None = None,
        raw_sources: Sequence[str] | None = None,
    ) -> list[Outcome]:
        """`seed` replaces the plan's for the samples.

        The pools get the `raw_sources`, or else the text that the batch's tokens spell.
        """
        results = self._collect(batch) if seed is None else self._search(batch, seed)
        if upcoming is not None:
            self._ahead = upcoming, self._worker.submit(self._search, upcoming)

        sources = self._text.sources(batch.source)
        pools = []
        for i, sentence in enumerate(batch.ids.tolist()):
            source = None if sources is None else sources[i]
            if source is not None and not source.strip():
                self._blank(results, i)  # a model would invent a sentence
            if raw_sources is not None:
                source = raw_sources[i]
            hypotheses = self._hypotheses(sentence, results.candidates[i])
            if results.features is not None:
                pairs = zip(hypotheses, results.features[i], strict=True)
                hypotheses = [replace(each, features=features) for each, features in pairs]
            references = None
            if results.references is not None:
                references = self._hypotheses(sentence, results.references[i])
            pools.append(Pool(sentence, hypotheses, source, references))
        if self._script_is_guessed:
            texts = [each.text for pool in pools for each in pool.hypotheses[:4]]
            check_script(self._reranker.settings, texts, "in the first batch")
            self._script_is_guessed = False
        decisions = self._reranker.decide(pools)
        return list(map(self._outcome, decisions, results.candidates))

    def cut_off(self, batch: Batch, outcomes: Sequence[Outcome]) -> dict[int, str]:
        """The places in `batch` whose outputs were cut off, each with the end of a message."""
        return cut_off(self.plan, batch, [each.tokens for each in outcomes])

    def nothing(self) -> Printed:
        """An empty line, for a source that is not translated."""
        return [_printed(_empty(self.eos, 1), 0)]

    def _collect(self, batch: Batch) -> Results:
        if self._ahead is not None:
            (expected, future), self._ahead = self._ahead, None
            results = future.result()
            if _same_search(expected, batch):
                return results
        return self._search(batch)

    def _search(self, batch: Batch, seed: int | None = None) -> Results:
        searches = self.plan.searches(batch.source.shape[1])
        if seed is not None:
            searches = [replace(search, seed=seed) for search in searches]
        candidates, *references = search_to_the_end(self._scheduler, self.plan, batch, searches)
        features = self._model_features.of(batch, candidates) if self._model_features else None
        return Results(candidates, references[0] if references else None, features)

    def _blank(self, results: Results, place: int) -> None:
        """Make every hypothesis of one sentence the empty one, which is certain."""
        groups, size = len(results.candidates[place]), self.plan.candidates.size
        results.candidates[place] = [_empty(self.eos, size)] * groups
        if results.references is not None and self.plan.references is not None:
            results.references[place] = [_empty(self.eos, self.plan.references.size)] * groups
        if results.features is not None:
            names = {name for own in results.features[place] for name in own}
            results.features[place] = [dict.fromkeys(sorted(names), 0.0)] * (groups * size)

    def _hypotheses(self, sentence: int, searches: Sequence[SearchResult]) -> list[Hypothesis]:
        hypotheses: list[Hypothesis] = []
        for member, found in enumerate(searches):
            if not len(found.lengths):
                raise WumbrError(
                    f"sentence {sentence}: search {member} found nothing with a finite score; lower"
                    " --posterior-temperature, drop --fp16, or check the checkpoint's weights"
                )
            lengths = found.lengths.tolist()
            tokens = [row[:n] for row, n in zip(found.tokens.tolist(), lengths, strict=True)]
            texts = self._text.targets(tokens)
            logprobs = found.logprobs.tolist() if self.plan.has_logprobs else [None] * len(texts)
            hypotheses += map(
                Hypothesis, texts, [member] * len(texts), logprobs, found.scores.tolist()
            )
        return hypotheses

    def _outcome(self, decision: Decision, searches: Sequence[SearchResult]) -> Outcome:
        starts = np.cumsum([0] + [len(found.lengths) for found in searches])
        printed = []
        for index in decision.ranking[: self.plan.nbest]:
            member = decision.pool.hypotheses[index].member
            printed.append(_printed(searches[member], index - starts[member]))
        tokens = len(printed[0]["tokens"])
        abstained = self._threshold is not None and self._threshold.rejects(decision)
        if abstained:
            total = printed[0]["positional_scores"].sum(0, keepdim=True)
            empty = {
                "tokens": torch.tensor([self.eos]),
                "positional_scores": total,
                "alignment": [],
            }
            printed = [printed[0] | empty]
        return Outcome(decision, abstained, printed, tokens)


def batch_of(
    sample: dict[str, Any],
    prefix_tokens: torch.Tensor | None = None,
    constraints: torch.Tensor | None = None,
    bos_token: int | None = None,
    **unknown: object,
) -> Batch:
    """From the arguments of fairseq's `generate`."""
    if unknown:
        raise WumbrError(
            f"--mbr-aggregation cannot serve a task that gives its generator {min(unknown)}; drop"
            " the flag"
        )
    inputs = sample["net_input"]
    source = next(inputs[name] for name in ("src_tokens", "source", "features") if name in inputs)
    if prefix_tokens is not None:
        prefix_tokens = prefix_tokens.to(source.device, torch.long)
    start = None if bos_token is None else int(bos_token)
    ids = sample["id"].to(source.device)
    return Batch(ids, source, prefix_tokens, constraints, start=start, sample=sample)


def _same_search(first: Batch, second: Batch) -> bool:
    def same(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
        return one is other if one is None or other is None else torch.equal(one, other)

    parts = (first.ids, second.ids), (first.source, second.source), (first.prefix, second.prefix)
    return first.start == second.start and all(same(*pair) for pair in parts)


def _empty(eos: int, size: int) -> SearchResult:
    tokens, zeros = np.full((size, 1), eos), np.zeros(size)
    token_scores, lengths = np.zeros((size, 1), np.float32), np.ones(size, np.int64)
    return SearchResult(tokens, token_scores, lengths, zeros, zeros, [[]] * size)


def _printed(found: SearchResult, index: int) -> dict[str, Any]:
    """The tensors are copies, because fairseq changes their base in place."""
    length = found.lengths[index]
    return {
        "tokens": torch.tensor(found.tokens[index, :length], dtype=torch.long),
        "score": torch.tensor(found.scores[index], dtype=torch.float32),
        "positional_scores": torch.tensor(found.token_scores[index, :length]),
        "alignment": found.alignments[index] if found.alignments else torch.empty(0),
    }
