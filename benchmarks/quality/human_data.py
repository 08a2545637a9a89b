"""Splits a set of human judgements by document, and writes each half as files for `wumbr`.

A set is JSON Lines, with a record for each source: `doc`, `source`, `reference` and `outputs`. An
output has its `system`, `text`, `score` (higher is better) and `spans` (start, end, severity), and
may have published `metrics` by name.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from commands import write_lines

from fairseq_wumbr import Hypothesis, Pool
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.formats.pool_file import MAX_RECORD_CHARACTERS

SETS = ["wmt23.en-de", "wmt23.zh-en", "ted.en-de", "wmt24.en-zh", "wmt24.en-hi"]
# What MQM takes off for one span. Minor punctuation costs less, which the files do not show.
PENALTIES = {"major": 5, "minor": 1}


class Half:
    """Arrays are [sentences, systems]. Lists have an item for each hypothesis, in that order."""

    def __init__(self, records: Sequence[dict[str, Any]], folder: Path):
        self._records, self.folder = records, folder
        self.systems = [output["system"] for output in records[0]["outputs"]]
        outputs = [output for record in records for output in record["outputs"]]
        assert [each["system"] for each in outputs] == self.systems * len(records)

        self.documents = np.unique([record["doc"] for record in records], return_inverse=True)[1]
        self.scores = self._table(lambda output: output["score"])
        self.lengths = self._table(lambda output: len(text_of(output)))
        self.metrics = {
            name: self._table(lambda output, name=name: output["metrics"][name])
            for name in outputs[0].get("metrics", ())
        }
        self.spans = [[(start, end) for start, end, _ in each["spans"]] for each in outputs]
        self.is_mqm = self.scores.max() <= 0
        explained = [sum(PENALTIES.get(span[2], 0) for span in each["spans"]) for each in outputs]
        self.unexplained_penalties = -self.scores.ravel() - explained

        # Systems often give the same text, which raters may score differently. Whichever of them a
        # rule picks, it gets their mean.
        self._texts = np.array([text_of(each) for each in outputs], object).reshape(
            self.scores.shape
        )
        is_same = self._texts[:, :, None] == self._texts[:, None, :]
        self.scores_of_texts = (is_same * self.scores[:, None, :]).sum(2) / is_same.sum(2)

        folder.mkdir(parents=True, exist_ok=True)
        self.files = self._write("text", text_of)
        self._write("scores", lambda output: output["score"])
        self._write("spans", lambda output: json.dumps(output["spans"]))
        for name in self.metrics:
            self._write(name, lambda output, name=name: output["metrics"][name])
        self.documents_file = write_lines(folder / "documents", [each["doc"] for each in records])
        references = [one_line(each["reference"]) for each in records]
        self.references_file = write_lines(folder / "references", references)

    def flags(self, flag: str, kind: str) -> list[str]:
        """`flag` with each system's file of that `kind`."""
        return [f"{flag}={self.folder / kind / system}" for system in self.systems]

    def feature_flags(self, metric: str) -> list[str]:
        return self.flags(f"--feature-file={metric}", metric)

    def pools(self) -> list[Pool]:
        """For the Python API, with the published metrics as features."""
        pools = []
        for number, record in enumerate(self._records):
            hypotheses = [
                Hypothesis(text_of(output), member, features=output.get("metrics", {}))
                for member, output in enumerate(record["outputs"])
            ]
            pools.append(Pool(number, hypotheses))
        return pools

    def of_outputs(self, table: np.ndarray, records: Sequence[dict[str, Any]]) -> np.ndarray:
        """The value of `table` for the output of each record of a pool file."""
        chosen = []
        for record in records:
            texts = [hypothesis["text"] for hypothesis in record["hypotheses"]]
            chosen.append(texts.index(record["output"]))
        return table[np.arange(len(records)), chosen]

    def _table(self, value: Callable[..., float]) -> np.ndarray:
        return np.array([list(map(value, each["outputs"])) for each in self._records], float)

    def _write(self, kind: str, line: Callable[..., object]) -> list[Path]:
        (self.folder / kind).mkdir(exist_ok=True)
        columns = zip(*(record["outputs"] for record in self._records), strict=True)
        return [
            write_lines(self.folder / kind / system, [str(line(output)) for output in outputs])
            for system, outputs in zip(self.systems, columns, strict=True)
        ]


def text_of(output: dict[str, Any]) -> str:
    return one_line(output["text"])


def one_line(text: str) -> str:
    """With a space for each line break, so that the spans' offsets stay right."""
    return text.replace("\n", " ").replace("\r", " ")


def read_records(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in read_lines(path, MAX_RECORD_CHARACTERS)]


def read_halves(path: Path, folder: Path, within_dev: bool) -> tuple[Half, Half]:
    """The dev half and the test half. A document is in the same half of every set that has it."""

    def is_dev(record: dict[str, Any], byte: int) -> bool:
        return hashlib.sha256(record["doc"].encode()).digest()[byte] % 2 == 0

    records = read_records(path)
    if within_dev:
        records = [each for each in records if is_dev(each, 0)]
    byte = 2 if within_dev else 0  # byte 1 would put all three TED talks on one side
    dev = [each for each in records if is_dev(each, byte)]
    test = [each for each in records if not is_dev(each, byte)]
    return Half(dev, folder / "dev"), Half(test, folder / "test")
