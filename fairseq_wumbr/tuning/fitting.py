"""From a dev set to a whole rule: the steps of `wumbr tune`, in order."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.rule import GIVEN_SCORES, Predictor, Rule
from fairseq_wumbr.core.scripts import count_words
from fairseq_wumbr.evaluation.given_scores import GivenScores
from fairseq_wumbr.evaluation.metrics import spearman
from fairseq_wumbr.formats.sentences import Sentence
from fairseq_wumbr.mbr.builtin_rule import BUILT_IN_RULE
from fairseq_wumbr.mbr.feature_catalogue import SOURCE_FEATURES
from fairseq_wumbr.mbr.reranker import Reranker
from fairseq_wumbr.mbr.settings import RULE_OPTIONS, Settings
from fairseq_wumbr.mbr.signature import build_signature
from fairseq_wumbr.tuning.baselines import BUILT_IN, TOP, Baselines
from fairseq_wumbr.tuning.candidates import Candidates, Indices
from fairseq_wumbr.tuning.corpus_metrics import CorpusMetric, corpus_metric, mean
from fairseq_wumbr.tuning.cross_validation import MIN_SENTENCES, ChosenWeights, choose_weights
from fairseq_wumbr.tuning.dev_set import (
    check_scores,
    default_features,
    gather_candidates,
    member_features,
    members_are_systems,
    rows_of_hypotheses,
    usual_sizes,
    with_given_scores,
)
from fairseq_wumbr.tuning.metric_names import Aim
from fairseq_wumbr.tuning.predictor import fit_predictor, fit_score_predictor, held_out_predictions
from fairseq_wumbr.tuning.summary import fit_facts
from fairseq_wumbr.tuning.weights import Goal
from fairseq_wumbr.utilities.catalogue import UTILITY_OPTIONS, BuildOptions

logger = logging.getLogger(__name__)

# These metrics are always reported, and the predicted score always has them as features.
LEXICAL = ("bleu", "chrf")
MAX_FEATURES = 200


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    settings: Settings
    #: The features to weigh, or None for the default ones.
    features: Sequence[str] | None
    aim: Aim
    keep_length: bool
    #: How the metrics and the utilities are built.
    options: BuildOptions
    lowercase: bool = False


@dataclass(frozen=True)
class Fit:
    rule: Rule
    #: What was measured on the dev set, for the report and for the `fit` of the rule file.
    facts: dict[str, Any]
    dev: Candidates


def fit_to_references(
    sentences: Sequence[Sentence], references: Sequence[Sequence[str]], request: Request
) -> Fit:
    """`references` has one or more human translations for each sentence."""
    pools = [sentence.pool for sentence in sentences]
    baselines = Baselines.of(sentences, request.settings)
    names = _features_to_weigh(sentences, request)
    has_sources = all(pool.source is not None for pool in pools)
    if "comet" in request.aim and not has_sources:
        raise WumbrError("--metric comet needs the source text; give it with --source")
    for_predictor = [*LEXICAL, "length", *(SOURCE_FEATURES if has_sources else ())]
    if "score" in baselines.weights[TOP]:
        for_predictor.append("score")
    if BUILT_IN in baselines.weights:
        for_predictor += BUILT_IN_RULE.predictor.weights
    computed = _all_features([*names, *for_predictor], baselines)

    metric_names = dict.fromkeys([*LEXICAL, *request.aim])
    metrics = {name: corpus_metric(name, request.options) for name in metric_names}
    reranker = _reranker(computed, request)
    dev = gather_candidates(pools, references, reranker, metrics, request.lowercase)
    dev = replace(dev, documents=_document_numbers(sentences))

    names = _varying_features(dev, names, request)
    length_of = baselines.weights[baselines.for_length] if request.keep_length else None
    goal = Goal(request.aim, {name: metric.corpus for name, metric in metrics.items()}, length_of)
    chosen = choose_weights(dev, names, baselines, goal)
    words = sum(sum(map(count_words, own)) / len(own) for own in references)
    facts = fit_facts(dev, chosen, baselines, goal, words)

    predictor, measured = _metric_predictor(
        dev, chosen, [*names, *for_predictor], metrics, request.aim
    )
    # The rule stores the settings of its features only, and not those of the aim's metrics.
    settings = request.settings.with_features(computed)
    return Fit(_rule(chosen.weights, predictor, sentences, settings), facts | measured, dev)


def fit_to_scores(
    sentences: Sequence[Sentence],
    given: GivenScores,
    member_names: Sequence[str],
    request: Request,
    force: bool,
) -> Fit:
    """The same steps, with the user's own scores as the metric. `force` skips the order's check."""
    baselines = Baselines.of(sentences, request.settings)
    names = _features_to_weigh(sentences, request)
    for_predictor = [*LEXICAL, "length", "mismatch"]
    if members_are_systems(sentences):
        members = member_features(sentences)
        best = int(np.argmax(np.nan_to_num(given.member_means(len(members)), nan=-np.inf)))
        has_lists = any(sentence.samples > 1 for sentence in sentences)
        name = member_names[best] if best < len(member_names) else f"member {best}"
        baselines = baselines.with_best_member(best, name, has_lists)
        if request.features is None:
            names = list(dict.fromkeys([*names, *members]))
    computed = _all_features([*names, *for_predictor], baselines)

    pools = [sentence.pool for sentence in sentences]
    dev = gather_candidates(pools, [[]] * len(pools), _reranker(computed, request), metrics={})
    dev = replace(with_given_scores(dev, given), documents=_document_numbers(sentences))
    if not force:
        check_scores(dev, given, names)

    # A feature that is constant within each pool cannot choose, but it may predict the score.
    for_predictor = list(dict.fromkeys([*names, *for_predictor]))
    names = _varying_features(dev, names, request)
    length_of = baselines.weights[baselines.for_length] if request.keep_length else None
    goal = Goal(request.aim, {GIVEN_SCORES: mean}, length_of)
    chosen = choose_weights(dev, names, baselines, goal)
    facts = fit_facts(dev, chosen, baselines, goal, reference_words=None)
    facts |= {"hypotheses": len(given.scores), "scored": int((~np.isnan(given.scores)).sum())}
    facts["lower_is_better"] = given.lower_is_better

    predictor, measured = _score_predictor(dev, given, chosen, for_predictor)
    settings = request.settings.with_features(computed)
    return Fit(_rule(chosen.weights, predictor, sentences, settings), facts | measured, dev)


def _metric_predictor(
    dev: Candidates,
    chosen: ChosenWeights,
    names: Sequence[str],
    metrics: Mapping[str, CorpusMetric],
    aim: Aim,
) -> tuple[Predictor, dict[str, float]]:
    """The predictor of a winner's sentence score, and its held-out Spearman correlation."""
    winners = _unbiased_winners(dev, chosen)
    metric = "chrf" if "chrf" in aim else max(aim, key=aim.__getitem__)
    scores = metrics[metric].sentence(dev.statistics[metric][winners])
    features = {name: dev.features[name][winners] for name in names}
    fit = partial(fit_predictor, metric)
    measured = {}
    if len(scores) >= MIN_SENTENCES:
        predicted = held_out_predictions(features, scores, dev.folds(), fit)
        measured["confidence_spearman"] = round(spearman(predicted, scores), 3)
    return fit(features, scores), measured


def _score_predictor(
    dev: Candidates, given: GivenScores, chosen: ChosenWeights, names: Sequence[str]
) -> tuple[Predictor, dict[str, float]]:
    """The predictor of a given score, and how it ranks the winners, beside their length alone.

    People's scores are few and noisy, so it learns from all scored hypotheses, not just winners.
    """
    rows = rows_of_hypotheses(dev, given)
    usable = (rows >= 0) & ~np.isnan(given.scores)
    rows, scores = rows[usable], given.scores[usable]
    features = {name: dev.features[name][rows] for name in names}
    sentence_of = np.repeat(np.arange(len(dev.sizes)), dev.sizes)[rows]
    fit = partial(fit_score_predictor, rows_per_sentence=len(rows) / len(np.unique(sentence_of)))

    # One copy of each winner that has a score.
    distinct, first_copies = np.unique(rows, return_index=True)
    winners = first_copies[np.isin(distinct, _unbiased_winners(dev, chosen))]
    folds = [fold[sentence_of] for fold in dev.folds() if fold[sentence_of].any()]
    measured = {}
    if len(winners) >= MIN_SENTENCES and len(folds) > 1:
        predicted = held_out_predictions(features, scores, folds, fit)
        actual = dev.statistics[GIVEN_SCORES][rows[winners], 0]
        shortness = -np.array([len(dev.texts[row]) for row in rows[winners]], float)
        measured["confidence_spearman"] = round(spearman(predicted[winners], actual), 3)
        measured["length_spearman"] = round(spearman(shortness, actual), 3)
    return fit(features, scores), measured


def _unbiased_winners(dev: Candidates, chosen: ChosenWeights) -> Indices:
    """The held-out winners, since weights that were fitted on a sentence do too well on it."""
    if chosen.held_out is None or chosen.fallback:
        return dev.winners(chosen.weights)
    return chosen.held_out


def _document_numbers(sentences: Sequence[Sentence]) -> Indices | None:
    names = [sentence.records[0].document for sentence in sentences]
    if None in names:
        return None
    numbers: dict[str | None, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names])


def _all_features(names: Sequence[str], baselines: Baselines) -> tuple[str, ...]:
    """`names`, and the features that the baselines weigh."""
    of_baselines = [name for weights in baselines.weights.values() for name in weights]
    return tuple(dict.fromkeys([*names, *of_baselines]))


def _reranker(features: tuple[str, ...], request: Request) -> Reranker:
    """A reranker that serves only to compute `features`.

    Its own utility is a cheap one. The user's utility is among the features, where its values are
    read from the input if they are stored there.
    """
    settings = request.settings.with_features(features, utility="bleu")
    return Reranker(settings, request.options.threads, request.options.device, clean=False)


def _varying_features(dev: Candidates, names: Sequence[str], request: Request) -> list[str]:
    # Of two features that are copies, the first stays. `length` must, to keep the total length.
    varying = set(dev.varying(sorted(names, key=lambda name: name != "length")))
    if idle := [name for name in request.features or () if name not in varying]:
        logger.info("left out, as constant in each pool or a copy of another: %s", ", ".join(idle))
    return [name for name in names if name in varying]


def _features_to_weigh(sentences: Sequence[Sentence], request: Request) -> list[str]:
    names = list(request.features or default_features(sentences, request.settings, request.aim))
    if request.keep_length and "length" not in names:
        logger.info(
            "adding the feature length, which keeps the total length; --length fit omits it"
        )
        names.append("length")
    if len(names) > MAX_FEATURES:
        raise WumbrError(
            f"{len(names):,} features are over the limit of {MAX_FEATURES}; choose with --features"
        )
    return names


def _rule(
    weights: dict[str, float],
    predictor: Predictor,
    sentences: Sequence[Sentence],
    settings: Settings,
) -> Rule:
    """The rule, with the settings and the search that it must be used with."""
    if settings.depends_on("tokenize"):
        settings = replace(settings, tokenize=settings.tokenizer)
    stored = {
        name: getattr(settings, name)
        for name in RULE_OPTIONS
        if getattr(settings, name) is not None
        and (name not in UTILITY_OPTIONS or settings.depends_on(name))
    }
    sizes = usual_sizes([sentence.pool for sentence in sentences])
    signature = build_signature(
        settings,
        members=sizes["M"] or 1,
        samples=sizes["N"] or 1,
        references=sizes["refs"],
        provenance=sentences[0].provenance,
    )
    return Rule(weights, predictor, stored, signature, sentences[0].checkpoints)
