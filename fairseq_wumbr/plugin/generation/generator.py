"""The generator of uncertainty-aware MBR: members → search → pool → decision.

1. **Members.** Each is one set of weights: a draw from a checkpoint's posterior, or its mean. The
   aggregation splits them into groups.
2. **Search.** Each group runs one beam search, or samples, on the mean of its members' next-token
   probabilities. That is the paper's token level, Eq. 8 and 9.
3. **Pool.** All the groups' hypotheses for a sentence form one multiset.
4. **Decision.** The candidate with the highest expected utility over all the groups wins. That is
   the paper's sequence level, Eq. 12. A decision rule may weigh further features.

So `tok` is one group of all members, `seq` has one member in each group, and `hier` does both.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_wumbr.core.decision import Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.core.threshold import Threshold
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search import SearchResult
from fairseq_wumbr.mbr.option_values import check_weights
from fairseq_wumbr.mbr.reranker import Reranker, check_script
from fairseq_wumbr.plugin.generation.detokenizer import Detokenizer
from fairseq_wumbr.plugin.generation.model_features import ModelFeatures
from fairseq_wumbr.plugin.generation.search_plan import (
    SearchPlan,
    cut_off,
    search_to_the_end,
    without_forced_scores,
)
from fairseq_wumbr.plugin.generation.task_interface import (
    LookAhead,
    NBest,
    Outcome,
    TaskFacingGenerator,
)
from fairseq_wumbr.posterior.checkpoint import Reader, read_checkpoint
from fairseq_wumbr.posterior.members import Member, plan_members

# 1. Members


@dataclass(frozen=True)
class Ensemble:
    """The members, in groups. Their weights are computed later, when an engine asks for them."""

    paths: Sequence[str]
    groups: Sequence[Sequence[Member]]
    #: Each group's weight in the decision, or None for equal weights.
    group_weights: tuple[float, ...] | None
    #: Each member's weight in its group's mean probability, or None for equal weights.
    member_weights: tuple[float, ...] | None
    #: The number of draws from each checkpoint. With 0, the members are the checkpoints' means.
    draws: int
    #: What the signature says of the members.
    provenance: dict[str, object]
    #: Each checkpoint's state dict, with shapes but no values.
    layouts: Sequence[Mapping[str, Tensor]]


def plan_ensemble(
    paths: Sequence[str],
    aggregation: str,
    *,
    samples: int | None,
    temperature: float | None,
    weights: Sequence[float] | None,
    seed: int,
    read: Reader = read_checkpoint,
) -> Ensemble:
    """`samples` and `temperature` are the posterior's. `weights` has one for each checkpoint."""
    members = plan_members(paths, samples, temperature, seed, read, aggregation == "hier")
    draws = 0 if members[0].draw is None else len(members) // len(paths)
    if aggregation == "hier" and not draws:
        raise WumbrError(
            "--mbr-aggregation hier averages each checkpoint's draws, but none are taken;"
            " add --posterior-samples, or use seq"
        )
    size = {"seq": 1, "hier": draws, "tok": len(members)}[aggregation]
    groups = [members[start : start + size] for start in range(0, len(members), size)]

    group_weights = member_weights = mixture = None
    if weights is not None:
        if len(weights) != len(paths):
            raise WumbrError(
                f"--mbr-member-weights has {len(weights)} weights for {len(paths)} checkpoints;"
                " give one for each"
            )
        check_weights(weights, "--mbr-member-weights")
        if aggregation != "tok":
            group_weights = tuple(weights[group[0].checkpoint] for group in groups)
        elif len(set(weights)) > 1:
            member_weights = tuple(weights[member.checkpoint] for member in members)
            mixture = ",".join(f"{weight / sum(member_weights):g}" for weight in member_weights)

    temperature = 1.0 if temperature is None else temperature
    provenance: dict[str, object] = {
        "aggregation": aggregation,
        "checkpoints": len(paths),
        "draws": draws,
        "posterior-temperature": temperature if draws else None,
        "mixture": mixture,
    }
    layouts = [
        {name: tensor.to("meta") for name, tensor in read(path)["model"].items()} for path in paths
    ]
    return Ensemble(paths, groups, group_weights, member_weights, draws, provenance, layouts)


@dataclass(frozen=True)
class _Found:
    """What the searches found for one sentence."""

    #: One result for each group.
    candidates: list[SearchResult]
    #: Likewise, if the pseudo-references are sampled apart from the candidates.
    references: list[SearchResult] | None
    #: Each candidate's `ModelFeatures`, if any are needed.
    features: list[dict[str, float]] | None


class PosteriorSequenceGenerator(TaskFacingGenerator):
    """Takes the place of `replaced`, the `SequenceGenerator` that the user's task has built.

    `scheduler` holds the ensemble's groups. With `overlap`, callers should search the
    next batch while this one is reranked. If `script_is_guessed`, the first batch's output is
    checked against the writing system that the reranker assumes.
    """

    def __init__(
        self,
        replaced: Any,
        scheduler: Scheduler,
        plan: SearchPlan,
        reranker: Reranker,
        *,
        detokenizer: Detokenizer,
        model_features: ModelFeatures | None,
        threshold: Threshold | None,
        signature: str,
        overlap: bool,
        script_is_guessed: bool,
    ) -> None:
        super().__init__(replaced)
        self.plan, self.signature, self.overlap = plan, signature, overlap
        self.symbols_to_strip_from_output = detokenizer.unprinted  # fairseq's commands read this
        self._scheduler, self._reranker, self._detokenizer = scheduler, reranker, detokenizer
        self._model_features, self._threshold = model_features, threshold
        self._script_is_guessed = script_is_guessed
        self._look_ahead: LookAhead[list[_Found]] = LookAhead(plan.prefix_size)

    def generate(self, models: object, sample: dict[str, Any], **arguments: Any) -> list[NBest]:
        """Each sentence's best candidates. Like fairseq's own generator, it ignores `models`."""
        step, batch = self._read_call(sample, **arguments)

        found = self._look_ahead.result_for(batch) or self._search(batch, step.seed)
        if step.next_sample is not None:
            self._look_ahead.start(self._search, batch, step.next_sample)

        sources = self._detokenizer.sources(batch.source)
        for place, source in enumerate(sources):
            if source is not None and not source.strip():
                found[place] = self._only_empty(found[place])  # a model would invent a sentence
        pools = list(map(self._pool, batch.ids.tolist(), step.raw_sources or sources, found))

        step.outcomes = self._decide(batch, pools, found)
        return [outcome.nbest for outcome in step.outcomes]

    # 2. Search

    def _search(self, batch: Batch, seed: int | None = None) -> list[_Found]:
        """Let every group search for every sentence.

        At each step, a group's next-token distribution is the mean of its M members' (Eq. 8 and 9,
        computed in `decoding/token_averaging.py`):

            p(y_t | y_<t, x) = 1/M Σ_m p(y_t | y_<t, x, θ_m)
        """
        searches = self.plan.searches(batch.source.shape[1])
        if seed is not None:
            searches = [replace(search, seed=seed) for search in searches]
        results = search_to_the_end(self._scheduler, self.plan, batch, searches)
        if forced := self.plan.forced_tokens:
            for search, by_sentence in zip(searches, results, strict=True):
                for by_group in by_sentence:
                    by_group[:] = [without_forced_scores(each, search, forced) for each in by_group]
        candidates, *references = results
        features = self._model_features.of(batch, candidates) if self._model_features else None
        return [
            _Found(own, references[0][i] if references else None, features[i] if features else None)
            for i, own in enumerate(candidates)
        ]

    def _only_empty(self, found: _Found) -> _Found:
        """`found` with every hypothesis replaced by the empty one, at probability 1."""
        groups, size = len(found.candidates), self.plan.candidates.size
        references = features = None
        if self.plan.references is not None:
            references = [_empty_result(self.eos, self.plan.references.size)] * groups
        if found.features is not None:
            names = {name for own in found.features for name in own}
            features = [dict.fromkeys(sorted(names), 0.0)] * (groups * size)
        return _Found([_empty_result(self.eos, size)] * groups, references, features)

    # 3. Pool

    def _pool(self, sentence: int, source: str | None, found: _Found) -> Pool:
        """All the groups' hypotheses as text. Duplicates stay, since they count in the decision."""
        candidates = self._as_text(sentence, found.candidates)
        if found.features is not None:
            pairs = zip(candidates, found.features, strict=True)
            candidates = [replace(each, features=features) for each, features in pairs]
        references = None if found.references is None else self._as_text(sentence, found.references)
        return Pool(sentence, candidates, source, references)

    def _as_text(self, sentence: int, by_group: Sequence[SearchResult]) -> list[Hypothesis]:
        hypotheses: list[Hypothesis] = []
        for group, result in enumerate(by_group):
            if not len(result.lengths):
                raise WumbrError(
                    f"sentence {sentence}: search {group} found nothing with a finite score; lower"
                    " --posterior-temperature, drop --fp16, or check the checkpoint's weights"
                )
            lengths = result.lengths.tolist()
            tokens = [row[:n] for row, n in zip(result.tokens.tolist(), lengths, strict=True)]
            texts = self._detokenizer.targets(tokens)
            logprobs = result.logprobs.tolist() if self.plan.has_logprobs else [None] * len(texts)
            # In a pool, each group counts as one member.
            hypotheses += map(
                Hypothesis, texts, [group] * len(texts), logprobs, result.scores.tolist()
            )
        return hypotheses

    # 4. Decision

    def _decide(self, batch: Batch, pools: list[Pool], found: list[_Found]) -> list[Outcome]:
        """Rank each pool's candidates.

        A candidate's expected utility is the mean, over the G groups, of its mean utility against
        that group's hypotheses H_g (Eq. 12, computed in `mbr/expected_utility.py`):

            U(y) = 1/G Σ_g 1/|H_g| Σ_{y' in H_g} u(y, y')
        """
        if self._script_is_guessed:
            texts = [each.text for pool in pools for each in pool.hypotheses[:4]]
            check_script(self._reranker.settings, texts, "in the first batch")
            self._script_is_guessed = False
        decisions = self._reranker.decide(pools)

        nbests = list(map(self._nbest, decisions, found))
        cut = cut_off(self.plan, batch, [len(nbest[0]["tokens"]) for nbest in nbests])
        outcomes = []
        for place, (decision, nbest) in enumerate(zip(decisions, nbests, strict=True)):
            abstained = self._threshold is not None and self._threshold.rejects(decision)
            if abstained:
                nbest = [_without_words(nbest[0], self.eos)]
            outcomes.append(Outcome(decision, abstained, nbest, cut.get(place)))
        return outcomes

    def _nbest(self, decision: Decision, found: _Found) -> NBest:
        starts = np.cumsum([0] + [len(result.lengths) for result in found.candidates])
        nbest = []
        for index in decision.ranking[: self.plan.nbest]:
            group = decision.pool.hypotheses[index].member
            nbest.append(_fairseq_hypothesis(found.candidates[group], index - starts[group]))
        return nbest


# Hypotheses in the form that fairseq prints


def empty_nbest(eos: int) -> NBest:
    """An empty line, for a source that is not translated."""
    return [_fairseq_hypothesis(_empty_result(eos, 1), 0)]


def _empty_result(eos: int, size: int) -> SearchResult:
    tokens, zeros = np.full((size, 1), eos), np.zeros(size)
    token_scores, lengths = np.zeros((size, 1), np.float32), np.ones(size, np.int64)
    return SearchResult(tokens, token_scores, lengths, zeros, zeros, [[]] * size)


def _fairseq_hypothesis(result: SearchResult, index: int) -> dict[str, Any]:
    """The tensors are copies, because fairseq converts the scores to base 2 in place."""
    length = result.lengths[index]
    return {
        "tokens": torch.tensor(result.tokens[index, :length], dtype=torch.long),
        "score": torch.tensor(result.scores[index], dtype=torch.float32),
        "positional_scores": torch.tensor(result.token_scores[index, :length]),
        "alignment": result.alignments[index] if result.alignments else torch.empty(0),
    }


def _without_words(hypothesis: dict[str, Any], eos: int) -> dict[str, Any]:
    """An abstention prints as an empty line that keeps the winner's score."""
    total = hypothesis["positional_scores"].sum(0, keepdim=True)
    return hypothesis | {"tokens": torch.tensor([eos]), "positional_scores": total, "alignment": []}
