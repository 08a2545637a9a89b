"""How well a rule's confidence finds bad sentences and bad words, for benchmarks/rules.py."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from rules_scoring import RESAMPLES, TESTS, Scoring
from rules_system import System
from sacrebleu import CHRF
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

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


def signals(system: System, scoring: Scoring) -> tuple[np.ndarray, np.ndarray]:
    """[sentences, 3]: chrF, its prediction and the mean log-probability.

    Then [words, 4]: whether the reference has it, its confidence, its log-probability, and the
    number of its sentence.
    """
    sentences, words, chrf = [], [], CHRF()
    for subset in TESTS:
        pool = system.pool(subset)
        scored = read_pieces(pool.with_suffix(".log"))
        records = map(json.loads, pool.read_text(encoding="utf-8").splitlines())
        for record in sorted(records, key=lambda record: record["id"]):
            pieces, logprobs = scored[record["id"]]
            reference = scoring.references[subset][record["id"]]
            known = set(split_words(reference))
            for word, logprob in zip(record["words"], word_logprobs(pieces, logprobs), strict=True):
                words.append([word["text"] in known, word["confidence"], logprob, len(sentences)])
            quality = chrf.sentence_score(record["output"], [reference]).score
            sentences.append([quality, record["confidence"]["predicted"], np.mean(logprobs)])
    return np.array(sentences), np.array(words, dtype=float)


def measures(sentences: np.ndarray, words: np.ndarray, counts: np.ndarray) -> list[float]:
    """With each sentence taken `counts` times: two correlations, then two areas."""
    rows = np.repeat(sentences, counts, axis=0)
    weights = counts[words[:, 3].astype(int)]
    return [
        *(spearmanr(rows[:, 0], rows[:, column])[0] for column in (1, 2)),
        *(roc_auc_score(words[:, 0], words[:, k], sample_weight=weights) for k in (1, 2)),
    ]


def print_confidence(runs: Sequence[System], scoring: Scoring) -> None:
    """On both test sets together, as the mean of the runs."""
    found = [signals(run, scoring) for run in runs]
    size = len(found[0][0])
    draws = np.random.RandomState(1).multinomial(size, np.full(size, 1 / size), RESAMPLES // 4)
    table = np.array(
        [
            np.mean([measures(*each, counts) for each in found], axis=0)
            for counts in [np.ones(size, dtype=int), *draws]
        ]
    )
    print("\n| Measure | Ours | The model's probability | Difference |\n|---|--:|--:|--:|")
    for label, column in (("sentences, Spearman with chrF", 0), ("words, AUROC", 2)):
        ours, theirs = table[:, column], table[:, column + 1]
        low, high = np.percentile((ours - theirs)[1:], [2.5, 97.5])
        difference = f"{ours[0] - theirs[0]:+.3f} [{low:+.3f}, {high:+.3f}]"
        print(f"| {label} | {ours[0]:.3f} | {theirs[0]:.3f} | {difference} |", flush=True)
