"""A pool as it was found in a file."""

from dataclasses import dataclass

from fairseq_wumbr.core.checkpoint_id import CheckpointId
from fairseq_wumbr.core.decision import Confidence
from fairseq_wumbr.core.pool import Pool


@dataclass(frozen=True, slots=True)
class Record:
    """A pool, the file and line where it starts, and whatever else the file says about it.

    `total` is the size of the whole data set. `utilities` has one value for each hypothesis.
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

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"
