"""A pool as it was found in a file."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fairseq_wumbr.core.decision import Confidence, Word
from fairseq_wumbr.core.pool import CheckpointId, Hypothesis, Pool
from fairseq_wumbr.core.rule import Rule

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Record:
    """A pool, the file and line where it starts, and whatever else the file says about it.

    `total` is the size of the whole data set. `utilities` has one value for each hypothesis.
    `original_id` is another tool's id, where that is no count from 0. A `skipped` record only
    holds the place of a source that was not translated. If a `rule` decided, `features` has
    the values that it weighed, one for each hypothesis. A record that is `in_other_shard` was not
    in the file at all, and only keeps the file in step with those that are read beside it.
    It `is_cleaned` if subword marks or a model's tokens were taken out of its text.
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
    in_other_shard: bool = False
    words: tuple[Word, ...] | None = None
    rule: Rule | None = None
    features: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    is_cleaned: bool = False
    lacks_log_base: bool = False

    @property
    def is_blank_line(self) -> bool:
        """Whether this is plain text with nothing in it, as an editor may leave at a file's end."""
        is_text = self.signature == "input:text"
        return is_text and not any(each.text.strip() for each in self.pool.hypotheses)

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
