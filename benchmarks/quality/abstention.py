"""Measures selective prediction on a dev set, a test set and a set from another domain.

    python benchmarks/quality/abstention.py --dev POOL REF --test POOL REF --foreign POOL REF

The three pool files come from one model and one set of decoding flags.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

from fairseq_wumbr.core.errors import exit_on_error
from fairseq_wumbr.evaluation.coverage import auroc, curves, scored_records, signals
from fairseq_wumbr.evaluation.metrics import Floats, Scores, make_scorer
from fairseq_wumbr.evaluation.options import MetricOptions
from fairseq_wumbr.evaluation.systems import read_aligned, read_system
from fairseq_wumbr.evaluation.thresholds import cut_for_coverage, cut_for_quality


@dataclass(frozen=True)
class Split:
    signature: str | None
    signals: dict[str, Floats]
    bleu: Scores

    @classmethod
    def read(cls, pool: str, reference: str) -> "Split":
        system = read_system(pool)
        records = scored_records(system)
        scorer = make_scorer("bleu", [read_aligned(reference, system)], None, MetricOptions())
        return cls(records[0].signature, signals(records), scorer([system.outputs])[0])

    def answered(self, signal: str, cut: float) -> str:
        return f"{(self.signals[signal] >= cut).mean():.1%}"

    def mean_quality(self, signal: str, cut: float) -> str:
        kept = self.bleu.sentences[self.signals[signal] >= cut]
        return f"{kept.mean():.1f}" if len(kept) else ""


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")


def compare_signals(dev: Split, test: Split, foreign: Split, coverage: float) -> None:
    rows = []
    for name, curve in curves(test.signals, test.bleu).items():
        deployed = ["", "", ""]
        if name in test.signals:
            cut = cut_for_coverage(dev.signals[name], coverage)
            separation = auroc(test.signals[name], foreign.signals[name])
            deployed = [test.answered(name, cut), foreign.answered(name, cut), f"{separation:.3f}"]
        rows.append([name, f"{curve.at(50):.2f}", f"{curve.area:.2f}", *deployed])
    header = ["Ranked by", "BLEU at 50%", "Area", "Test answered", "Foreign answered", "AUROC"]
    print_table(header, rows)


def compare_minimums(
    dev: Split, test: Split, signal: str, minimums: Sequence[float], level: float
) -> None:
    rows = []
    for minimum in minimums:
        cut = cut_for_quality(dev.signals[signal], dev.bleu.sentences, minimum, level)
        cells = ["no threshold", "", ""]
        if cut is not None:
            answered = [split.answered(signal, cut) for split in (dev, test)]
            cells = [*answered, test.mean_quality(signal, cut)]
        rows.append([f"{minimum:g}", *cells])
    print_table(["Minimum", "Dev answered", "Test answered", "Mean sentence BLEU on test"], rows)


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("dev", "test", "foreign"):
        parser.add_argument(f"--{name}", nargs=2, required=True, metavar=("POOL", "REF"))
    parser.add_argument("--coverage", type=float, default=0.8)
    parser.add_argument("--score", default="mean", help="for the minimum qualities")
    parser.add_argument("--min-quality", type=float, nargs="+", default=[30, 35, 40, 45, 50])
    parser.add_argument("--confidence", type=float, default=0.95)
    args = parser.parse_args()

    splits = {name: Split.read(*getattr(args, name)) for name in ("dev", "test", "foreign")}
    for name, split in splits.items():
        size, mean = len(split.bleu.sentences), split.bleu.sentences.mean()
        print(f"- {name}: {size} sentences, BLEU {split.bleu.corpus:.2f}, ", end="")
        print(f"mean sentence BLEU {mean:.2f}, `{split.signature}`")
    compare_signals(*splits.values(), args.coverage)
    compare_minimums(splits["dev"], splits["test"], args.score, args.min_quality, args.confidence)


if __name__ == "__main__":
    main()
