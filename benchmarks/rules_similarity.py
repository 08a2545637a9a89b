"""Measures what the feature `similarity` adds to a rule on Multi30k.

    python benchmarks/rules_similarity.py DATA MULTI30K OUT RUN1 RUN2 RUN3 RUN4 [--model NAME]
        [--shortlist K]

The arguments are those of benchmarks/rules.py, whose pools in OUT are used again.
docs/tune.md has the results.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rules import DEFAULT
from rules_scoring import TESTS, Outputs, Scoring
from rules_shortlist import SecondRule
from rules_system import WUMBR, System, rerank, run

MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def with_similarity(system: System) -> Outputs:
    """Each pool is scored once. Tuning and reranking then read the stored scores."""
    args = system.args
    if args.shortlist:
        second = SecondRule(system.tune("default"), args.shortlist, args.model, args.precision)
        rule = second.tune(system.pool("valid"), args.raw / "val.en")
        return {subset: second.outputs(system.pool(subset), rule) for subset in TESTS}
    model = "--embedding-model", args.model, "--neural-precision", args.precision
    stem = f"{system.name}.{Path(args.model).name}.{args.precision}"
    pools = {subset: args.out / f"{stem}.{subset}.jsonl" for subset in ("valid", *TESTS)}
    for subset, pool in pools.items():
        if not pool.exists():
            scoring = "--features", "similarity", *model, "--output", pool
            rerank(system.pool(subset), *scoring)
    rule, features = args.out / f"{stem}.json", ",".join([*DEFAULT, "similarity"])
    fitting = "--reference", args.raw / "val.en", "--features", features, "--output", rule
    run(WUMBR, "tune", pools["valid"], *fitting, *model)
    return {subset: rerank(pools[subset], "--rule", rule) for subset in TESTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("data", "raw", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("runs", type=Path, nargs="+", help="IVON runs with different seeds")
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--shortlist", type=int, help="score only the default rule's K best")
    parser.add_argument("--jobs", type=int, default=2, help="commands at once")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    runs = [
        System(f"run{number}", [folder / "checkpoint6.pt"], args)
        for number, folder in enumerate(args.runs, 1)
    ]
    with ThreadPoolExecutor(args.jobs) as jobs:
        ours = list(jobs.map(with_similarity, runs))
    beams = [{subset: each.beam(subset) for subset in TESTS} for each in runs]
    rows = {
        "with `similarity`": (ours, beams),
        "the same, against the default rule": (ours, [each.outputs() for each in runs]),
    }
    Scoring(args.raw).print_table(rows)


if __name__ == "__main__":
    main()
