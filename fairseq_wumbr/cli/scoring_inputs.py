"""Reads the files that `wumbr evaluate`, `abstain` and `tune` score, as their flags say."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import replace

from fairseq_wumbr.cli.flags import (
    read_options,
)
from fairseq_wumbr.core.alignment import Lines, check_lengths_in_step, check_references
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
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.reader import Input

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
