"""Writes the pool file, and gives it its name only when the run is complete."""

import atexit
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from fairseq_wumbr.core.checkpoint_id import CheckpointId
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.pool_file import pool_writer
from fairseq_wumbr.generation.generator import Translation


class Recorder:
    """fairseq has no hook at the end of a run.

    A data set is complete when its last batch is done, and the task then calls `finish`. Input
    of unknown length, `open_ended`, is complete if Python exits without an exception.
    """

    def __init__(self, path: str, checkpoints: Sequence[CheckpointId]) -> None:
        self._checkpoints = checkpoints
        self._open = ExitStack()
        self._writer = self._open.enter_context(pool_writer(path))
        self.open_ended = False
        atexit.register(self._at_exit)

    def write(self, translations: list[Translation], signature: str, total: int | None) -> None:
        for each in translations:
            self._writer.write(
                each.decision,
                signature=signature,
                total=total,
                abstained=each.abstained,
                checkpoints=self._checkpoints,
            )

    def finish(self) -> None:
        atexit.unregister(self._at_exit)
        self._open.close()

    def _at_exit(self) -> None:
        if not self.open_ended or hasattr(sys, "last_value"):
            with suppress(InterruptedError), self._open:
                raise InterruptedError
            return
        try:
            self._open.close()
        except (WumbrError, OSError) as error:
            # An exception in an exit handler would leave the status at 0.
            sys.stdout.flush()
            print(f"error: {error}", file=sys.stderr, flush=True)
            os._exit(1)
