"""Measures what each feature adds to a tuned rule on Multi30k, and the rule's confidence.

    python benchmarks/rules.py DATA MULTI30K OUT RUN1 RUN2 RUN3 RUN4 [--jobs 2]

DATA is what examples/stages/binarize.py wrote with `--test test_2016_flickr test_2017_mscoco`,
MULTI30K the raw text, and each RUN the folder of a six-epoch run. Every choice is made on `val`.
Pools, rules and logs stay in OUT, and a second run uses them again. docs/tune.md has the results.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from rules_confidence import print_confidence
from rules_scoring import Scoring
from rules_system import System

DEFAULT = ("chrf", "logprob", "length", "repeats")
EXTRAS = ("bleu", "score", "bleu,score", "chrf++", "rank", "ratio,ratio_squared")
SEQ = "seq --beam 5 --mbr-reference-samples 10 --sampling-epsilon 0.02"
FORCED = "--mbr-features ensemble_logprob,ensemble_score"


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
    parser.add_argument("--jobs", type=int, default=2, help="commands at once")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    lasts = [run / "checkpoint6.pt" for run in args.runs]
    runs = [System(f"run{number}", [path], args) for number, path in enumerate(lasts, 1)]
    seq = System("seq", lasts, args, f"{SEQ} {FORCED}")
    with ThreadPoolExecutor(args.jobs) as jobs:
        list(jobs.map(System.decode_all, runs))
        seq.pool("valid")
        print_confidence(runs, Scoring(args.raw))
        print_features(runs, seq, jobs)


if __name__ == "__main__":
    main()
