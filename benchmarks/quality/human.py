"""Measures the combined output, sentence confidence and error spans against people's judgements.

    python benchmarks/quality/human.py DATA OUT
    python benchmarks/quality/human.py DATA OUT --within-dev
    python benchmarks/quality/human.py DATA OUT --sets --captions POOL REFERENCES

DATA has human/: WMT systems' outputs with raters' scores and error spans. A hash of its name puts
each document into the dev or the test half. Rules are fitted on the dev half by the real commands,
and scored on the test half. To try out a change without looking at the test half, give
--within-dev, which splits the dev half in the same way.

--captions scores the words of a pool file that was decoded with --mbr-word-confidence. A word
counts as wrong there if the human translation lacks it.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from commands import WUMBR, rerank, run
from human_data import SETS, Half, read_halves, read_records
from human_statistics import (
    Bootstrap,
    Statistic,
    average_precision,
    like_length_spearman,
    mean_of,
    spearman_of,
)
from sklearn.metrics import roc_auc_score
from tabulate import tabulate

from fairseq_wumbr import Hypothesis, Pool, Reranker, Settings
from fairseq_wumbr.core.scripts import split_words
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.tuning.span_threshold import f1, words_in_spans

XCOMET = "XCOMET-QE-Ensemble"
# The cells of one set's column: by table, and then by row.
Cells = Mapping[str, dict[str, str]]


def tune(dev: Half, name: str, *flags: object) -> Path:
    rule = dev.folder / f"{name}.json"
    run(WUMBR, "tune", *dev.files, "--documents", dev.documents_file, "--output", rule, *flags)
    return rule


def decide(test: Half, name: str, *flags: object) -> list[dict[str, Any]]:
    """The records of the pool file that `wumbr rerank` writes."""
    pool = test.folder / f"{name}.jsonl"
    rerank(*test.files, "--output", pool, *flags)
    return read_records(pool)


def confidences(records: Sequence[dict[str, Any]], name: str) -> np.ndarray:
    return np.array([record["confidence"][name] for record in records])


def predictions_for_all(test: Half, rule: Path) -> np.ndarray:
    """[sentences, systems]: what the rule would predict for each hypothesis, if that one won."""
    predicted = []
    for decision in Reranker(Settings(rule=rule), clean=False).decide(test.pools()):
        assert decision.rule is not None
        for place in range(len(test.systems)):
            features = {name: values[place] for name, values in decision.features.items()}
            predicted.append(decision.rule.predict(features))
    return np.reshape(predicted, test.scores.shape)


def measure_choice(dev: Half, test: Half, pools: Mapping[str, Any], cells: Cells) -> None:
    bootstrap, table = Bootstrap(test.documents), cells["The combined output's mean human score"]
    best = int(dev.scores.mean(axis=0).argmax())
    baseline = mean_of(test.scores_of_texts[:, best])
    table["the best system on dev"] = bootstrap.cell(baseline, digits=2)
    for name, records in pools.items():
        chosen = mean_of(test.of_outputs(test.scores_of_texts, records))
        table[f"{name}, less that"] = bootstrap.cell(chosen, less=baseline, digits=2)


def measure_outputs(test: Half, pools: Mapping[str, Any], cells: Cells) -> None:
    """How well each confidence score ranks the outputs that were chosen."""
    bootstrap = Bootstrap(test.documents)

    def add(title: str, records: Any, signals: Mapping[str, np.ndarray]) -> None:
        scores = test.of_outputs(test.scores_of_texts, records)
        lengths = test.of_outputs(test.lengths, records)
        rivals = {name: test.of_outputs(each, records) for name, each in test.metrics.items()}
        cells[title].update(spearman_rows(bootstrap, scores, lengths, signals, rivals))

    for name in ("fitted to scores", "fitted to scores, with XCOMET-QE", "fitted to a reference"):
        if name in pools:
            predicted = confidences(pools[name], "predicted")
            add(f"Spearman on the outputs of a rule {name}", pools[name], {"predicted": predicted})
    records = pools["fitted to scores"]
    errors = confidences(records, "predicted") - test.of_outputs(test.scores_of_texts, records)
    cells["The predicted score's level"]["too high by"] = bootstrap.cell(mean_of(errors), digits=2)

    records = pools["plain MBR"]
    mismatch = test.of_outputs(test.lengths, records) * (100 - confidences(records, "best")) / 100
    signals = {"mismatch": -mismatch, "mean": confidences(records, "mean")}
    add("Spearman on the outputs of plain MBR", records, signals)


def measure_hypotheses(test: Half, rules: Mapping[str, Path], cells: Cells) -> None:
    """How well the predicted score ranks every system's outputs, as metrics are usually scored."""
    bootstrap = Bootstrap(test.documents, np.repeat(range(len(test.scores)), len(test.systems)))
    rivals = {name: values.ravel() for name, values in test.metrics.items()}
    for name, rule in rules.items():
        signals = {"predicted": predictions_for_all(test, rule).ravel()}
        rows = spearman_rows(bootstrap, test.scores.ravel(), test.lengths.ravel(), signals, rivals)
        cells[f"Spearman on all hypotheses, {name}"].update(rows)


def spearman_rows(
    bootstrap: Bootstrap,
    scores: np.ndarray,
    lengths: np.ndarray,
    signals: Mapping[str, np.ndarray],
    rivals: Mapping[str, np.ndarray],
) -> Iterator[tuple[str, str]]:
    baselines = {"length": -lengths, **rivals}
    statistics = {name: spearman_of(each, scores) for name, each in (baselines | signals).items()}
    for name in baselines:
        yield name, f"{bootstrap.value(statistics[name]):.3f}"
    for name, values in signals.items():
        yield name, bootstrap.cell(statistics[name])
        yield (
            f"{name}, at like length",
            bootstrap.cell(like_length_spearman(values, scores, lengths)),
        )
        for rival in baselines:
            yield f"{name}, less {rival}", bootstrap.cell(statistics[name], less=statistics[rival])


def measure_words(test: Half, rule: Path, cells: Cells) -> np.ndarray:
    """On every system's outputs. Returns [1 + resamples, 2]: the average precision of the share of
    references that lack a word, and of its risk.
    """
    # A pool with one candidate, and all systems as its references, scores that candidate's words.
    pools = [
        Pool(pool.id, [Hypothesis(each.text)], references=pool.hypotheses)
        for pool in test.pools()
        for each in pool.hypotheses
    ]
    threshold = json.loads(rule.read_text(encoding="utf-8"))["span_threshold"]
    default, fitted = (
        Reranker(Settings(word_confidence=True, span_threshold=each), clean=False).decide(pools)
        for each in (None, threshold)
    )
    words = [(decision.pool.id, word) for decision in default for word in decision.words or ()]
    doubt = np.array([1 - word.confidence for _, word in words])
    risk = np.array([word.risk for _, word in words])
    is_error = in_spans([each.output for each in default], test.spans)

    bootstrap, table = Bootstrap(test.documents, np.array([id for id, _ in words])), cells["Words"]
    before, after = average_precision(doubt, is_error), average_precision(risk, is_error)
    table["share that are errors"] = f"{is_error.mean():.3f}"
    table["average precision of confidence"] = bootstrap.cell(before)
    table["average precision of risk"] = bootstrap.cell(after)
    table["risk, less confidence"] = bootstrap.cell(after, less=before)
    marks = {"doubtful words": doubt > 0.5}
    for name, decisions in (("default spans", default), ("fitted spans", fitted)):
        spans = [
            [(s.start, s.end) for s in each.spans or () if not s.missing] for each in decisions
        ]
        marks[name] = in_spans([each.output for each in decisions], spans)
    for name, marked in marks.items():
        numbers = is_error[marked].mean(), marked[is_error].mean(), f1(marked, is_error)
        table[f"{name}: precision, recall, F1"] = "{:.2f}, {:.2f}, {:.3f}".format(*numbers)
    table["fitted threshold"] = f"{threshold:g}"

    lacks = np.array([any(span.missing for span in each.spans or ()) for each in default])
    measure_omissions(test, lacks, cells["Omissions"])
    return np.column_stack([bootstrap.values(before), bootstrap.values(after)])


def in_spans(texts: Sequence[str], spans: Sequence[Sequence[tuple[int, int]]]) -> np.ndarray:
    """For each word of all the `texts`, whether it lies in one of that text's `spans`."""
    return np.concatenate(list(map(words_in_spans, texts, spans))).astype(bool)


def measure_omissions(test: Half, is_marked: np.ndarray, table: dict[str, str]) -> None:
    """MQM raters mark an omission in the source, and these files have only the output's spans.

    So a penalty that the output's spans do not explain stands in for a labelled omission.
    """
    table["hypotheses with a mark"] = f"{is_marked.mean():.3f}"
    if not test.is_mqm:
        return
    bootstrap = Bootstrap(test.documents, np.repeat(range(len(test.scores)), len(test.systems)))
    is_omission = test.unexplained_penalties >= 0.95
    table["hypotheses with an unexplained penalty"] = f"{is_omission.mean():.3f}"
    table["precision"] = bootstrap.cell(mean_of(is_omission, among=is_marked), digits=2)
    table["recall"] = bootstrap.cell(mean_of(is_marked, among=is_omission), digits=2)


def measure_set(dev: Half, test: Half, cells: Cells) -> np.ndarray:
    """Fills in one set's `cells`, and returns what `measure_words` does."""
    scores = dev.flags("--scores", "scores")
    rules = {"fitted to scores": tune(dev, "scores", *scores, *dev.flags("--spans", "spans"))}
    pools = {
        "plain MBR": decide(test, "bleu"),
        "plain MBR with chrF": decide(test, "chrf", "--utility", "chrf"),
        "fitted to a reference": decide(
            test, "reference", "--rule", tune(dev, "reference", "--reference", dev.references_file)
        ),
        "fitted to scores": decide(test, "scores", "--rule", rules["fitted to scores"]),
    }
    if dev.metrics:
        name = "fitted to scores, with XCOMET-QE"
        rules[name] = tune(dev, "xcomet", *scores, *dev.feature_flags(XCOMET))
        pools[name] = decide(test, "xcomet", "--rule", rules[name], *test.feature_flags(XCOMET))
    for name, rule in rules.items():
        fallback = json.loads(rule.read_text(encoding="utf-8"))["fit"]["fallback"]
        cells["Rules"][name] = fallback.split(", ")[-1] if fallback else "fitted weights"
    cells["Rules"]["dev / test sentences"] = f"{len(dev.scores)} / {len(test.scores)}"
    cells["Rules"]["test documents"] = str(test.documents.max() + 1)

    measure_choice(dev, test, pools, cells)
    measure_outputs(test, pools, cells)
    measure_hypotheses(test, rules, cells)
    return measure_words(test, rules["fitted to scores"], cells)


def print_mean_precision(by_set: np.ndarray) -> None:
    """`by_set` is [sets, 1 + resamples, 2]."""
    before, after = by_set.mean(axis=0).T
    print(f"\nAverage precision over the sets: confidence {before[0]:.3f}, risk {after[0]:.3f}")
    print("Ratio of those means:", Bootstrap.describe(after / before, 2))
    print(
        "Mean of the sets' ratios:",
        Bootstrap.describe((by_set[..., 1] / by_set[..., 0]).mean(0), 2),
    )


def print_captions(pool: Path, references: Path) -> None:
    known, rows = [set(split_words(line)) for line in read_lines(references)], []
    for record in read_records(pool):
        for word in record["words"]:
            is_wrong = word["text"] not in known[record["id"]]
            rows.append((record["id"], is_wrong, 1 - word["confidence"], word["risk"]))
    sentences, is_error, doubt, risk = np.array(rows).T
    bootstrap = Bootstrap(np.arange(len(known)), sentences.astype(int))

    def auroc(values: np.ndarray, is_error: np.ndarray) -> Statistic:
        return lambda weights: roc_auc_score(is_error, values, sample_weight=weights)

    table = []
    for name, statistic in (("AUROC", auroc), ("average precision", average_precision)):
        before, after = statistic(doubt, is_error), statistic(risk, is_error)
        values = [f"{bootstrap.value(each):.3f}" for each in (before, after)]
        table.append([name, *values, bootstrap.cell(after, less=before)])
    header = ["Words that the reference lacks", "confidence", "risk", "difference"]
    print(f"\n{tabulate(table, header, 'github', disable_numparse=True)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sets", nargs="*", default=SETS, help="default: all five")
    parser.add_argument("--within-dev", action="store_true")
    parser.add_argument("--captions", nargs=2, type=Path, metavar=("POOL", "REFERENCES"))
    args = parser.parse_args()

    columns: dict[str, Cells] = {name: defaultdict(dict) for name in args.sets}
    precisions = []
    for name, cells in columns.items():
        path = args.data / "human" / f"{name}.jsonl.gz"
        precisions.append(measure_set(*read_halves(path, args.out / name, args.within_dev), cells))
    for title in dict.fromkeys(title for cells in columns.values() for title in cells):
        labels = dict.fromkeys(label for cells in columns.values() for label in cells[title])
        rows = [
            [each, *(cells[title].get(each, "") for cells in columns.values())] for each in labels
        ]
        print(f"\n{tabulate(rows, [title, *columns], 'github', disable_numparse=True)}")
    if precisions:
        print_mean_precision(np.array(precisions))
    if args.captions:
        print_captions(*args.captions)


if __name__ == "__main__":
    main()
