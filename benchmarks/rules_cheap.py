"""Measures a rule on a search that costs about as much as stock fairseq's beam of 5.

    python benchmarks/rules_cheap.py DATA MULTI30K OUT RUN1 RUN2 RUN3 RUN4

The arguments are those of benchmarks/rules.py. The first run chooses among SIZES, on `val`.
docs/decode.md has the results.
"""

import argparse
import json
from pathlib import Path

from rules_scoring import TESTS, Scoring
from rules_system import System

# Beams and sampled references that take about the same time together.
SIZES = ((5, 16), (8, 12), (10, 8))


def system(args: argparse.Namespace, number: int, size: tuple[int, int]) -> System:
    beam, references = size
    search = f"tok --beam {beam} --mbr-reference-samples {references} --sampling-epsilon 0.02"
    checkpoint = args.runs[number - 1] / "checkpoint6.pt"
    return System(f"run{number}.{beam}x{references}", [checkpoint], args, search)


def held_out_aim(candidate: System) -> float:
    scores = json.loads(candidate.tune("default").read_text())["fit"]["scores"]
    aim = scores["fitted weights, held out"]["aim"]
    print(f"{candidate.name}: {aim:.2f} on val, held out", flush=True)
    return aim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("data", "raw", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("runs", type=Path, nargs="+", help="IVON runs with different seeds")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    best = max(SIZES, key=lambda size: held_out_aim(system(args, 1, size)))
    ours, beams = [], []
    for number, folder in enumerate(args.runs, 1):
        ours.append(system(args, number, best).outputs())
        plain = System(f"run{number}", [folder / "checkpoint6.pt"], args)
        beams.append({subset: plain.beam(subset) for subset in TESTS})
    Scoring(args.raw).print_table({f"beam {best[0]} with {best[1]} references": (ours, beams)})


if __name__ == "__main__":
    main()
