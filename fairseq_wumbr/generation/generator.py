"""The posterior-sampling sequence generator: search with every group, pool, choose."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fairseq_wumbr.core.decision import Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.core.subwords import find_subword_marker
from fairseq_wumbr.core.threshold import Threshold
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search_result import SearchResult
from fairseq_wumbr.generation.model_features import ModelFeatures
from fairseq_wumbr.generation.search_plan import SearchPlan
from fairseq_wumbr.mbr.reranker import Reranker

logger = logging.getLogger(__name__)

# (dictionary, sentences of tokens) -> the text that utilities see
Detokenize = Callable[[Any, list[list[int]]], list[str]]


@dataclass(frozen=True)
class Results:
    """What the searches of a batch found, by sentence and group.

    `features` has those of `ModelFeatures`, by sentence and candidate.
    """

    candidates: list[list[SearchResult]]
    references: list[list[SearchResult]] | None = None
    features: list[list[dict[str, float]]] | None = None


@dataclass(frozen=True)
class Translation:
    """`printed` holds the best candidates in the form that fairseq's commands print."""

    decision: Decision
    abstained: bool
    printed: list[dict[str, Any]]


class PosteriorSequenceGenerator:
    """With `overlap`, the next batch is searched while this one is reranked and printed."""

    def __init__(
        self,
        scheduler: Scheduler,
        plan: SearchPlan,
        reranker: Reranker,
        threshold: Threshold | None,
        detokenize: Detokenize,
        dictionaries: tuple[Any, Any],
        overlap: bool,
        model_features: ModelFeatures | None = None,
    ) -> None:
        self.eos = plan.candidates.vocabulary.eos  # fairseq's commands read this
        self.overlap = overlap
        self._scheduler, self._plan, self._reranker = scheduler, plan, reranker
        self._model_features = model_features
        self._threshold, self._detokenize = threshold, detokenize
        self._source_dictionary, self._target_dictionary = dictionaries
        self._worker = ThreadPoolExecutor(1)
        self._ahead: tuple[Batch, Future[Results]] | None = None
        self._warned_of_markers = False

    def generate(
        self, models: object, sample: dict[str, Any], **forced: Any
    ) -> list[list[dict[str, Any]]]:
        """fairseq's interface. As its own generator does, this ignores `models`."""
        return [each.printed for each in self.translate(batch_of(sample, **forced))]

    def translate(self, batch: Batch, upcoming: Batch | None = None) -> list[Translation]:
        results = self._collect(batch)
        if upcoming is not None:
            self._ahead = upcoming, self._worker.submit(self._search, upcoming)

        sources = self._detokenize(self._source_dictionary, batch.source.tolist())
        pools = []
        for i, sentence in enumerate(batch.ids.tolist()):
            hypotheses = self._hypotheses(sentence, results.candidates[i])
            if results.features is not None:
                pairs = zip(hypotheses, results.features[i], strict=True)
                hypotheses = [replace(each, features=features) for each, features in pairs]
            references = None
            if results.references is not None:
                references = self._hypotheses(sentence, results.references[i])
            pools.append(Pool(sentence, hypotheses, sources[i], references))
        decisions = self._reranker.decide(pools)
        self._warn_of_markers(decisions)
        return list(map(self._translation, decisions, results.candidates))

    def _collect(self, batch: Batch) -> Results:
        if self._ahead is not None:
            (expected, future), self._ahead = self._ahead, None
            results = future.result()
            if torch.equal(expected.ids, batch.ids):
                return results
        return self._search(batch)

    def _search(self, batch: Batch) -> Results:
        candidates, *references = self._scheduler.run(
            batch, self._plan.searches(batch.source.shape[1])
        )
        features = self._model_features.of(batch, candidates) if self._model_features else None
        return Results(candidates, references[0] if references else None, features)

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
            texts = self._detokenize(self._target_dictionary, tokens)
            logprobs = found.logprobs.tolist() if self._plan.has_logprobs else [None] * len(texts)
            hypotheses += map(
                Hypothesis, texts, [member] * len(texts), logprobs, found.scores.tolist()
            )
        return hypotheses

    def _translation(self, decision: Decision, searches: Sequence[SearchResult]) -> Translation:
        starts = np.cumsum([0] + [len(found.lengths) for found in searches])
        printed = []
        for index in decision.ranking[: self._plan.nbest]:
            member = decision.pool.hypotheses[index].member
            printed.append(_printed(searches[member], index - starts[member]))
        abstained = self._threshold is not None and self._threshold.rejects(decision.confidence)
        if abstained:
            total = printed[0]["positional_scores"].sum(0, keepdim=True)
            empty = {
                "tokens": torch.tensor([self.eos]),
                "positional_scores": total,
                "alignment": [],
            }
            printed = [printed[0] | empty]
        return Translation(decision, abstained, printed)

    def _warn_of_markers(self, decisions: list[Decision]) -> None:
        if self._warned_of_markers or not self._reranker.settings.terms:
            return
        if marker := find_subword_marker(decision.output for decision in decisions):
            self._warned_of_markers = True
            logger.warning(
                "the translations hold the subword marker %s, so the utility compares pieces and"
                " not words; add --remove-bpe or --remove-bpe sentencepiece",
                marker,
            )


def batch_of(
    sample: dict[str, Any],
    prefix_tokens: torch.Tensor | None = None,
    constraints: torch.Tensor | None = None,
) -> Batch:
    source = sample["net_input"]["src_tokens"]
    return Batch(sample["id"].to(source.device), source, prefix_tokens, constraints)


def _printed(found: SearchResult, index: int) -> dict[str, Any]:
    """The tensors are copies, because fairseq changes their base in place."""
    length = found.lengths[index]
    return {
        "tokens": torch.tensor(found.tokens[index, :length], dtype=torch.long),
        "score": torch.tensor(found.scores[index], dtype=torch.float32),
        "positional_scores": torch.tensor(found.token_scores[index, :length]),
        "alignment": found.alignments[index] if found.alignments else torch.empty(0),
    }
