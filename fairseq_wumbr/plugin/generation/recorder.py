"""Writes the pool file, and gives it its name only when the run is complete."""

import atexit
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.formats.pool_file import PoolWriter, pool_writer
from fairseq_wumbr.generation.generator import Outcome, Printed

# By the sentence's id. None stands for a translation that was cut off, and is left out.
Outcomes = Mapping[int, Outcome | None]


@dataclass(frozen=True)
class Finished:
    """What a batch puts on standard output: hypotheses that fairseq prints, and our own lines."""

    printed: list[Printed]
    lines: list[str]


class Recorder:
    """fairseq has no hook at the end of a run.

    A data set is complete when its last batch is done, and the task then calls `finish`. Input
    of unknown length is complete if Python exits without an exception. `skipped` holds, by then,
    the ids that were not translated.
    """

    def __init__(
        self, path: str, checkpoints: Sequence[CheckpointId], skipped: Sequence[int]
    ) -> None:
        self._path, self._skipped = path, skipped
        self._common: dict[str, Any] = {"checkpoints": checkpoints}  # to every record
        self._open_ended = False
        self._files = ExitStack()
        self._open()
        atexit.register(self._at_exit)

    def start(self, signature: str, total: int | None) -> None:
        """`total` is None for input of unknown length."""
        self._common |= {"signature": signature, "total": total}
        self._open_ended = total is None

    def recall(self, batch: Batch) -> Finished | None:
        """What an earlier run made of the next batch, if it got so far."""
        return None

    def write(self, batch: Batch, outcomes: Outcomes, finished: Finished) -> None:
        self._write_records(self._writer, outcomes)

    def finish(self) -> None:
        atexit.unregister(self._at_exit)
        with self._files:
            self._write_the_rest()

    def _open(self, owner: str | None = None) -> None:
        self._writer = self._files.enter_context(pool_writer(self._path, owner))

    def _discard(self) -> None:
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
        if not self._open_ended or hasattr(sys, "last_value"):
            self._discard()
            return
        try:
            self.finish()
        except (WumbrError, OSError) as error:
            # An exception in an exit handler would leave the status at 0.
            sys.stdout.flush()
            print(f"error: {error}", file=sys.stderr, flush=True)
            os._exit(1)
