"""What fairseq's commands do around the generator: the pool file, resuming and `Q-` lines.

`RecordingGenerator` wraps the generator. It gives each finished batch to a `Recorder`, which writes
the pool file. With `--mbr-resume` that is a `ResumingRecorder`, which can also give back a batch of
an earlier run, so that the generator is not called at all.
"""

import atexit
import io
import logging
import os
import sys
import zlib
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
from fairseq.dataclass import configs

from fairseq_wumbr.core.decision import Decision
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.formats.pool_file import PoolWriter, pool_writer
from fairseq_wumbr.formats.resume_file import ResumeFile, describe_files, file_checksum
from fairseq_wumbr.plugin.dictionaries import checksums
from fairseq_wumbr.plugin.generation.batches import skip_or_stop
from fairseq_wumbr.plugin.generation.build import Setup
from fairseq_wumbr.plugin.generation.flags import declared
from fairseq_wumbr.plugin.generation.generator import PosteriorSequenceGenerator, empty_nbest
from fairseq_wumbr.plugin.generation.task_interface import NBest, Outcome, TaskFacingGenerator

logger = logging.getLogger(__name__)

#: A batch's outcomes by id. None stands for a translation that was cut off, and is left out.
Outcomes = Mapping[int, Outcome | None]


@dataclass(frozen=True)
class BatchOutput:
    """What a batch puts on standard output: hypotheses that fairseq prints, and our own lines."""

    nbests: list[NBest]
    lines: list[str]


class RecordingGenerator(TaskFacingGenerator):
    """The generator that the task gets in fairseq's commands.

    A translation that was cut off stops the run, or with `may_skip` becomes an empty line.
    """

    def __init__(
        self,
        generator: PosteriorSequenceGenerator,
        recorder: "Recorder | None",
        *,
        print_confidence: bool,
        may_skip: bool,
    ) -> None:
        super().__init__(generator)
        self._generator, self._recorder = generator, recorder
        self._print_confidence, self._may_skip = print_confidence, may_skip

    def generate(self, models: object, sample: dict[str, Any], **arguments: Any) -> list[NBest]:
        step, batch = self._read_call(sample, **arguments)
        output = None if self._recorder is None else self._recorder.recall(batch)
        if output is None:
            with self._generator.serving(step):
                self._generator.generate(models, sample, **arguments)
            output = self._record(batch, step.outcomes)
        for line in output.lines:
            print(line)
        return output.nbests

    def _record(self, batch: Batch, outcomes: Sequence[Outcome]) -> BatchOutput:
        kept: dict[int, Outcome | None] = {}
        output = BatchOutput([], [])
        for outcome in outcomes:
            sentence = outcome.decision.pool.id
            if outcome.cut_off:
                skip_or_stop(sentence, outcome.cut_off, self._may_skip)
                kept[sentence] = None
                output.nbests.append(empty_nbest(self.eos))
                continue
            kept[sentence] = outcome
            output.nbests.append(outcome.nbest)
            if self._print_confidence:
                output.lines.extend(_confidence_lines(outcome.decision))
        if self._recorder is not None:
            self._recorder.write(batch, kept, output)
        return output


def _confidence_lines(decision: Decision) -> list[str]:
    """Tab-separated, like fairseq's: `Q-7  best=61.20  mean=48.00` and `QW-7  A 0.97  dog 0.55`."""
    scores = asdict(decision.confidence).items()
    columns = [f"{name}={value:.2f}" for name, value in scores if value is not None]
    lines = ["\t".join([f"Q-{decision.pool.id}", *columns])]
    if decision.words is not None:
        columns = [f"{word.text} {word.confidence:.2f}" for word in decision.words]
        lines.append("\t".join([f"QW-{decision.pool.id}", *columns]))
    return lines


class Recorder:
    """Writes the pool file, which gets its final name only when the run is complete.

    fairseq has no hook at the end of a run. A data set is complete when its last batch is done, and
    the task then calls `finish`. Input of unknown length is complete if Python exits without an
    exception. By then, `skipped` holds the ids that were not translated.
    """

    def __init__(
        self, path: str, checkpoints: Sequence[CheckpointId], skipped: Sequence[int]
    ) -> None:
        self._path, self._skipped = path, skipped
        self._common: dict[str, Any] = {"checkpoints": checkpoints}  # the fields of every record
        self._open_ended = False
        self._files = ExitStack()
        self._open()
        atexit.register(self._at_exit)

    def start(self, signature: str, total: int | None) -> None:
        """`total` is None for input of unknown length."""
        self._common |= {"signature": signature, "total": total}
        self._open_ended = total is None

    def recall(self, batch: Batch) -> BatchOutput | None:
        """What an earlier run made of the next batch, if it got so far."""
        return None

    def write(self, batch: Batch, outcomes: Outcomes, output: BatchOutput) -> None:
        self._write_records(self._writer, outcomes)

    def finish(self) -> None:
        atexit.unregister(self._at_exit)
        with self._files:
            self._write_the_rest()

    def _open(self, owner: str | None = None) -> None:
        self._writer = self._files.enter_context(pool_writer(self._path, owner))

    def _discard(self) -> None:
        """Close the writer as an exception would, so that it removes its temporary file."""
        with suppress(InterruptedError), self._files:
            raise InterruptedError

    def _write_records(self, writer: PoolWriter, outcomes: Outcomes) -> None:
        for sentence, each in outcomes.items():
            if each is None:
                writer.write_skipped(sentence, **self._common)
            else:
                writer.write(each.decision, abstained=each.abstained, **self._common)

    def _write_the_rest(self) -> None:
        for sentence in self._skipped:
            self._writer.write_skipped(sentence, **self._common)

    def _at_exit(self) -> None:
        crashed = hasattr(sys, "last_value")  # Python sets this for an uncaught exception
        if crashed or not self._open_ended:
            self._discard()
            return
        try:
            self.finish()
        except (WumbrError, OSError) as error:
            # An exception in an exit handler would leave the status at 0.
            sys.stdout.flush()
            print(f"error: {error}", file=sys.stderr, flush=True)
            os._exit(1)


# Resuming


# The flags that may differ between a run and its continuation: those for logging and the machine,
# and names of files whose content is compared instead.
INCIDENTAL = {
    *(field.name for field in fields(configs.CommonConfig)),
    *(field.name for field in fields(configs.DistributedTrainingConfig)),
    *("num_workers", "data_buffer_size", "quiet", "results_path", "no_seed_provided", "scoring"),
    *("data", "input", "path"),
    *declared("may_change_on_resume"),
    *("mbr_rule", "mbr_chosen_rule", "mbr_utility", *declared("in_signature")),  # in the signature
    "skip_invalid_size_inputs_valid_test",  # our error at a long line suggests adding this
} - {"seed", "fp16"}


def describe_run(args: Namespace, paths: Sequence[str], setup: Setup) -> dict[str, str]:
    """Everything but the input that decides a run's results, named as error messages name it."""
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
    """Appends each batch to the resume file, and writes the pool file from that at the end."""

    def _open(self, owner: str | None = None) -> None:
        super()._open()  # refuses a name that cannot be written, before any work
        self._discard()

    def resume(self, run: Mapping[str, str]) -> None:
        """Open the resume file, after `start`. `run` is the result of `describe_run`."""
        # If the file is refused, the exit must not be taken for the end of the input.
        open_ended, self._open_ended = self._open_ended, False
        ours = {"the signature": self._common["signature"], "the size": str(self._common["total"])}
        self._file = ResumeFile(f"{self._path}.resume", {**run, **ours})
        self._open_ended = open_ended
        if self._file.stored:
            logger.info("resuming after the %d batches in %s", self._file.stored, self._file.path)

    def recall(self, batch: Batch) -> BatchOutput | None:
        entry = self._file.read_next()
        if entry is None:
            return None
        if entry.get("input") != _batch_checksum(batch):
            raise WumbrError(
                f"{self._file.path} is from a run on other input, at line {int(batch.ids[0]) + 1}"
                " or in its batch; give that input, or delete the file to start again"
            )
        self._file.check_output(f"H-{int(batch.ids[0])}\t")
        return BatchOutput([_from_json(each) for each in entry["printed"]], entry["lines"])

    def write(self, batch: Batch, outcomes: Outcomes, output: BatchOutput) -> None:
        records = io.BytesIO()
        self._write_records(PoolWriter(records, self._path), outcomes)
        entry = {
            "input": _batch_checksum(batch),
            "printed": [_to_json(each) for each in output.nbests],
            "lines": output.lines,
            "records": [line.decode() for line in records.getvalue().splitlines()],
        }
        self._file.append(entry)

    def finish(self) -> None:
        super().finish()
        if self._open_ended:
            self.forget()

    def forget(self) -> None:
        """Remove the resume file, once the pool file is whole and everything has been printed."""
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


def _to_json(nbest: NBest) -> list[dict[str, Any]]:
    return [
        {key: value.tolist() if torch.is_tensor(value) else value for key, value in each.items()}
        for each in nbest
    ]


def _from_json(stored: list[dict[str, Any]]) -> NBest:
    tensors = ("tokens", "score", "positional_scores")
    return [each | {key: torch.tensor(each[key]) for key in tensors} for each in stored]
