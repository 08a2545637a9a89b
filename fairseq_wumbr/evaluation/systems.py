"""What evaluation needs from a system's file, and the references and sources that go with it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeVar, cast

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.consistency import is_same_source, other_source
from fairseq_wumbr.core.decision import Confidence
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId, by_member, check_length, mean_logprob
from fairseq_wumbr.formats.inputs import open_beside, source_text
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.reader import Input
from fairseq_wumbr.formats.record import Record

logger = logging.getLogger(__name__)

Part = TypeVar("Part")


@dataclass(frozen=True, slots=True)
class RecordSummary:
    """One record of a pool file."""

    where: str
    output: str
    source: str | None
    signature: str | None
    confidence: Confidence | None
    abstained: bool
    logprob: float | None  # of the output, as the mean over the members that produced it
    firsts: dict[int, str]  # each member's first hypothesis
    checkpoints: tuple[CheckpointId, ...] = ()
    skipped: bool = False


@dataclass(frozen=True)
class SystemOutput:
    """One output for each source, as a file holds them."""

    name: str
    outputs: list[str]
    records: list[RecordSummary] | None = None  # None unless it is a pool file
    #: Another tool's ids of the sources, by which other files are matched with this one.
    ids: list[str] | None = None
    #: For the position of each source that was not translated, its file and line.
    skipped: Mapping[int, str] = field(default_factory=dict)
    sources: list[str] | None = None

    def at(self, positions: Sequence[int]) -> "SystemOutput":
        """These sentences, in this order."""
        return SystemOutput(
            self.name,
            [self.outputs[i] for i in positions],
            self.records and [self.records[i] for i in positions],
            self.ids and [self.ids[i] for i in positions],
            {new: self.skipped[i] for new, i in enumerate(positions) if i in self.skipped},
            self.sources and [self.sources[i] for i in positions],
        )


def read_system(path: StrPath) -> SystemOutput:
    return system_of(Input.open(path, ReadOptions(beside=True)))


def system_of(file: Input, records: Iterable[Record] | None = None) -> SystemOutput:
    """A pool file's outputs, or the only text that another file has for each source.

    `records` are the file's, if they have been read already.
    """
    outputs: list[str] = []
    summaries, ids, sources, skipped = [], [], [], {}
    for record in _records(file) if records is None else records:
        if record.in_other_shard:
            continue
        if record.skipped:
            skipped[len(outputs)] = record.where
        texts = _texts(record, file)
        if len(texts) > 1:
            raise _not_chosen(file)
        outputs.append(texts[0])
        ids.append(record.original_id)
        sources.append("" if record.skipped else record.pool.source)
        if file.format == "pool":
            summaries.append(_summarise(record, texts[0]))
    return SystemOutput(
        file.name, outputs, summaries or None, _complete(ids), skipped, _complete(sources)
    )


def read_aligned(
    path: StrPath, system: SystemOutput, layout: ReadOptions | None = None
) -> list[str]:
    """A file of references, with one for each output of `system`."""
    file = open_beside(path, layout or ReadOptions())
    first, *others = references_of(file, system)
    if others:
        raise _not_chosen(file)
    check_aligned(file.name, len(first), system)
    return first


def references_of(file: Input, system: SystemOutput) -> list[list[str]]:
    """Each whole translation of the data set in `file`: several, if it has a column for each.

    There are fewer references than outputs if the outputs end with spare empty lines.
    """
    rows = _in_order_of(system, file, lambda record: _texts(record, file))
    if len(set(map(len, rows))) > 1:
        raise WumbrError(
            f"{file.name} has more references for some sources than others; give each the "
            "same number"
        )
    if len(rows[0]) > 1 and file.format == "fairseq":
        raise _not_chosen(file)
    if empty := [number for number, row in enumerate(rows, 1) if not all(map(str.strip, row))]:
        logger.warning(
            "%s: %d reference(s) are empty, the first for sentence %d; as in sacreBLEU each still "
            "counts as a reference, which can lift BLEU's brevity penalty",
            file.name,
            len(empty),
            empty[0],
        )
    return [list(column) for column in zip(*rows, strict=True)]


def read_texts_aligned(
    path: StrPath, system: SystemOutput, layout: ReadOptions | None = None
) -> list[str]:
    """One text for each output of `system`, with none of the warnings that references get."""
    file = open_beside(path, layout or ReadOptions())
    texts = _in_order_of(system, file, source_text)
    check_aligned(file.name, len(texts), system)
    return texts


def read_sources(
    path: StrPath | None, systems: Sequence[SystemOutput], layout: ReadOptions | None = None
) -> list[str] | None:
    """The lines of `path`; without it, those of the first file that has all its sources."""
    if path is not None:
        return read_texts_aligned(path, systems[0], layout)
    return next((system.sources for system in systems if system.sources), None)


def check_sources(systems: Sequence[SystemOutput], name: str, sources: Sequence[str]) -> None:
    """Refuse a system that was given other sources than those of the file `name`."""
    for system in systems:
        for position, (own, source) in enumerate(zip(system.sources or (), sources, strict=False)):
            if not is_same_source(own, source):
                raise other_source(f"sentence {position + 1} of {system.name}", own, name, source)


def aligned(systems: Sequence[SystemOutput]) -> list[SystemOutput]:
    """The systems, each in the order of the first one that has ids, and all with those ids."""
    leader = next((system for system in systems if system.ids), systems[0])
    size = min(len(system.outputs) for system in systems)
    leader = leader.at(range(size)) if _ends_empty(leader, size) else leader
    result = []
    for system in systems:
        ordered = system.at(_positions(system.name, system.ids, system.outputs, leader))
        result.append(replace(ordered, ids=leader.ids))
    return result


def check_aligned(name: str, count: int, system: SystemOutput) -> None:
    if count != len(system.outputs):
        raise WumbrError(
            f"{name} has {count:,} line(s), but {system.name} has {len(system.outputs):,}; each "
            "file needs exactly one for each source, and an empty line of text counts"
        )


def _ends_empty(system: SystemOutput, size: int) -> bool:
    """Whether it is a text file with only empty lines after the first `size`."""
    is_text = system.records is None and system.ids is None and not system.skipped
    return is_text and not any(map(str.strip, system.outputs[size:]))


def member_outputs(records: Sequence[RecordSummary]) -> list[list[str]]:
    """Each member's first hypothesis for every sentence: its best beam, or its first sample."""
    records = [each for each in records if not each.skipped] or records
    members = list(records[0].firsts)
    for each in records:
        if list(each.firsts) != members:
            raise WumbrError(
                f"{each.where}: the members differ from those in {records[0].where}; diversity "
                "needs every member in every pool"
            )
    return [[each.firsts[member] for each in records] for member in members]


def _records(file: Input) -> Iterator[Record]:
    if file.format == "nbest":
        raise _not_chosen(file)
    first = next(file.lines, None)
    if first is None:
        raise WumbrError(f"{file.name} is empty; give one text on each line, or a pool file")
    return replace(file, lines=chain([first], file.lines)).records()


def _texts(record: Record, file: Input) -> list[str]:
    if file.format != "pool":
        return [each.text for each in record.pool.hypotheses]
    if record.output is None:
        raise WumbrError(
            f'{record.where}: the record has no "output"; choose one with `wumbr rerank --output`'
        )
    check_length(len(record.output), record.where)
    return [record.output]


def _not_chosen(file: Input) -> WumbrError:
    kinds = {"nbest": "is an n-best list", "fairseq": "is a fairseq log with n-best lists"}
    return WumbrError(
        f"{file.name} {kinds.get(file.format, 'has several texts for a source')}; choose one "
        "output for each source with `wumbr rerank`, and give its text or its --output"
    )


def _in_order_of(system: SystemOutput, file: Input, part: Callable[[Record], Part]) -> list[Part]:
    """A part of each record of `file`, in the order of the outputs of `system`."""
    parts, ids, firsts = [], [], []
    for record in _records(file):
        parts.append(part(record))
        ids.append(record.original_id)
        firsts.append(record.pool.hypotheses[0].text)
    return [parts[i] for i in _positions(file.name, _complete(ids), firsts, system)]


def _positions(
    name: str, ids: Sequence[str] | None, texts: Sequence[str], system: SystemOutput
) -> Sequence[int]:
    """Where a file has each sentence of `system`: by id if both have ids, or else by position."""
    if ids is None or system.ids is None:
        size = min(len(texts), len(system.outputs))
        if any(map(str.strip, texts[size:])) or not (
            size == len(system.outputs) or _ends_empty(system, size)
        ):
            check_aligned(name, len(texts), system)
        return range(size)
    positions = {each: position for position, each in enumerate(ids)}
    if odd := positions.keys() ^ set(system.ids):
        has, lacks = (name, system.name) if min(odd) in positions else (system.name, name)
        raise WumbrError(
            f"the id {min(odd)} is in {has}, but not in {lacks}; all files need the same ids"
        )
    if not len(positions) == len(ids) == len(system.ids):
        raise WumbrError(f"an id appears twice in {name} or {system.name}; give each once")
    return [positions[each] for each in system.ids]


def _complete(values: list[str | None]) -> list[str] | None:
    return None if None in values else cast(list[str], values)


def _summarise(record: Record, output: str) -> RecordSummary:
    hypotheses = record.pool.hypotheses
    return RecordSummary(
        record.where,
        output,
        record.pool.source,
        record.signature,
        record.confidence,
        record.abstained,
        mean_logprob(record.pool, output),
        {member: own[0].text for member, own in by_member(hypotheses).items()},
        record.checkpoints,
        record.skipped,
    )
