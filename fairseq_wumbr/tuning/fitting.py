"""From a dev set to a whole rule: the steps of `wumbr tune`, in order."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.rule import Predictor, Rule
from fairseq_wumbr.core.scripts import count_words
from fairseq_wumbr.formats.combine import Sentence
from fairseq_wumbr.mbr.builtin_rule import BUILT_IN_RULE
from fairseq_wumbr.mbr.feature_names import SOURCE_FEATURES
from fairseq_wumbr.mbr.reranker import Reranker
from fairseq_wumbr.mbr.settings import RULE_OPTIONS, Settings
from fairseq_wumbr.mbr.signature import build_signature
from fairseq_wumbr.tuning.ascent import Goal
from fairseq_wumbr.tuning.candidates import Candidates
from fairseq_wumbr.tuning.choices import BUILT_IN, TOP, Baselines, default_features
from fairseq_wumbr.tuning.corpus_metrics import corpus_metric
from fairseq_wumbr.tuning.dev_set import gather_candidates, usual_sizes
from fairseq_wumbr.tuning.metric_names import Aim
from fairseq_wumbr.tuning.predictor import fit_predictor, held_out_correlation
from fairseq_wumbr.tuning.summary import fit_facts
from fairseq_wumbr.tuning.tuner import MIN_SENTENCES, rounded, tune
from fairseq_wumbr.utilities.catalogue import UTILITY_OPTIONS, BuildOptions

logger = logging.getLogger(__name__)

# Reported whatever the aim, and always offered to the confidence.
LEXICAL = ("bleu", "chrf")
MAX_FEATURES = 200


@dataclass(frozen=True)
class Request:
    """`features` is None for the defaults. `options` serve the metrics and the utilities."""

    settings: Settings
    features: Sequence[str] | None
    aim: Aim
    keep_length: bool
    options: BuildOptions
    lowercase: bool = False


@dataclass(frozen=True)
class Fit:
    rule: Rule
    facts: dict[str, Any]
    dev: Candidates


def fit_rule(
    sentences: Sequence[Sentence], references: Sequence[Sequence[str]], request: Request
) -> Fit:
    """`references` has each sentence's own, one or more."""
    pools = [sentence.pool for sentence in sentences]
    baselines = Baselines.of(sentences, request.settings)
    names = _features_to_weigh(sentences, request)
    has_sources = all(pool.source is not None for pool in pools)
    if "comet" in request.aim and not has_sources:
        raise WumbrError("--metric comet needs the source text; give it with --source")
    signals = [*LEXICAL, "length", *(SOURCE_FEATURES if has_sources else ())]
    if "score" in baselines.weights[TOP]:
        signals.append("score")
    if BUILT_IN in baselines.weights:
        signals += BUILT_IN_RULE.predictor.weights
    of_baselines = [name for weights in baselines.weights.values() for name in weights]
    computed = tuple(dict.fromkeys([*names, *signals, *of_baselines]))

    options = request.options
    metrics = {
        name: corpus_metric(name, options) for name in dict.fromkeys([*LEXICAL, *request.aim])
    }
    # The baseline's terms are features too. As the utility they would be computed even if stored.
    gathering = request.settings.with_features(computed, utility="bleu")
    reranker = Reranker(gathering, options.threads, options.device, clean=False)
    dev = gather_candidates(pools, references, reranker, metrics, request.lowercase)

    # `length` goes first, so that it is not the one to be dropped for a copy of it.
    varying = set(dev.varying(sorted(names, key=lambda name: name != "length")))
    if request.features and (idle := [name for name in request.features if name not in varying]):
        logger.info("left out, as constant in each pool or a copy of another: %s", ", ".join(idle))
    names = [name for name in names if name in varying]
    length_of = baselines.weights[baselines.for_length] if request.keep_length else None
    goal = Goal(request.aim, {name: metric.corpus for name, metric in metrics.items()}, length_of)
    tuned = tune(dev, names, baselines, goal)
    words = sum(sum(map(count_words, own)) / len(own) for own in references)
    facts = fit_facts(dev, tuned, baselines, goal, words)

    # The winners of weights that saw their references would score too well.
    rows = (
        tuned.held_out
        if tuned.held_out is not None and not tuned.fallback
        else dev.winners(tuned.weights)
    )
    metric = "chrf" if "chrf" in request.aim else max(request.aim, key=request.aim.__getitem__)
    scores = metrics[metric].sentence(dev.statistics[metric][rows])
    known = {name: dev.features[name][rows] for name in [*names, *signals]}
    if len(pools) >= MIN_SENTENCES:
        facts["confidence_spearman"] = round(held_out_correlation(known, scores), 3)
    predictor = fit_predictor(metric, known, scores)
    predictor = Predictor(
        metric, float(f"{predictor.intercept:.6g}"), rounded(dict(predictor.weights))
    )
    # A model that only the aim uses is none of the rule's settings.
    settings = request.settings.with_features(computed)
    return Fit(_rule(tuned.weights, predictor, sentences, settings), facts, dev)


def _features_to_weigh(sentences: Sequence[Sentence], request: Request) -> list[str]:
    names = list(request.features or default_features(sentences, request.settings, request.aim))
    if request.keep_length and "length" not in names:
        logger.info("adding the feature length, to keep the total length; --length fit does not")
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
