"""Chooses the built-in rule's numbers on dev sets, and measures the default command on test sets.

    python benchmarks/quality/builtin_rule.py DATA OUT [--stages choose test tune]

DATA has multi30k/ and wmt14/. Nine small models are trained first. Models and pools stay in OUT,
and a second run uses them again, so delete OUT/pools after changing the rule.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from commands import WUMBR, rerank, run, write_lines
from scoring import METRICS, RESAMPLES, paired_gain
from systems import ADAM_RUNS, IVON_RUNS, RECIPES, Captions, News, train_all

from fairseq_wumbr import Reranker, Settings
from fairseq_wumbr.core.pool import mean_logprob
from fairseq_wumbr.evaluation.metrics import make_scorer
from fairseq_wumbr.evaluation.options import MetricOptions
from fairseq_wumbr.formats.pool_file import read_pool_file
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.tuning.candidates import Candidates
from fairseq_wumbr.tuning.corpus_metrics import corpus_metric
from fairseq_wumbr.tuning.dev_set import gather_candidates
from fairseq_wumbr.utilities.catalogue import BuildOptions

System = Captions | News

STAGES = ("choose", "test", "tune")
FEATURES = ("scaled_score", "chrf", "word_repeats", "log_surprisal", "logprob")
CHRF_WEIGHTS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5)
REPEAT_WEIGHTS = (0, -0.75, -1.5, -2.5)
# The weights of `log_surprisal` and `word_repeats` to try in the predicted score. The expected
# chrF has the weight 1.
CONFIDENCE_WEIGHTS = list(product((0, -10, -20, -30, -40), (0, -4, -8)))
# A confidence is judged by the score of its most confident outputs. The mean over several
# coverages is less noisy than the score at 50% alone.
COVERAGES = (0.4, 0.45, 0.5, 0.55, 0.6)
# Searches to compare: the beam size, and the number of sampled pseudo-references.
BUDGETS = ((5, 8), (8, 8), (8, 16), (16, 16))
WIDE = "seq --beam 20 --mbr-reference-samples 40"
SCORERS = {name: corpus_metric(name, BuildOptions()) for name in METRICS}


def records(system: System, split: str) -> list[Record]:
    return [record for pool in system.pools(split) for record in read_pool_file(pool)]


def outputs(system: System, split: str) -> list[str]:
    return [record.output or "" for record in records(system, split)]


def candidates(system: System) -> Candidates:
    pools = [record.pool for record in records(system, "dev")]
    references = [[line] for line in system.references("dev")]
    return gather_candidates(pools, references, Reranker(Settings(features=FEATURES)), SCORERS)


def scores(dev: Candidates, rows: np.ndarray) -> np.ndarray:
    """BLEU and chrF of these candidates."""
    return np.array([SCORERS[name].corpus(dev.statistics[name][rows].sum(0)) for name in METRICS])


def beam_scores(system: System) -> np.ndarray:
    references, lines = [system.references("dev")], [system.beam("dev")]
    scorers = (make_scorer(name, references, None, MetricOptions()) for name in METRICS)
    return np.array([scorer(lines)[0].corpus for scorer in scorers])


def best_row(title: str, names: Sequence[str], rows: Mapping[object, list[np.ndarray]]) -> object:
    """Prints each row's BLEU / chrF gains, and returns the row with the highest mean in BLEU.

    Nearly every row gains chrF, so BLEU decides.
    """
    print(f"\n| {title} | {' | '.join(names)} | mean |\n|---|{'--:|' * (len(names) + 1)}")
    for label, gains in rows.items():
        cells = (f"{bleu:+.2f} / {chrf:+.2f}" for bleu, chrf in [*gains, np.mean(gains, 0)])
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
    return max(rows, key=lambda label: np.mean(rows[label], 0)[0])


def choose(systems: Mapping[str, System], jobs: ThreadPoolExecutor) -> None:
    """Search a grid for the rule's weights, and then for those of its predicted score.

    The rule is compared with a beam of 5, and the predicted score with the log-probability.
    """
    sets = list(jobs.map(candidates, systems.values()))
    beams = list(jobs.map(beam_scores, systems.values()))

    def winners(dev: Candidates, chrf: float, repeats: float) -> np.ndarray:
        return dev.winners({"scaled_score": 1, "chrf": chrf, "word_repeats": repeats})

    grid = {
        weights: [scores(d, winners(d, *weights)) - b for d, b in zip(sets, beams, strict=True)]
        for weights in product(CHRF_WEIGHTS, REPEAT_WEIGHTS)
    }
    weights = best_row("chrf, word_repeats", list(systems), grid)
    print(f"\nThe best weights of chrf and word_repeats: {weights}")
    chosen = [winners(dev, *weights) for dev in sets]

    def half(dev: Candidates, rows: np.ndarray, signal: Mapping[str, float]) -> np.ndarray:
        ranked = rows[np.argsort(-dev.scores(signal)[rows])]
        return np.mean([scores(dev, ranked[: int(share * len(rows))]) for share in COVERAGES], 0)

    def confidence(surprisal: float, repeats: float) -> dict[str, float]:
        return {"chrf": 1, "log_surprisal": surprisal, "word_repeats": repeats}

    grid = {
        weights: [
            half(dev, rows, confidence(*weights)) - half(dev, rows, {"logprob": 1})
            for dev, rows in zip(sets, chosen, strict=True)
        ]
        for weights in CONFIDENCE_WEIGHTS
    }
    signal = confidence(*best_row("log_surprisal, word_repeats", list(systems), grid))
    signals, qualities = [], []
    for dev, rows in zip(sets, chosen, strict=True):
        signals.append(dev.scores(signal)[rows])
        qualities.append(SCORERS["chrf"].sentence(dev.statistics["chrf"][rows]))
    slope, intercept = np.polyfit(np.concatenate(signals), np.concatenate(qualities), 1)
    terms = " ".join(f"{slope * weight:+.3g} {name}" for name, weight in signal.items())
    print(f"\nOn the scale of sentence chrF: predicted = {intercept:.3g} {terms}")


def compare_budgets(systems: Mapping[str, Captions], jobs: ThreadPoolExecutor) -> None:
    def gain(size: tuple[int, int], system: Captions) -> np.ndarray:
        flags = "seq --beam {} --mbr-reference-samples {}".format(*size)
        dev = candidates(sized := Captions(system.data, system.out, system.runs, flags))
        weights = records(sized, "dev")[0].rule.weights
        return scores(dev, dev.winners(weights)) - beam_scores(system)

    rows = {size: list(jobs.map(partial(gain, size), systems.values())) for size in BUDGETS}
    best_row("beam, references", list(systems), rows)


def print_gains(label: str, systems: Sequence[System], ours: Sequence[Sequence[str]]) -> None:
    beams, references = [each.beam("test") for each in systems], systems[0].references("test")
    bleu, chrf = (paired_gain(metric, ours, beams, references) for metric in METRICS)
    print(f"| {label} | {bleu[0]:.1f} / {chrf[0]:.1f} | {bleu[1]} | {chrf[1]} |", flush=True)


def print_halves(label: str, systems: Sequence[System]) -> None:
    """Score the most confident half of the outputs, by predicted score and by log-probability.

    Each bootstrap resample chooses its own half. The systems' scores are averaged.
    """
    references = systems[0].references("test")
    size, random = len(references), np.random.RandomState(1)
    samples = np.vstack([np.arange(size), random.randint(size, size=(RESAMPLES, size))])
    table = np.zeros((len(METRICS), 2, len(samples)))
    errors = []
    for system in systems:
        decided, lines = records(system, "test"), outputs(system, "test")
        predicted = np.array([record.confidence.predicted for record in decided])
        logprobs = np.array([mean_logprob(record.pool, record.output) for record in decided])
        for row, metric in enumerate(METRICS):
            (scored,) = make_scorer(metric, [references], None, MetricOptions())([lines])
            for column, signal in enumerate((predicted, logprobs)):
                kept = (each[np.argsort(-signal[each])[: size // 2]] for each in samples)
                halves = [scored.from_sum(scored.statistics[rows].sum(0)) for rows in kept]
                table[row, column] += np.array(halves) / len(systems)
        errors.append(np.mean(predicted - scored.sentences))
    cells = [f"{table[0, 0, 0]:.1f} / {table[1, 0, 0]:.1f}"]
    for difference in table[:, 0] - table[:, 1]:
        low, high = np.percentile(difference[1:], [2.5, 97.5])
        cells.append(f"{difference[0]:+.2f} [{low:+.2f}, {high:+.2f}]")
    print(f"| {label} | {' | '.join(cells)} | {np.mean(errors):+.1f} |", flush=True)


def test(rows: Mapping[str, Sequence[System]], jobs: ThreadPoolExecutor) -> None:
    for system in (each for systems in rows.values() for each in systems):
        list(jobs.map(lambda decode: decode("test"), (system.pools, system.beam)))
    print("\n| Model | Beam 5, BLEU / chrF | BLEU gain | chrF gain |\n|---|--:|--:|--:|")
    for label, systems in rows.items():
        print_gains(label, systems, [outputs(system, "test") for system in systems])
    print("\n| Model | Confident half | BLEU over logprob's | chrF over logprob's | Mean error |")
    print("|---|--:|--:|--:|--:|")
    for label, systems in rows.items():
        print_halves(label, systems)


def tune(rows: Mapping[str, Sequence[System]], jobs: ThreadPoolExecutor) -> None:
    """Compare the built-in rule with a rule that `wumbr tune` fits for the same search."""

    def tuned(system: System) -> list[str]:
        (dev,) = system.pools("dev")
        rule, reference = dev.with_suffix(".rule"), dev.with_suffix(".reference")
        write_lines(reference, system.references("dev"))
        run(WUMBR, "tune", dev, "--reference", reference, "--output", rule)
        fallback = json.loads(rule.read_text())["fit"]["fallback"]
        print(f"{dev.name}: tune keeps {fallback or 'its fitted weights'}", flush=True)
        return [line for pool in system.pools("test") for line in rerank(pool, "--rule", rule)]

    after = {label: list(jobs.map(tuned, systems)) for label, systems in rows.items()}
    print("\n| Model | Beam 5, BLEU / chrF | BLEU gain | chrF gain |\n|---|--:|--:|--:|")
    for label, systems in rows.items():
        print_gains(f"{label}, built in", systems, [outputs(each, "test") for each in systems])
        print_gains(f"{label}, tuned", systems, after[label])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--jobs", type=int, default=2, help="commands at once")
    args = parser.parse_args()
    captions, news = partial(Captions, args.data, args.out), News(args.data, args.out)
    adams = {"Adam": captions(ADAM_RUNS[:1]), "label-smoothed Adam": captions(["smooth"])}
    others = {**adams, "an ensemble of four": captions(IVON_RUNS), "t5-small on news": news}
    mean = "--posterior-samples 0"

    with ThreadPoolExecutor(args.jobs) as jobs:
        train_all(args.data, args.out, RECIPES, jobs)
        if "choose" in args.stages:
            choose({"IVON": captions(IVON_RUNS[:1]), **others}, jobs)
            compare_budgets(adams, jobs)
        if "test" in args.stages:
            rows = {
                "IVON, four draws": [captions([name]) for name in IVON_RUNS],
                "IVON, the mean": [captions([name], f"seq {mean}") for name in IVON_RUNS],
                **{label: [system] for label, system in others.items()},
                "Adam": [captions([name]) for name in ADAM_RUNS],
                "that ensemble under `tok`": [captions(IVON_RUNS, "tok")],
                **{f"Adam, seed {name[-1]}": [captions([name])] for name in ADAM_RUNS},
            }
            test(rows, jobs)
        if "tune" in args.stages:
            runs = [*IVON_RUNS, ADAM_RUNS[0], "smooth"]
            wide = [captions([name], f"{WIDE} {mean}") for name in runs]
            tune({"six models, beam 20, 40 samples": wide, "t5-small": [news]}, jobs)


if __name__ == "__main__":
    main()
