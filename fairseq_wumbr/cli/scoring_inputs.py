"""Reads the files that `wumbr evaluate`, `abstain` and `tune` score, as their flags say.

Those are outputs, references and sources, and the files of `--scores`, `--spans` and `--documents`,
whose lines are matched with the hypotheses.
"""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fairseq_wumbr.cli.flags import read_options
from fairseq_wumbr.core.alignment import Lines, check_lengths_in_step, check_references
from fairseq_wumbr.core.consistency import order_of_systems, system_names
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool, by_member
from fairseq_wumbr.evaluation.given_scores import (
    GivenScores,
    check_direction,
    check_order,
)
from fairseq_wumbr.evaluation.metrics import Floats
from fairseq_wumbr.evaluation.systems import (
    SystemOutput,
    aligned,
    check_aligned,
    check_sources,
    read_sources,
    references_of,
    system_of,
)
from fairseq_wumbr.formats.inputs import refuse_reading_stdin_twice
from fairseq_wumbr.formats.labels import lines_by_record, parse_score, parse_spans
from fairseq_wumbr.formats.lines import display_name, read_lines
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.reader import Input
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.formats.sentences import Sentence

logger = logging.getLogger(__name__)

# As in sacreBLEU, a file counts as tokenised if this many of its lines end in " .".
_TOKENISED_LINES = 100


def scored_layout(args: argparse.Namespace) -> ReadOptions:
    """How to read the outputs. Only texts are scored, so the base of a log's scores is moot."""
    return replace(read_options(args), log_base="2")


def read_systems(args: argparse.Namespace) -> list[SystemOutput]:
    refuse_reading_stdin_twice([*args.files, *args.reference, args.source])
    return aligned([system_of(Input.open(path, scored_layout(args))) for path in args.files])


def read_references(args: argparse.Namespace, system: SystemOutput) -> list[Lines]:
    """Each item is a whole translation of the data set.

    There are fewer references than outputs if `system` ends with spare empty lines.
    """
    layout = ReadOptions(
        format=args.reference_format,
        text_field=args.reference_field,
        id_field=args.reference_id_field,
        separator=args.reference_separator,
        log_base="2",
        keep_skipped=getattr(args, "keep_skipped", False),
        for_references=True,
        force=args.force,
        takes_any_text=getattr(args, "format", None) == "text",
    )
    references = []
    for path in args.reference:
        file = Input.open(path, layout)
        references += [Lines(file.name, texts) for texts in references_of(file, system)]
    size = min((len(each.texts) for each in references), default=0)
    for each in references:
        if any(map(str.strip, each.texts[size:])):
            check_aligned(min(references, key=lambda other: len(other.texts)).name, size, system)
    return [replace(each, texts=each.texts[:size]) for each in references]


def checked_sources(args: argparse.Namespace, systems: Sequence[SystemOutput]) -> list[str] | None:
    """The sources of `--source`, or else of the first system that has them."""
    sources = read_sources(args.source, systems, scored_layout(args))
    if sources is not None and not args.force:
        name = args.source or next(system.name for system in systems if system.sources)
        check_sources(systems, name, sources)
        if systems[0].sources is None:
            check_lengths_in_step(Lines(name, sources), Lines(systems[0].name, systems[0].outputs))
    return sources


def check_scored(
    args: argparse.Namespace,
    systems: Sequence[SystemOutput],
    references: Sequence[Lines],
    sources: Sequence[str] | None,
    metrics: Sequence[str],
) -> None:
    """Refuse references that do not belong to the outputs."""
    if args.force:
        return
    ignores_case = args.lowercase or set(metrics) <= {"ter", "labse", "diversity"}
    outputs = [Lines(system.name, system.outputs) for system in systems]
    for each in references:
        check_references(outputs, each, sources, ignores_case)


def warn_of_tokens(systems: Sequence[SystemOutput], tokenize: str | None) -> None:
    for system in systems:
        count = sum(text.endswith(" .") for text in system.outputs)
        if count >= _TOKENISED_LINES and tokenize != "none":
            logger.warning(
                "%s: %d lines end in a period after a space; detokenise the text for a BLEU that "
                "others can compare with, or give --tokenize none to score its tokens",
                system.name,
                count,
            )


def with_label_files(args: argparse.Namespace, sentences: Sequence[Sentence]) -> list[Sentence]:
    """For `wumbr tune`: the sentences, with `--scores` and `--spans` read into their records."""
    for flag, paths in (("--scores", args.scores), ("--spans", args.spans)):
        _check_one_for_each_file(flag, paths, args.files, args.force)
    files = [list(records) for records in zip(*(each.records for each in sentences), strict=True)]
    for number, path in enumerate(args.scores):
        files[number] = _with_scores(files[number], _read(path), path)
    for number, path in enumerate(args.spans):
        files[number] = _with_spans(files[number], _read(path), path)
    rows = zip(*files, strict=True)
    return [replace(each, records=row) for each, row in zip(sentences, rows, strict=True)]


def read_documents(args: argparse.Namespace, sentences: Sequence[Sentence]) -> list[Sentence]:
    """For `wumbr tune`: the sentences, with the names of `--documents` in their first records."""
    if args.documents is None:
        return list(sentences)
    names, file = (
        [line.strip() for line in _read(args.documents)],
        display_name(args.documents),
    )
    while names and not names[-1]:
        names.pop()
    if "" in names:
        raise WumbrError(f"{file}, line {names.index('') + 1}: the name is empty; add one")
    spare = sentences[len(names) :]
    if len(names) > len(sentences) or not all(each.records[0].is_blank_line for each in spare):
        raise WumbrError(
            f"{file} has {len(names):,} name(s), but there are {len(sentences):,} sources; give "
            "one line for each source"
        )
    names += names[-1:] * len(spare)
    return [
        replace(each, records=[replace(each.records[0], document=name), *each.records[1:]])
        for each, name in zip(sentences, names, strict=True)
    ]


def scores_of_outputs(args: argparse.Namespace, records: Sequence[Record]) -> Floats:
    """For `wumbr abstain`: the score of each output of a pool file, or NaN if it has none.

    `--scores` is one file for each member, or one file with a line for each output or hypothesis.
    """
    paths = _in_order_of_members(args.scores, records)
    if len(paths) > 1:
        files = _split_by_member(records, len(paths))
        files = [
            _with_scores(own, _read(path), path) for own, path in zip(files, paths, strict=True)
        ]
    elif paths:
        lines = _read(paths[0])
        files = [_with_scores(_as_scored_by(lines, paths[0], records), lines, paths[0])]
    else:
        files = [list(records)]

    translated = [position for position, each in enumerate(records) if not each.skipped]
    rows = [[own[position] for own in files] for position in translated]
    given = GivenScores.of(rows, list(map(display_name, paths)), args.lower_is_better)
    if not args.force:
        _check_against_pool(given, [records[position] for position in translated])
    by_text, scores = given.by_text(), np.full(len(records), np.nan)
    for sentence, position in enumerate(translated):
        scores[position] = by_text.get((sentence, records[position].output or ""), np.nan)
    return scores


def _read(path: str) -> list[str]:
    lines = list(read_lines(path))
    if len(lines) == 1 and "\r" in lines[0].strip():
        raise WumbrError(
            f"{display_name(path)} has lines that end in a bare carriage return; save it with "
            "\\n or \\r\\n"
        )
    return lines


def _with_scores(records: Sequence[Record], lines: Sequence[str], path: str) -> list[Record]:
    shared_out = lines_by_record(lines, display_name(path), records)
    return [
        replace(record, scores=tuple(parse_score(line, where) for line, where in own))
        for record, own in zip(records, shared_out, strict=True)
    ]


def _with_spans(records: Sequence[Record], lines: Sequence[str], path: str) -> list[Record]:
    shared_out = lines_by_record(lines, display_name(path), records)
    return [
        replace(record, labelled_spans=tuple(parse_spans(line, where) for line, where in own))
        for record, own in zip(records, shared_out, strict=True)
    ]


def _check_one_for_each_file(
    flag: str, paths: Sequence[str], files: Sequence[str], force: bool
) -> None:
    if paths and len(paths) != len(files):
        raise WumbrError(
            f"{flag} names {len(paths)} file(s), and there are {len(files)} of hypotheses; repeat "
            "the flag once for each, in their order"
        )
    order = order_of_systems(system_names(files), paths) if len(paths) > 1 else None
    for position, match in enumerate(order or ()):
        if match != position and not force:
            raise WumbrError(
                f"{flag} {paths[position]} would go with {files[position]}, but by its name "
                f"{paths[match]} does; give them in the order of the files, or give --force"
            )


def _in_order_of_members(paths: Sequence[str], records: Sequence[Record]) -> Sequence[str]:
    """A rule puts its systems in its own order, going by their names. Their scores follow."""
    names = next((each.rule.members for each in records if each.rule), ())
    order = order_of_systems(names, paths) if len(paths) > 1 else None
    return paths if order is None else [paths[position] for position in order]


def _split_by_member(records: Sequence[Record], count: int) -> list[list[Record]]:
    """The pool file as `count` files, with the hypotheses of one member each."""
    files: list[list[Record]] = [[] for _ in range(count)]
    for record in records:
        members = by_member(record.pool.hypotheses)
        if not record.skipped and list(members) != list(range(count)):
            raise WumbrError(
                f"{record.where}: there are {len(members)} member(s), but --scores names {count} "
                "files; give one for each member, or a single file for the outputs"
            )
        for member, own in enumerate(files):
            texts = [each.text for each in members.get(member, ())]
            own.append(record if record.skipped else _with_texts(record, texts))
    return files


def _as_scored_by(lines: Sequence[str], path: str, records: Sequence[Record]) -> Sequence[Record]:
    """The `records`, cut down to their outputs if there is one line for each of those."""
    written = max((number for number, line in enumerate(lines, 1) if line.strip()), default=0)
    hypotheses = sum(len(each.pool.hypotheses) for each in records if not each.skipped)
    if written <= len(records) <= len(lines):
        # Like references, these lines follow the ids, and include the skipped sources.
        return [
            replace(_with_texts(each, [each.output or ""]), line=0, skipped=False)
            for each in records
        ]
    if written <= hypotheses <= len(lines):
        return records
    raise WumbrError(
        f"{display_name(path)} has {len(lines):,} line(s), but {records[0].file} has "
        f"{len(records):,} outputs and {hypotheses:,} hypotheses; give one line for each of either"
    )


def _with_texts(record: Record, texts: Sequence[str]) -> Record:
    return replace(record, pool=Pool(record.pool.id, [Hypothesis(text) for text in texts]))


def _check_against_pool(given: GivenScores, records: Sequence[Record]) -> None:
    """Check the scores' order by the lengths and the expected utilities that the pool stores."""
    utilities = {
        (sentence, hypothesis.text): utility
        for sentence, record in enumerate(records)
        for hypothesis, utility in zip(record.pool.hypotheses, record.utilities or (), strict=False)
    }
    keys = zip(given.sentences.tolist(), given.texts, strict=True)
    agreement = np.array([utilities.get(key, np.nan) for key in keys])
    lengths = np.array([len(text) for text in given.texts], float)
    check_order(given, {"utility": agreement, "length": lengths})
    check_direction(given, agreement)
