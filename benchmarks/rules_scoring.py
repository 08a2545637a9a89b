"""sacreBLEU's scores for the benchmarks of rules, with paired intervals over several seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fairseq_wumbr.evaluation.metrics import make_scorer
from fairseq_wumbr.evaluation.options import MetricOptions
from fairseq_wumbr.formats.lines import read_lines

TESTS = {"test": "test_2016_flickr", "test1": "test_2017_mscoco"}
METRICS = ("bleu", "chrf")
RESAMPLES = 1000

# One system's lines for each test set.
Outputs = Mapping[str, Sequence[str]]


def paired_gain(
    metric: str,
    ours: Sequence[Sequence[str]],
    theirs: Sequence[Sequence[str]],
    references: Sequence[str],
    tokenize: str = "13a",
) -> tuple[float, str]:
    """The mean score of `theirs`, and the mean gain of `ours` with its 95% interval.

    Both have one list of lines for each seed. Sentences are resampled, the same for all of them.
    """
    scores = make_scorer(metric, [references], None, MetricOptions(tokenize))([*ours, *theirs])
    size = len(references)
    counts = np.random.RandomState(1).multinomial(size, np.full(size, 1 / size), RESAMPLES)
    weights = np.vstack([np.ones(size), counts])
    table = np.array(
        [[each.from_sum(sums) for sums in weights @ each.statistics] for each in scores]
    )
    baseline = table[len(ours) :].mean(axis=0)
    gain, *resampled = table[: len(ours)].mean(axis=0) - baseline
    low, high = np.percentile(resampled, [2.5, 97.5])
    return baseline[0], f"{gain:+.2f} [{low:+.2f}, {high:+.2f}]"


class Scoring:
    def __init__(self, raw: Path):
        self.references = {name: list(read_lines(raw / f"{TESTS[name]}.en")) for name in TESTS}

    def print_table(self, rows: Mapping[str, tuple[Sequence[Outputs], Sequence[Outputs]]]) -> None:
        """Each row has a rule's outputs and its baseline's, for each seed."""
        for subsets in (list(TESTS), ["test"], ["test1"]):
            print(f"\n{' + '.join(TESTS[name] for name in subsets)}\n")
            print("| System | Beam 5, BLEU / chrF | BLEU gain | chrF gain |\n|---|--:|--:|--:|")
            references = _joined(self.references, subsets)
            for label, sides in rows.items():
                ours, theirs = ([_joined(each, subsets) for each in side] for side in sides)
                bleu, chrf = (paired_gain(metric, ours, theirs, references) for metric in METRICS)
                print(
                    f"| {label} | {bleu[0]:.1f} / {chrf[0]:.1f} | {bleu[1]} | {chrf[1]} |",
                    flush=True,
                )


def _joined(outputs: Outputs, subsets: Sequence[str]) -> list[str]:
    return [line for name in subsets for line in outputs[name]]
