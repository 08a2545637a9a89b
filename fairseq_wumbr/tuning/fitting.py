"""From a dev set to a whole rule: the steps of `wumbr tune`, in order."""

import logging
from collections.abc import Mapping, Sequence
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
from fairseq_wumbr.tuning.baselines import BUILT_IN, TOP, Baselines
from fairseq_wumbr.tuning.candidates import Candidates
from fairseq_wumbr.tuning.corpus_metrics import CorpusMetric, corpus_metric
from fairseq_wumbr.tuning.cross_validation import MIN_SENTENCES, ChosenWeights, choose_weights
from fairseq_wumbr.tuning.dev_set import default_features, gather_candidates, usual_sizes
from fairseq_wumbr.tuning.metric_names import Aim
from fairseq_wumbr.tuning.predictor import fit_predictor, held_out_correlation
from fairseq_wumbr.tuning.summary import fit_facts
from fairseq_wumbr.tuning.weights import Goal, rounded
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


def fit_rule(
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

    names = _varying_features(dev, names, request)
    length_of = baselines.weights[baselines.for_length] if request.keep_length else None
    goal = Goal(request.aim, {name: metric.corpus for name, metric in metrics.items()}, length_of)
    chosen = choose_weights(dev, names, baselines, goal)
    words = sum(sum(map(count_words, own)) / len(own) for own in references)
    facts = fit_facts(dev, chosen, baselines, goal, words)

    predictor, correlation = _predictor(dev, chosen, [*names, *for_predictor], metrics, request.aim)
    if len(pools) >= MIN_SENTENCES:
        facts["confidence_spearman"] = round(correlation, 3)
    # The rule stores the settings of its features only, and not those of the aim's metrics.
    settings = request.settings.with_features(computed)
    return Fit(_rule(chosen.weights, predictor, sentences, settings), facts, dev)


def _predictor(
    dev: Candidates,
    chosen: ChosenWeights,
    names: Sequence[str],
    metrics: Mapping[str, CorpusMetric],
    aim: Aim,
) -> tuple[Predictor, float]:
    """The predictor of a winner's sentence score, and its held-out Spearman correlation."""
    # Weights that were fitted on a sentence's reference pick a winner that scores too well.
    winners = chosen.held_out
    if winners is None or chosen.fallback:
        winners = dev.winners(chosen.weights)
    metric = "chrf" if "chrf" in aim else max(aim, key=aim.__getitem__)
    scores = metrics[metric].sentence(dev.statistics[metric][winners])
    features = {name: dev.features[name][winners] for name in names}
    fitted = fit_predictor(metric, features, scores)
    predictor = Predictor(metric, float(f"{fitted.intercept:.6g}"), rounded(fitted.weights))
    if len(scores) < MIN_SENTENCES:
        return predictor, 0.0
    return predictor, held_out_correlation(features, scores, dev.folds())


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
