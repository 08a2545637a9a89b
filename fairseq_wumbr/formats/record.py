"""A pool as read from a file, with its place in the file and what else the file says about it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fairseq_wumbr.core.decision import Confidence, Span, Word
from fairseq_wumbr.core.pool import CheckpointId, Hypothesis, Pool
from fairseq_wumbr.core.rule import Rule

logger = logging.getLogger(__name__)

#: Where a span starts and ends, in characters.
Offsets = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Record:
    """A pool, the file and line where it starts, and whatever else the file says about it.

    `total` is the size of the whole data set. `utilities` has one value for each hypothesis.
    `original_id` is another tool's id, if its ids do not count from 0. If a `rule` decided,
    `features` has the values that it weighed, one for each hypothesis.

    A `skipped` record is a placeholder for a source that was not translated. One that is
    `in_other_shard` was not in the file at all, and only keeps the file aligned with the others.

    `is_cleaned` is true if subword marks or special tokens were removed from the text.
    `lacks_log_base` is true for a fairseq log that does not show the base of its scores.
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
    spans: tuple[Span, ...] | None = None
    #: The systems' names by member number, if a field of the file names them.
    member_names: tuple[str, ...] = ()
    #: What `wumbr tune` and `wumbr abstain` may be told: the source's document, and for each
    #: hypothesis a rater's score and error spans, which are None where they are missing.
    document: str | None = None
    scores: tuple[float | None, ...] = ()
    labelled_spans: tuple[tuple[Offsets, ...] | None, ...] = ()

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
    """Warn once about all the skipped records. `places` has the `where` of each."""
    if places:
        logger.warning(
            "%s: %d source(s) were skipped and not translated; %s",
            places[0],
            len(places),
            consequence,
        )
