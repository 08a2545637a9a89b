"""Measures what the feature `similarity` adds to a tuned rule on Multi30k.

    python benchmarks/quality/neural_feature.py DATA OUT [--model NAME] [--shortlist K]

DATA has multi30k/. Four small models are trained first. They and their pools stay in OUT, which
builtin_rule.py and confidence.py can share.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import WUMBR, rerank, run, write_lines
from scoring import METRICS, paired_gain
from systems import IVON_RUNS, Captions, train_all
from tuned_system import TunedSystem

MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ALL_FEATURES = "chrf,logprob,length,repeats,similarity"
# On a shortlist, `score` is the sum that the first rule gave the candidate.
SHORTLIST_FEATURES = "score,length,similarity"


def outputs_with_similarity(system: TunedSystem, args: argparse.Namespace) -> list[str]:
    """Each pool is scored once. Tuning and reranking then read the stored scores."""
    encoder = "--embedding-model", args.model, "--neural-precision", args.precision
    label = f"{Path(args.model).name}.{args.precision}.{args.shortlist or 'all'}"

    def scored(pool: Path) -> Path:
        result = pool.with_suffix(f".{label}.jsonl")
        if not result.exists():
            candidates: tuple[object, ...] = (pool,)
            if args.shortlist:
                first_rule = "--rule", system.rule(), "--nbest", args.shortlist
                best = rerank(pool, *first_rule, "--print", "nbest")
                candidates = write_lines(result.with_suffix(".nbest"), best), "--source", pool
            rerank(*candidates, "--features", "similarity", *encoder, "--output", result)
        return result

    dev = scored(system.dev_pool())
    rule, features = (
        dev.with_suffix(".json"),
        SHORTLIST_FEATURES if args.shortlist else ALL_FEATURES,
    )
    fitting = "--reference", system.dev_reference, "--features", features
    run(WUMBR, "tune", dev, *fitting, *encoder, "--output", rule)
    return [line for pool in system.test_pools() for line in rerank(scored(pool), "--rule", rule)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--shortlist", type=int, help="score only a first rule's K best candidates")
    parser.add_argument("--jobs", type=int, default=2, help="commands at once")
    args = parser.parse_args()

    systems = [TunedSystem(Captions(args.data, args.out, [name])) for name in IVON_RUNS]
    with ThreadPoolExecutor(args.jobs) as jobs:
        train_all(args.data, args.out, IVON_RUNS, jobs)
        ours = list(jobs.map(lambda system: outputs_with_similarity(system, args), systems))
    baselines = {
        "a beam of 5": [system.model.beam("test") for system in systems],
        "the tuned rule without it": [system.outputs() for system in systems],
    }
    references = systems[0].model.references("test")
    print("| Baseline | Its BLEU / chrF | BLEU gain | chrF gain |\n|---|--:|--:|--:|")
    for label, baseline in baselines.items():
        bleu, chrf = (paired_gain(metric, ours, baseline, references) for metric in METRICS)
        print(f"| {label} | {bleu[0]:.1f} / {chrf[0]:.1f} | {bleu[1]} | {chrf[1]} |")


if __name__ == "__main__":
    main()
