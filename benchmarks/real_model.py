"""Measures a tuned rule with t5-small, English to German, on the paper's test set.

    python benchmarks/real_model.py WMT14 OUT

WMT14 has newstest2013 and newstest2014. The rule is fitted on the first and scored on the second,
both cut to short sentences, which a CPU can afford. Pools stay in OUT, and a second run uses them
again. docs/huggingface.md has the results.
"""

import argparse
import json
import sys
from pathlib import Path

from rules_scoring import METRICS, paired_gain
from rules_system import WUMBR, rerank, run
from sacrebleu import CHRF
from scipy.stats import spearmanr

from fairseq_wumbr.formats.lines import read_lines

WRITE_POOL = Path(__file__).parents[1] / "examples" / "huggingface" / "write_pool.py"
MODEL, PREFIX = "google-t5/t5-small", "translate English to German: "
WORDS = range(4, 21)
# Of the sentences whose source is short enough. The dev set has two halves, to try two sizes.
SETS = {
    "dev": ("newstest2013", slice(500)),
    "more": ("newstest2013", slice(500, 1000)),
    "test": ("newstest2014", slice(1000)),
}


def write_subset(folder: Path, out: Path, name: str) -> None:
    stem, part = SETS[name]
    sides = (read_lines(folder / f"{stem}.{language}") for language in ("en", "de"))
    pairs = [pair for pair in zip(*sides, strict=True) if len(pair[0].split()) in WORDS][part]
    for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        text = "".join(f"{line}\n" for line in lines)
        (out / f"{name}.{language}").write_text(text, encoding="utf-8")


def write_pool(source: Path, pool: Path, *flags: object) -> Path:
    if not pool.exists():
        flags = "--prefix", PREFIX, "--precision", "bfloat16", *flags
        run(sys.executable, WRITE_POOL, MODEL, source, pool, *flags)
    return pool


def join_halves(out: Path) -> None:
    """Write `whole.jsonl` and `whole.de`."""
    halves = [list(read_lines(out / f"{name}.jsonl")) for name in ("dev", "more")]
    total = sum(map(len, halves))
    with (out / "whole.jsonl").open("w", encoding="utf-8") as file:
        for offset, lines in zip((0, len(halves[0])), halves, strict=True):
            for record in map(json.loads, lines):
                print(json.dumps(record | {"id": record["id"] + offset, "total": total}), file=file)
    (out / "whole.de").write_bytes((out / "dev.de").read_bytes() + (out / "more.de").read_bytes())


def tune(out: Path, name: str) -> Path:
    pool, rule = out / f"{name}.jsonl", out / f"{name}.rule.json"
    print(run(WUMBR, "tune", pool, "--reference", out / f"{name}.de", "--output", rule))
    return rule


def print_correlations(pool: Path, references: list[str]) -> None:
    rows, chrf = [], CHRF()
    for record in map(json.loads, read_lines(pool)):
        output = record["output"]
        quality = chrf.sentence_score(output, [references[record["id"]]]).score
        score = max(each["score"] for each in record["hypotheses"] if each["text"] == output)
        rows.append((quality, record["confidence"]["predicted"], score))
    actual, predicted, scores = zip(*rows, strict=True)
    print(f"\nSpearman with sentence chrF: predicted {spearmanr(actual, predicted)[0]:.3f}")
    print(f"The same for the mean log-probability: {spearmanr(actual, scores)[0]:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    out = args.out
    out.mkdir(parents=True, exist_ok=True)
    for name in SETS:
        write_subset(args.folder, out, name)
        write_pool(out / f"{name}.en", out / f"{name}.jsonl")
    join_halves(out)
    beam_flags = "--beam", 5, "--references", 0, "--batch-size", 16
    beam = rerank(write_pool(out / "test.en", out / "beam.jsonl", *beam_flags), "--utility", "none")

    test, ruled = out / "test.jsonl", out / "ruled.jsonl"
    systems = {
        "beam 10": rerank(test, "--utility", "none"),
        "plain MBR, BLEU": rerank(test),
        "plain MBR, chrF": rerank(test, "--utility", "chrf"),
        "a rule from 500 sentences": rerank(test, "--rule", tune(out, "dev")),
        "a rule from 1,000": rerank(test, "--rule", tune(out, "whole"), "--output", ruled),
    }
    references = list(read_lines(out / "test.de"))
    print("| System | Beam 5, BLEU / chrF | BLEU gain | chrF gain |\n|---|--:|--:|--:|")
    for label, lines in systems.items():
        bleu, chrf = (paired_gain(metric, [lines], [beam], references) for metric in METRICS)
        print(f"| {label} | {bleu[0]:.1f} / {chrf[0]:.1f} | {bleu[1]} | {chrf[1]} |")
    print_correlations(ruled, references)


if __name__ == "__main__":
    main()
