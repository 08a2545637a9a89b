"""Measures tuned rules against beam search on Multi30k, with the confidence that they give.

    python benchmarks/rules.py DATA MULTI30K OUT RUN1 RUN2 RUN3 RUN4 --adam RUN [--jobs 2]

DATA is what examples/stages/binarize.py wrote with `--test test_2016_flickr test_2017_mscoco`,
MULTI30K the raw text, and each RUN the folder of a six-epoch run. Every choice is made on `val`.
Pools, rules and logs stay in OUT, and a second run uses them again. docs/tune.md has the results.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import torch
from rules_confidence import print_confidence
from rules_scoring import TESTS, Scoring
from rules_system import System

from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.posterior.checkpoint import read_checkpoint

LENGTH_PENALTIES = (1.0, 1.4, 1.8, 2.2)
DEFAULT = ("chrf", "logprob", "length", "repeats")
EXTRAS = ("bleu", "score", "bleu,score", "chrf++", "rank", "ratio,ratio_squared")
SEQ = "seq --beam 5 --mbr-reference-samples 10 --sampling-epsilon 0.02"
FORCED = "--mbr-features ensemble_logprob,ensemble_score"


def average_checkpoints(paths: list[Path], output: Path) -> Path:
    states = [read_checkpoint(path) for path in paths]
    mean = {
        name: sum(s["model"][name] for s in states) / len(states) for name in states[0]["model"]
    }
    torch.save({**states[-1], "model": mean, "last_optimizer_state": None}, output)
    return output


def cut_references(raw: Path, output: Path) -> Path:
    """The dev references without the last tenth of their words, rounded so that it adds up."""
    lines, owed = [], 0.0
    for line in read_lines(raw / "val.en"):
        words = line.split()
        owed += len(words) / 10
        lines.append(" ".join(words[: len(words) - int(owed)]) + "\n")
        owed -= int(owed)
    output.write_text("".join(lines), encoding="utf-8")
    return output


def tuned_beam(system: System, scoring: Scoring) -> dict[str, list[str]]:
    """Beam 5 with the length penalty that has the best BLEU + chrF on `val`."""
    best = max(LENGTH_PENALTIES, key=lambda each: scoring.dev(system.beam("valid", each)))
    print(f"{system.name}: --lenpen {best:g}", flush=True)
    return {subset: system.beam(subset, best) for subset in TESTS}


def print_features(runs: list[System], seq: System, jobs: ThreadPoolExecutor) -> None:
    """On `val` alone, so that the test sets choose no feature."""

    def held_out(system: System, features: list[str]) -> tuple[float, float]:
        names = ",".join(features)
        rule = system.tune(names, "--features", names)
        gains = json.loads(rule.read_text())["fit"]["gains"]["the top of the list"]
        return gains["bleu"]["value"], gains["chrf"]["value"]

    rows = {"the default": (runs, list(DEFAULT))}
    for name in DEFAULT:
        if name != "length":  # which keeps the length
            rows[f"without {name}"] = runs, [each for each in DEFAULT if each != name]
    rows |= {f"with {name}": (runs, [*DEFAULT, name]) for name in EXTRAS}
    rows["four runs under seq"] = [seq], list(DEFAULT)
    rows["the same, with the ensemble's"] = [seq], [*DEFAULT, "ensemble_logprob,ensemble_score"]
    print("\n| Features | Held-out BLEU / chrF over the top of the list |\n|---|--:|")
    for label, (systems, features) in rows.items():
        bleu, chrf = zip(*jobs.map(held_out, systems, [features] * len(systems)), strict=True)
        print(f"| {label} | {fmean(bleu):+.2f} / {fmean(chrf):+.2f} |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("data", "raw", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("runs", type=Path, nargs=4, help="IVON runs with four seeds")
    parser.add_argument("--adam", type=Path, required=True, help="with dropout and label smoothing")
    parser.add_argument("--jobs", type=int, default=2, help="commands at once")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    lasts = [run / "checkpoint6.pt" for run in args.runs]
    snapshots = [args.runs[0] / f"checkpoint{epoch}.pt" for epoch in (4, 5, 6)]
    runs = [System(f"run{number}", [path], args) for number, path in enumerate(lasts, 1)]
    averaged = System("averaged", [average_checkpoints(snapshots, args.out / "averaged.pt")], args)
    adam = System("adam", [args.adam / "checkpoint6.pt"], args)
    ensemble = System("ensemble", lasts, args)
    seq = System("seq", lasts, args, f"{SEQ} {FORCED}")
    cut = cut_references(args.raw, args.out / "val.cut.en")
    scoring = Scoring(args.raw)

    def beam(system: System) -> dict[str, list[str]]:
        return {subset: system.beam(subset) for subset in TESTS}

    with ThreadPoolExecutor(args.jobs) as jobs:
        list(jobs.map(System.decode_all, [*runs, ensemble, averaged, adam, seq]))
        systems = [*runs, ensemble, averaged, adam]
        beams = dict(zip(systems, jobs.map(beam, systems), strict=True))
        tuned = list(jobs.map(tuned_beam, runs, [scoring] * len(runs)))
        of_runs, ruled = [beams[run] for run in runs], [run.outputs() for run in runs]
        free = list(jobs.map(lambda run: run.reranked("free", "--length", "fit"), runs))
        on_cut = list(jobs.map(lambda run: run.reranked("cut", reference=cut), runs))
        rows = {
            "one run": (ruled, of_runs),
            "one run, plain MBR": ([run.plain_mbr() for run in runs], of_runs),
            "one run, `--length fit`; beam with tuned `--lenpen`": (free, tuned),
            "one run; beam with tuned `--lenpen`": (ruled, tuned),
            "one run, fitted on references cut by a tenth": (on_cut, of_runs),
            "four runs, `tok`": ([ensemble.outputs()], [beams[ensemble]]),
            "four runs, `seq`": ([seq.outputs()], [beams[ensemble]]),
            "average of the last three checkpoints": ([averaged.outputs()], [beams[averaged]]),
            "run 1; beam on that average": (ruled[:1], [beams[averaged]]),
            "Adam, dropout, label smoothing": ([adam.outputs()], [beams[adam]]),
        }
        scoring.print_table(rows)
        print_confidence(runs, scoring)
        print_features(runs, seq, jobs)


if __name__ == "__main__":
    main()
