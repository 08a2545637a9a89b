"""Searches the validation set for decoding recipes that beat beam search, then tests the winners.

    python benchmarks/recipes.py BIN MULTI30K OUT RUN1 RUN2 RUN3 RUN4 [--jobs 2]

BIN is the binarised Multi30k, MULTI30K its raw text, and each RUN the folder of a six-epoch IVON
run. Each search is decoded once and reranked in several ways. The winner of a class has the
highest BLEU + chrF on the validation set, and only winners see the test set. Pools stay in OUT.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sacrebleu import BLEU, CHRF
from sacrebleu.significance import PairedTest

from fairseq_wumbr import Reranker, Settings
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.formats.pool_file import read_pool_file


def samples(count: int, epsilon: float = 0.02) -> str:
    return f"--sampling --beam {count} --nbest {count}" + f" --sampling-epsilon {epsilon}" * bool(
        epsilon
    )


MEAN = "seq --posterior-samples 0"
REFERENCES = "--mbr-reference-samples 40 --sampling-epsilon 0.02"
BEAMS = ("--beam 5", "--beam 5 --lenpen 1.5", "--beam 5 --lenpen 2")
# Class -> its checkpoints, and what follows --mbr-aggregation in each search.
SEARCHES = {
    "beam search, one run": ("last", [f"{MEAN} {beam}" for beam in BEAMS]),
    "one checkpoint": (
        "last",
        [
            f"{MEAN} --beam 20",
            f"{MEAN} --beam 20 {REFERENCES}",
            f"{MEAN} {samples(80)}",
            f"seq {samples(20, epsilon=0)}",
            f"seq {samples(20)}",
            f"seq {samples(20, epsilon=0.1)}",
            f"seq {samples(20)} --temperature 0.6",
            f"seq {samples(20)} --posterior-temperature 3",
            "seq --beam 5",
        ],
    ),
    "snapshots of one run": (
        "snapshots",
        [
            f"seq {samples(20)}",
            "tok --beam 5",
            f"tok {samples(40)}",
            f"hier --posterior-samples 2 {samples(10)}",
        ],
    ),
    "ensemble beam search, four runs": ("runs", [f"tok {beam}" for beam in BEAMS]),
    "four runs": (
        "runs",
        [f"seq {samples(20)}", f"tok {samples(80)}", f"tok --beam 10 {REFERENCES}"],
    ),
}
BASELINES = {
    "beam search, one run": ("one checkpoint", "snapshots of one run"),
    "ensemble beam search, four runs": ("four runs",),
}
UTILITIES = ("bleu", "chrf", "bleu:0.5,chrf:0.5")
RERANKINGS = (
    *(Settings(utility) for utility in UTILITIES),
    *(Settings(utility, weighting="model") for utility in UTILITIES),
    Settings("none"),
)
REFERENCE_FILES = {"valid": "val.en", "test": "test_2016_flickr.en"}


@dataclass(frozen=True)
class Recipe:
    kind: str
    search: str
    settings: Settings

    def __str__(self) -> str:
        weighting = " --mbr-weighting model" * (self.settings.weighting == "model")
        return f"`{self.search} --mbr-utility {self.settings.utility}{weighting}`"


def decode(kind: str, search: str, subset: str, args: argparse.Namespace) -> Path:
    checkpoints = SEARCHES[kind][0]
    paths = {
        "last": [args.runs[0] / "checkpoint6.pt"],
        "snapshots": [args.runs[0] / f"checkpoint{epoch}.pt" for epoch in (3, 4, 5, 6)],
        "runs": [run / "checkpoint6.pt" for run in args.runs],
    }[checkpoints]
    pool = args.out / (re.sub(r"[ -]+", "-", f"{subset} {checkpoints} {search}") + ".jsonl")
    if not pool.exists():
        flags = f"--mbr-aggregation {search} --gen-subset {subset} --remove-bpe sentencepiece"
        flags += " --mbr-utility bleu --num-workers 0 --quiet"
        command = [sys.executable, "-m", "fairseq_cli.generate", args.data, *flags.split()]
        command += ["--path", os.pathsep.join(map(str, paths)), "--mbr-output", pool]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "LOGLEVEL": "ERROR"}
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
    return pool


def outputs(path: Path, rerankings: tuple[Settings, ...]) -> dict[Settings, list[str]]:
    pools = [record.pool for record in read_pool_file(path)]
    return {each: [d.output for d in Reranker(each, 1).decide(pools)] for each in rerankings}


def validate(kind: str, search: str, args: argparse.Namespace) -> dict[Recipe, tuple[float, ...]]:
    references = [list(read_lines(args.raw / REFERENCE_FILES["valid"]))]
    metrics = BLEU(references=references, force=True), CHRF(references=references)
    rerankings = RERANKINGS[-1:] if kind in BASELINES else RERANKINGS
    return {
        Recipe(kind, search, settings): tuple(m.corpus_score(texts, None).score for m in metrics)
        for settings, texts in outputs(decode(kind, search, "valid", args), rerankings).items()
    }


def test(recipe: Recipe, args: argparse.Namespace) -> list[str]:
    pool = decode(recipe.kind, recipe.search, "test", args)
    return outputs(pool, (recipe.settings,))[recipe.settings]


def print_test_table(texts: dict[Recipe, list[str]], references: list[str]) -> None:
    print("\n| Class | Flags after `--mbr-aggregation` | BLEU | chrF |\n|---|---|--:|--:|")
    for baseline, rivals in BASELINES.items():
        recipes = [recipe for recipe in texts if recipe.kind in (baseline, *rivals)]
        systems = [(recipe.kind, texts[recipe]) for recipe in recipes]
        metrics = {"BLEU": BLEU(force=True), "chrF": CHRF()}
        _, columns = PairedTest(systems, metrics, [references], test_type="bs")()
        for recipe, _, *results in zip(recipes, *columns.values(), strict=True):
            cells = [
                f"{result.score:.2f}" + (f" (p = {result.p_value:.3f})" if result.p_value else "")
                for result in results
            ]
            print(f"| {recipe.kind} | {recipe} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("data", "raw", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("runs", type=Path, nargs=4)
    parser.add_argument("--jobs", type=int, default=2, help="decodes at once")
    parser.add_argument("--no-test", action="store_true", help="stop after the validation set")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    names = [f"{s.utility}{', model' * (s.weighting == 'model')}" for s in RERANKINGS]
    print(f"| Class | Search | {' | '.join(names)} |\n|---|---|{'--:|' * len(names)}")
    searches = [(kind, search) for kind, (_, each) in SEARCHES.items() for search in each]
    scores: dict[Recipe, tuple[float, ...]] = {}
    with ThreadPoolExecutor(args.jobs) as jobs:
        rows = jobs.map(lambda pair: validate(*pair, args), searches)
        for (kind, search), row in zip(searches, rows, strict=True):
            scores |= row
            cells = ["{:.1f} / {:.1f}".format(*pair) for pair in row.values()]
            cells = [""] * (len(names) - len(cells)) + cells
            print(f"| {kind} | `{search}` | {' | '.join(cells)} |", flush=True)
        if args.no_test:
            return
        ranked = sorted(scores, key=lambda recipe: -sum(scores[recipe]))
        winners = [next(recipe for recipe in ranked if recipe.kind == kind) for kind in SEARCHES]
        texts = dict(zip(winners, jobs.map(lambda r: test(r, args), winners), strict=True))
    print_test_table(texts, list(read_lines(args.raw / REFERENCE_FILES["test"])))


if __name__ == "__main__":
    main()
