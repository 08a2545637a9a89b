"""What `wumbr tune` found, as the `fit` of a rule's file and as tables for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from fairseq_wumbr.core.rule import GIVEN_SCORES, Rule
from fairseq_wumbr.core.table import format_table
from fairseq_wumbr.evaluation.options import AIM_TITLES
from fairseq_wumbr.tuning.baselines import Baselines
from fairseq_wumbr.tuning.candidates import Candidates
from fairseq_wumbr.tuning.cross_validation import AIM, MIN_SENTENCES, ChosenWeights, corpus_scores
from fairseq_wumbr.tuning.weights import Goal, spreads

HELD_OUT = "fitted weights, held out"
RULE = "the rule, on all of the dev set"
_RATIO_TITLES = {
    "length_to_references": "length / references",
    "length_to_baseline": "length / baseline",
}


def fit_facts(
    dev: Candidates,
    chosen: ChosenWeights,
    baselines: Baselines,
    goal: Goal,
    reference_words: float | None,
) -> dict[str, Any]:
    """The `fit` of the rule file. `reference_words` is the total length of any references."""
    systems = {name: dev.winners(weights) for name, weights in baselines.weights.items()}
    if chosen.held_out is not None:
        systems[HELD_OUT] = chosen.held_out
    systems[RULE] = dev.winners(chosen.weights)
    words = {name: float(dev.features["length"][rows].sum()) for name, rows in systems.items()}
    scores = {}
    for name, rows in systems.items():
        if not dev.is_scored[rows].any():
            continue
        scores[name] = own = _short(corpus_scores(dev, rows, goal), dev.decimals)
        if reference_words is not None:
            own["length_to_references"] = round(words[name] / max(reference_words, 1), 3)
        own["length_to_baseline"] = round(words[name] / max(words[baselines.for_length], 1), 3)
    facts = {
        "sentences": len(dev.sizes),
        "aim": _short(goal.aim, 4),
        "length": "fit" if goal.length_of is None else "keep",
        "length_baseline": baselines.for_length,
        "fallback": chosen.fallback,
        "scores": scores,
        "gains": {
            baseline: {metric: _short(asdict(gain), dev.decimals) for metric, gain in found.items()}
            for baseline, found in chosen.gains.items()
        },
    }
    if dev.documents is not None:
        facts["documents"] = int(dev.documents.max()) + 1
    return facts


def describe_fit(rule: Rule, facts: Mapping[str, Any], dev: Candidates) -> str:
    metrics = [*dev.statistics, AIM] if len(facts["aim"]) > 1 else list(dev.statistics)
    parts = [_weights(rule, dev)]
    if facts["scores"]:
        parts.append(_scores(facts["scores"], metrics, dev.decimals))
    if facts["gains"]:
        parts.append(_gains(facts["gains"], metrics, dev))
    return "\n\n".join([*parts, "\n".join(_notes(rule, facts))])


def _notes(rule: Rule, facts: Mapping[str, Any]) -> Iterator[str]:
    size = f"{facts['sentences']:,} sentences"
    if "documents" in facts:
        size += f" in {facts['documents']:,} document(s)"
    if GIVEN_SCORES in facts["aim"]:
        yield f"{size}; {facts['scored']:,} of {facts['hypotheses']:,} hypotheses have a score."
        if facts["lower_is_better"]:
            yield "The scores are negated, so that higher is better."
    else:
        aim = " + ".join(f"{share:.2g} {AIM_TITLES[name]}" for name, share in facts["aim"].items())
        yield f"{size}. The aim is {aim}."
    if facts.get("documents", MIN_SENTENCES) < MIN_SENTENCES:
        yield "With so few documents, the intervals resample sentences, and may be too narrow."
    held = "kept at that of" if facts["length"] == "keep" else "fitted; its baseline is"
    yield f"The total length is {held} {facts['length_baseline']}."

    if "confidence_spearman" in facts:
        yield (
            f"The confidence predicts sentence {AIM_TITLES[rule.predictor.metric]} with a held-out "
            f"Spearman correlation of {facts['confidence_spearman']:.2f}."
        )
    if "length_spearman" in facts:
        yield f"Ranking the outputs by their length alone gives {facts['length_spearman']:.2f}."
    if spans := facts.get("spans"):
        yield (
            f"On {spans['hypotheses']:,} labelled hypotheses, error spans find wrong words with an "
            f"F1 of {spans['default_f1']:.2f} at the default threshold, and a held-out "
            f"{spans['held_out_f1']:.2f} at a fitted one. The rule uses {spans['threshold']:g}."
        )


def _weights(rule: Rule, dev: Candidates) -> str:
    """The last column shows how much each feature matters, whatever its unit."""
    sizes = spreads(dev, list(rule.weights))
    rows = [
        [name, f"{weight:.4g}", f"{weight * size:.2f}"]
        for (name, weight), size in zip(rule.weights.items(), sizes, strict=True)
    ]
    return format_table([["feature", "weight", "weight x spread"], *rows])


def _scores(scores: Mapping[str, Any], metrics: Sequence[str], decimals: int) -> str:
    ratios = [key for key in _RATIO_TITLES if all(key in own for own in scores.values())]
    rows = [["", *_headers(metrics), *(_RATIO_TITLES[key] for key in ratios)]]
    for name, own in scores.items():
        cells = [f"{own[metric]:.{decimals}f}" for metric in metrics]
        rows.append([name, *cells, *(f"{own[key]:.3f}" for key in ratios)])
    return format_table(rows)


def _gains(gains: Mapping[str, Any], metrics: Sequence[str], dev: Candidates) -> str:
    cell, style = "{value:{style}} [{low:{style}}, {high:{style}}]", f"+.{dev.decimals}f"
    rows = [[f"{len(list(dev.folds()))}-fold gain [95% interval]", *_headers(metrics)]]
    for baseline, found in gains.items():
        cells = [cell.format(**found[metric], style=style) for metric in metrics]
        rows.append([f"over {baseline}", *cells])
    return format_table(rows)


def _headers(metrics: Sequence[str]) -> list[str]:
    return [AIM_TITLES.get(name, name) for name in metrics]


def _short(values: Mapping[str, float], digits: int) -> dict[str, float]:
    return {name: round(value, digits) for name, value in values.items()}
