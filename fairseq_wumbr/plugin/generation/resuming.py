"""`--mbr-resume`: keeps each finished batch on disk, and hands it back to a later run."""

import dataclasses
import io
import logging
import sys
import zlib
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fairseq.dataclass import configs

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.formats.pool_file import PoolWriter
from fairseq_wumbr.formats.resume_file import ResumeFile, describe_files, file_checksum
from fairseq_wumbr.generation.generator import Printed
from fairseq_wumbr.plugin.dictionaries import checksums
from fairseq_wumbr.plugin.generation.build import Setup
from fairseq_wumbr.plugin.generation.recorder import Finished, Outcomes, Recorder

logger = logging.getLogger(__name__)

# Flags that may differ between runs: logging, the machine, and files that are known by content.
INCIDENTAL = {
    *(field.name for field in dataclasses.fields(configs.CommonConfig)),
    *(field.name for field in dataclasses.fields(configs.DistributedTrainingConfig)),
    *("num_workers", "data_buffer_size", "quiet", "results_path", "no_seed_provided", "scoring"),
    *("data", "input", "path", "mbr_output", "mbr_memory", "mbr_rule", "mbr_abstain"),
    *("mbr_precision", "mbr_utility", "mbr_chosen_rule"),  # the signature has them
    "skip_invalid_size_inputs_valid_test",  # which a run that has stopped at a long line asks for
} - {"seed", "fp16"}


def describe_run(args: Namespace, paths: Sequence[str], setup: Setup) -> dict[str, str]:
    """All that decides a run's results but its input, under the names that a message uses."""
    flags = {name: value for name, value in vars(args).items() if name not in INCIDENTAL}
    flags["task"] = flags.pop("mbr_task")
    run = {spelled(name): str(value) for name, value in flags.items()}
    threshold = setup.threshold
    return run | {
        # Of every byte: two checkpoints may share their mean and differ in their posterior.
        "the checksum of --path": ":".join(f"{file_checksum(path):08x}" for path in paths),
        **describe_files(setup.scoring_files()),
        "the checksum of the dictionaries": str(checksums(setup.dictionaries)),
        "the threshold": str(threshold and (threshold.score, threshold.value)),
    }


class ResumingRecorder(Recorder):
    """Writes the pool file only at the end, from the resume file."""

    def _open(self, owner: str | None = None) -> None:
        super()._open()  # refuses a name that cannot be written, before any work
        self._discard()

    def resume(self, run: Mapping[str, str]) -> None:
        """After `start`. `run` is what `describe_run` gives."""
        open_ended, self._open_ended = self._open_ended, False  # a refusal is no end of input
        ours = {"the signature": self._common["signature"], "the size": str(self._common["total"])}
        self._file = ResumeFile(f"{self._path}.resume", {**run, **ours})
        self._open_ended = open_ended
        if self._file.stored:
            logger.info("resuming after the %d batches in %s", self._file.stored, self._file.path)

    def recall(self, batch: Batch) -> Finished | None:
        entry = self._file.read_next()
        if entry is None:
            return None
        if entry.get("input") != _batch_checksum(batch):
            raise WumbrError(
                f"{self._file.path} is from a run on other input, at line {int(batch.ids[0]) + 1}"
                " or in its batch; give that input, or delete the file to start again"
            )
        self._file.check_output(f"H-{int(batch.ids[0])}\t")
        return Finished([_from_json(each) for each in entry["printed"]], entry["lines"])

    def write(self, batch: Batch, outcomes: Outcomes, finished: Finished) -> None:
        records = io.BytesIO()
        self._write_records(PoolWriter(records, self._path), outcomes)
        entry = {
            "input": _batch_checksum(batch),
            "printed": [_to_json(each) for each in finished.printed],
            "lines": finished.lines,
            "records": [line.decode() for line in records.getvalue().splitlines()],
        }
        self._file.append(entry)

    def finish(self) -> None:
        super().finish()
        if self._open_ended:
            self.forget()

    def forget(self) -> None:
        """When the pool file is whole and everything has been printed."""
        sys.stdout.flush()
        self._file.remove()

    def _write_the_rest(self) -> None:
        self._file.check_complete()
        super()._open(owner="resume")  # we hold the resume file's lock
        for entry in self._file.entries_so_far():
            for record in entry["records"]:
                self._writer.write_line(record)
        super()._write_the_rest()


def _batch_checksum(batch: Batch) -> int:
    checksum = 0
    for part in (batch.ids, batch.source, batch.prefix, batch.constraints):
        if part is not None:
            checksum = zlib.crc32(part.cpu().numpy().tobytes(), checksum)
    return checksum


def _to_json(printed: Printed) -> list[dict[str, Any]]:
    return [
        {key: value.tolist() if torch.is_tensor(value) else value for key, value in each.items()}
        for each in printed
    ]


def _from_json(stored: list[dict[str, Any]]) -> Printed:
    tensors = ("tokens", "score", "positional_scores")
    return [each | {key: torch.tensor(each[key]) for key in tensors} for each in stored]
