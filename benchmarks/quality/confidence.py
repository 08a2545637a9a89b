"""Measures how well a tuned rule's confidence finds bad sentences and wrong words on Multi30k.

    python benchmarks/quality/confidence.py DATA OUT

DATA has multi30k/. Four small models are trained first. They and their pools stay in OUT, which
builtin_rule.py and neural_feature.py can share. The baseline is the model's own log-probability.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from sacrebleu import CHRF
from scipy.stats import spearmanr
from scoring import RESAMPLES
from sklearn.metrics import roc_auc_score
from systems import IVON_RUNS, Captions, train_all
from tuned_system import TunedSystem

from fairseq_wumbr.core.scripts import split_words, word_spans
from fairseq_wumbr.formats.lines import read_lines


def read_pieces(log: Path) -> dict[int, tuple[list[str], list[float]]]:
    """By id: the output's subword pieces, and their log-probabilities with the end token's."""
    pieces, found = [], {}
    for line in read_lines(log):
        tag, _, rest = line.partition("\t")
        if tag.startswith("H-"):
            pieces = rest.partition("\t")[2].split()
        elif tag.startswith("P-"):
            found[int(tag[2:])] = pieces, [float(bits) for bits in rest.split()]
    return found


def word_logprobs(pieces: Sequence[str], logprobs: Sequence[float]) -> Iterator[float]:
    """For each word, the sum over the pieces that it overlaps."""
    ends = np.cumsum([len(piece) for piece in pieces])
    starts = ends - [len(piece) for piece in pieces]
    for start, end in word_spans("".join(pieces).replace("▁", " ")):
        yield float(np.array(logprobs[:-1])[(starts < end) & (ends > start)].sum())


def signals(system: TunedSystem) -> tuple[np.ndarray, np.ndarray]:
    """A table with a row for each test sentence, and one with a row for each output word.

    A sentence has its chrF, its predicted chrF and its mean log-probability. A word has whether
    the reference contains it, its confidence, its log-probability and the row of its sentence.
    """
    sentences, words, chrf = [], [], CHRF()
    references = system.model.references("test")
    for pool in system.test_pools():
        scored = read_pieces(pool.with_suffix(".log"))
        records = map(json.loads, pool.read_text(encoding="utf-8").splitlines())
        for record in sorted(records, key=lambda record: record["id"]):
            pieces, logprobs = scored[record["id"]]
            reference = references[len(sentences)]
            known = set(split_words(reference))
            for word, logprob in zip(record["words"], word_logprobs(pieces, logprobs), strict=True):
                words.append([word["text"] in known, word["confidence"], logprob, len(sentences)])
            quality = chrf.sentence_score(record["output"], [reference]).score
            sentences.append([quality, record["confidence"]["predicted"], np.mean(logprobs)])
    return np.array(sentences), np.array(words, dtype=float)


def measures(sentences: np.ndarray, words: np.ndarray, counts: np.ndarray) -> list[float]:
    """Our correlation and the model's, then our AUROC and the model's, on one resample.

    `counts` says how often the resample has each sentence.
    """
    rows = np.repeat(sentences, counts, axis=0)
    weights = counts[words[:, 3].astype(int)]
    return [
        *(spearmanr(rows[:, 0], rows[:, column])[0] for column in (1, 2)),
        *(roc_auc_score(words[:, 0], words[:, k], sample_weight=weights) for k in (1, 2)),
    ]


def print_table(found: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
    """`found` has the `signals` of each run, whose measures are averaged."""
    size = len(found[0][0])
    draws = np.random.RandomState(1).multinomial(size, np.full(size, 1 / size), RESAMPLES // 4)
    table = np.array(
        [
            np.mean([measures(*each, counts) for each in found], axis=0)
            for counts in [np.ones(size, dtype=int), *draws]
        ]
    )
    print("| Measure | Ours | The model's probability | Difference |\n|---|--:|--:|--:|")
    for label, column in (("sentences, Spearman with chrF", 0), ("words, AUROC", 2)):
        ours, theirs = table[:, column], table[:, column + 1]
        low, high = np.percentile((ours - theirs)[1:], [2.5, 97.5])
        difference = f"{ours[0] - theirs[0]:+.3f} [{low:+.3f}, {high:+.3f}]"
        print(f"| {label} | {ours[0]:.3f} | {theirs[0]:.3f} | {difference} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=2, help="commands at once")
    args = parser.parse_args()
    systems = [TunedSystem(Captions(args.data, args.out, [name])) for name in IVON_RUNS]
    with ThreadPoolExecutor(args.jobs) as jobs:
        train_all(args.data, args.out, IVON_RUNS, jobs)
        print_table(list(jobs.map(signals, systems)))


if __name__ == "__main__":
    main()
