"""The files that `wumbr evaluate` and `wumbr abstain` score, read as their flags say."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import replace

from fairseq_wumbr.cli.command_line import command_words
from fairseq_wumbr.cli.layout_flags import read_options
from fairseq_wumbr.core.errors import spelled
from fairseq_wumbr.evaluation.options import MetricOptions
from fairseq_wumbr.evaluation.systems import SystemOutput, aligned, references_of, system_of
from fairseq_wumbr.formats.advice import advising
from fairseq_wumbr.formats.guess import Wanted
from fairseq_wumbr.formats.inputs import refuse_reading_stdin_twice
from fairseq_wumbr.formats.leftovers import SAMPLE, find_unseen_words
from fairseq_wumbr.formats.read_options import REFERENCE_FLAGS, ReadOptions
from fairseq_wumbr.formats.reader import Input

logger = logging.getLogger(__name__)

_SYSTEM_FLAGS = {
    name: spelled(name)
    for name in ("format", "text_field", "id_field", "source_field", "records_field", "separator")
}
# So many lines that end in " ." show tokenised text, as sacreBLEU has it.
_TOKENISED_LINES = 100


def scored_layout(args: argparse.Namespace) -> ReadOptions:
    """Only texts are scored, so any base will do for the scores of a log."""
    return replace(read_options(args), log_base="2")


def read_systems(args: argparse.Namespace) -> list[SystemOutput]:
    refuse_reading_stdin_twice([*args.files, *args.reference, args.source])
    with advising(command_words(args), _SYSTEM_FLAGS):
        return aligned([system_of(Input.open(path, scored_layout(args))) for path in args.files])


def read_references(args: argparse.Namespace, system: SystemOutput) -> list[list[str]]:
    """Each item is a whole translation of the data set."""
    layout = ReadOptions(
        format=args.reference_format,
        text_field=args.reference_field,
        id_field=args.reference_id_field,
        separator=args.reference_separator,
        log_base="2",
        keep_skipped=getattr(args, "keep_skipped", False),
        for_references=True,
    )
    wanted = Wanted("reference", verbatim=getattr(args, "format", None) == "text")
    references = []
    with advising(command_words(args), REFERENCE_FLAGS):
        for path in args.reference:
            references += references_of(Input.open(path, layout, wanted), system)
    return references


def warn_of_tokens(
    systems: Sequence[SystemOutput], references: Sequence[Sequence[str]], options: MetricOptions
) -> None:
    """Of text that BLEU's tokenizer does not suit. Any one file may be the odd one."""
    outputs = [(system.name, system.outputs) for system in systems]
    for name, texts in [*outputs, *(("--reference", each) for each in references)]:
        if message := find_unseen_words(texts[:SAMPLE], options.tokenize):
            logger.warning("%s: %s", name, message)
            break
    for name, texts in outputs:
        count = sum(text.endswith(" .") for text in texts)
        if count >= _TOKENISED_LINES and options.tokenize != "none":
            logger.warning(
                "%s: %d lines end in a period after a space; detokenise the text for a BLEU that "
                "others can compare with, or give --tokenize none to score its tokens",
                name,
                count,
            )
