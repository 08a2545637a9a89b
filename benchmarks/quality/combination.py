"""Tunes a rule on one half of WMT22's systems' outputs, and tests it on the other half.

    python benchmarks/quality/combination.py WMT22

WMT22 is a folder such as `de-en`, with the `*.hyp.*` and `*.ref.*` files. Each reference is used
in turn. The baseline is plain MBR with uniform weights.
"""

import argparse
import json
import tempfile
from pathlib import Path

from commands import WUMBR, rerank, run, write_lines
from scoring import METRICS, paired_gain

from fairseq_wumbr.formats.lines import read_lines


def write_part(paths: list[Path], lines: slice, folder: Path) -> list[Path]:
    folder.mkdir()
    return [write_lines(folder / path.name, list(read_lines(path))[lines]) for path in paths]


def compare(dev: list[Path], test: list[Path], tokenize: str) -> str:
    """The last file of each list is the reference."""
    rule, flags = dev[0].parent / "rule.json", ("--tokenize", tokenize)
    run(WUMBR, "tune", *dev[:-1], "--reference", dev[-1], "--output", rule, *flags)
    ours = rerank(*test[:-1], "--rule", rule)
    uniform = rerank(*test[:-1], *flags)
    references = list(read_lines(test[-1]))
    gains = [paired_gain(name, [ours], [uniform], references, tokenize)[1] for name in METRICS]
    return " | ".join([json.loads(rule.read_text())["fit"]["fallback"] or "fitted", *gains])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenize", default="13a")
    args = parser.parse_args()
    systems = sorted(args.folder.glob("*.hyp.*"))
    middle = len(list(read_lines(systems[0]))) // 2
    splits = {
        ("first half", "second half"): (slice(middle), slice(middle, None)),
        ("odd lines", "even lines"): (slice(0, None, 2), slice(1, None, 2)),
    }
    print("| Reference | Fitted on | Rule | BLEU gain | chrF gain |\n|---|---|---|--:|--:|")
    for reference in sorted(args.folder.glob("*.ref.*")):
        for names, parts in splits.items():
            with tempfile.TemporaryDirectory() as temporary:
                halves = [
                    write_part([*systems, reference], part, Path(temporary, name))
                    for name, part in zip(names, parts, strict=True)
                ]
                for name, dev, test in zip(names, halves, halves[::-1], strict=True):
                    row = compare(dev, test, args.tokenize)
                    print(f"| {reference.suffixes[-2][1:]} | {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
