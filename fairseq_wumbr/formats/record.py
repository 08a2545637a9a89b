"""A pool as it was found in a file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from fairseq_wumbr.core.checkpoint_id import CheckpointId
from fairseq_wumbr.core.decision import Confidence
from fairseq_wumbr.core.pool import Hypothesis, Pool

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Record:
    """A pool, the file and line where it starts, and whatever else the file says about it.

    `total` is the size of the whole data set. `utilities` has one value for each hypothesis.
    `original_id` is another tool's id, where that is no count from 0. A `skipped` record only
    holds the place of a source that was not translated.
    """

    pool: Pool
    file: str
    line: int
    total: int | None = None
    signature: str | None = None
    output: str | None = None
    confidence: Confidence | None = None
    abstained: bool = False
    utilities: tuple[float, ...] | None = None
    checkpoints: tuple[CheckpointId, ...] = ()
    original_id: str | None = None
    skipped: bool = False

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"


def skipped_record(
    id: int, file: str, line: int, total: int | None = None, original_id: str | None = None
) -> Record:
    pool = Pool(id, (Hypothesis(""),))
    return Record(pool, file, line, total, output="", original_id=original_id, skipped=True)


def warn_of_skipped(places: Sequence[str], consequence: str) -> None:
    """`places` has the `where` of each skipped record."""
    if places:
        logger.warning(
            "%s: %d source(s) were skipped and not translated; %s",
            places[0],
            len(places),
            consequence,
        )
