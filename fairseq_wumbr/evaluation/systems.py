"""What evaluation needs from a system's file: plain text, or a pool file less its hypotheses."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.checkpoint_id import CheckpointId
from fairseq_wumbr.core.decision import Confidence
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import by_member, check_length
from fairseq_wumbr.core.subwords import find_subword_marker
from fairseq_wumbr.formats.detect import open_input
from fairseq_wumbr.formats.lines import display_name, read_lines
from fairseq_wumbr.formats.order import in_id_order
from fairseq_wumbr.formats.pool_file import parse_pool_file
from fairseq_wumbr.formats.record import Record

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RecordSummary:
    """One record of a pool file."""

    where: str
    output: str
    source: str | None
    signature: str | None
    confidence: Confidence | None
    abstained: bool
    logprob: float | None  # of the output; the mean over its copies, which members score apart
    firsts: dict[int, str]  # each member's first hypothesis
    checkpoints: tuple[CheckpointId, ...] = ()


@dataclass(frozen=True)
class SystemOutput:
    name: str
    outputs: list[str]
    records: list[RecordSummary] | None = None  # None for plain text


def read_system(path: StrPath) -> SystemOutput:
    name = display_name(path)
    kind, lines = open_input(path)
    if kind == "pool":
        records = in_id_order(record for record, _ in parse_pool_file(lines, name))
        summaries = [_summarise(record) for record in records]
        system = SystemOutput(name, [each.output for each in summaries], summaries)
    elif kind == "text":
        system = SystemOutput(name, _text(lines, name))
    else:
        raise WumbrError(
            f"{name} is {'a fairseq log' if kind == 'fairseq' else 'an n-best list'}; choose one "
            "output for each source with `wumbr rerank`, and give its text or its --output"
        )
    if not system.outputs:
        raise WumbrError(f"{name} is empty; give one translation on each line, or a pool file")
    if marker := find_subword_marker(system.outputs):
        logger.warning("%s has the subword marker %s, and is scored as it stands", name, marker)
    return system


def read_aligned(path: StrPath, system: SystemOutput) -> list[str]:
    """References or sources, one for each output of `system`."""
    lines = list(read_lines(path))
    check_aligned(display_name(path), len(lines), system)
    return lines


def read_sources(path: StrPath | None, systems: Sequence[SystemOutput]) -> list[str] | None:
    """The lines of `path`; without it, those of the first pool file that has all its sources."""
    if path is not None:
        return read_aligned(path, systems[0])
    for system in systems:
        sources = [each.source for each in system.records or [] if each.source is not None]
        if len(sources) == len(system.outputs):
            return sources
    return None


def check_aligned(name: str, count: int, system: SystemOutput) -> None:
    if count != len(system.outputs):
        raise WumbrError(
            f"{name} has {count:,} line(s), but {system.name} has {len(system.outputs):,}; each "
            "file needs exactly one for each source, and an empty line of text counts"
        )


def member_outputs(records: Sequence[RecordSummary]) -> list[list[str]]:
    """Each member's first hypothesis for every sentence: its best beam, or its first sample."""
    members = list(records[0].firsts)
    for each in records:
        if list(each.firsts) != members:
            raise WumbrError(
                f"{each.where}: the members differ from those in {records[0].where}; diversity "
                "needs every member in every pool"
            )
    return [[each.firsts[member] for each in records] for member in members]


def _text(lines: Iterable[str], name: str) -> list[str]:
    outputs = []
    for number, line in enumerate(lines, 1):
        check_length(len(line), f"{name}, line {number}")
        outputs.append(line)
    return outputs


def _summarise(record: Record) -> RecordSummary:
    output, hypotheses = record.output, record.pool.hypotheses
    if output is None:
        raise WumbrError(
            f'{record.where}: the record has no "output"; choose one with `wumbr rerank --output`'
        )
    check_length(max(len(output), len(record.pool.source or "")), record.where)
    logprobs = [h.logprob for h in hypotheses if h.text == output and h.logprob is not None]
    return RecordSummary(
        record.where,
        output,
        record.pool.source,
        record.signature,
        record.confidence,
        record.abstained,
        fmean(logprobs) if logprobs else None,
        {member: own[0].text for member, own in by_member(hypotheses).items()},
        record.checkpoints,
    )
