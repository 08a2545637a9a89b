"""What `wumbr tune` found, as the `fit` of a rule's file and as tables for the terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.evaluation.options import AIM_TITLES
from fairseq_wumbr.evaluation.table import format_table
from fairseq_wumbr.tuning.baselines import Baselines
from fairseq_wumbr.tuning.candidates import FOLDS, Candidates
from fairseq_wumbr.tuning.cross_validation import AIM, ChosenWeights, corpus_scores
from fairseq_wumbr.tuning.weights import Goal, spreads

HELD_OUT = "fitted weights, held out"
RULE = "the rule, on all of the dev set"


def fit_facts(
    dev: Candidates, chosen: ChosenWeights, baselines: Baselines, goal: Goal, reference_words: float
) -> dict[str, Any]:
    """The `fit` of the rule file. `reference_words` is the total length of the references."""
    systems = {name: dev.winners(weights) for name, weights in baselines.weights.items()}
    if chosen.held_out is not None:
        systems[HELD_OUT] = chosen.held_out
    systems[RULE] = dev.winners(chosen.weights)
    words = {name: float(dev.features["length"][rows].sum()) for name, rows in systems.items()}
    scores = {
        name: _short(corpus_scores(dev, rows, goal), 2)
        | {
            "length_to_references": round(words[name] / max(reference_words, 1), 3),
            "length_to_baseline": round(words[name] / max(words[baselines.for_length], 1), 3),
        }
        for name, rows in systems.items()
    }
    return {
        "sentences": len(dev.sizes),
        "aim": _short(goal.aim, 4),
        "length": "fit" if goal.length_of is None else "keep",
        "length_baseline": baselines.for_length,
        "fallback": chosen.fallback,
        "scores": scores,
        "gains": {
            baseline: {metric: _short(asdict(gain), 2) for metric, gain in found.items()}
            for baseline, found in chosen.gains.items()
        },
    }


def describe_fit(rule: Rule, facts: Mapping[str, Any], dev: Candidates) -> str:
    metrics = [*dev.statistics, AIM] if len(facts["aim"]) > 1 else list(dev.statistics)
    parts = [_weights(rule, dev), _scores(facts, metrics)]
    if facts["gains"]:
        parts.append(_gains(facts["gains"], metrics))
    aim = " + ".join(f"{share:.2g} {AIM_TITLES[name]}" for name, share in facts["aim"].items())
    held = "kept at that of" if facts["length"] == "keep" else "fitted; its baseline is"
    notes = [
        f"{facts['sentences']:,} sentences. The aim is {aim}.",
        f"The total length is {held} {facts['length_baseline']}.",
    ]
    if "confidence_spearman" in facts:
        notes.append(
            f"The confidence predicts sentence {AIM_TITLES[rule.predictor.metric]} with a held-out "
            f"Spearman correlation of {facts['confidence_spearman']:.2f}."
        )
    return "\n\n".join([*parts, "\n".join(notes)])


def _weights(rule: Rule, dev: Candidates) -> str:
    """The last column shows how much each feature matters, whatever its unit."""
    sizes = spreads(dev, list(rule.weights))
    rows = [
        [name, f"{weight:.4g}", f"{weight * size:.2f}"]
        for (name, weight), size in zip(rule.weights.items(), sizes, strict=True)
    ]
    return format_table([["feature", "weight", "weight x spread"], *rows])


def _scores(facts: Mapping[str, Any], metrics: Sequence[str]) -> str:
    ratios = {
        "length_to_references": "length / references",
        "length_to_baseline": "length / baseline",
    }
    rows = [
        [
            name,
            *(f"{own[metric]:.2f}" for metric in metrics),
            *(f"{own[key]:.3f}" for key in ratios),
        ]
        for name, own in facts["scores"].items()
    ]
    return format_table([["", *_headers(metrics), *ratios.values()], *rows])


def _gains(gains: Mapping[str, Any], metrics: Sequence[str]) -> str:
    cell = "{value:+.2f} [{low:+.2f}, {high:+.2f}]"
    rows = [
        [f"over {baseline}", *(cell.format(**found[metric]) for metric in metrics)]
        for baseline, found in gains.items()
    ]
    return format_table([[f"{FOLDS}-fold gain [95% interval]", *_headers(metrics)], *rows])


def _headers(metrics: Sequence[str]) -> list[str]:
    return [AIM_TITLES.get(name, name) for name in metrics]


def _short(values: Mapping[str, float], digits: int) -> dict[str, float]:
    return {name: round(value, digits) for name, value in values.items()}
