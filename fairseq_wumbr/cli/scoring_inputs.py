"""The files that `wumbr evaluate` and `wumbr abstain` score, read as their flags say."""

import argparse
import logging
from collections.abc import Sequence

from fairseq_wumbr.cli.command_line import command_words
from fairseq_wumbr.cli.layout_flags import read_options
from fairseq_wumbr.core.errors import spelled
from fairseq_wumbr.evaluation.options import MetricOptions
from fairseq_wumbr.evaluation.systems import SystemOutput, aligned, references_of, system_of
from fairseq_wumbr.formats.advice import advising
from fairseq_wumbr.formats.guess import Wanted
from fairseq_wumbr.formats.inputs import refuse_reading_stdin_twice
from fairseq_wumbr.formats.leftovers import SCRIPT_SAMPLE, find_unseen_words
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.reader import Input

logger = logging.getLogger(__name__)

_SYSTEM_FLAGS = {
    name: spelled(name)
    for name in ("text_field", "id_field", "source_field", "records_field", "separator")
}
_REFERENCE_FLAGS = {
    "text_field": "--reference-field",
    "id_field": "--reference-id-field",
    "separator": "--reference-separator",
}


def read_systems(args: argparse.Namespace) -> list[SystemOutput]:
    refuse_reading_stdin_twice([*args.files, *args.reference, args.source])
    with advising(command_words(args), _SYSTEM_FLAGS):
        return aligned([system_of(Input.open(path, read_options(args))) for path in args.files])


def read_references(args: argparse.Namespace, system: SystemOutput) -> list[list[str]]:
    """Each item is a whole translation of the data set."""
    layout = ReadOptions(
        text_field=args.reference_field,
        id_field=args.reference_id_field,
        separator=args.reference_separator,
    )
    wanted = Wanted("reference", verbatim=getattr(args, "format", None) == "text")
    references = []
    with advising(command_words(args), _REFERENCE_FLAGS):
        for path in args.reference:
            references += references_of(Input.open(path, layout, wanted), system)
    return references


def warn_of_script(
    system: SystemOutput, references: Sequence[Sequence[str]], options: MetricOptions
) -> None:
    """Either side may be the one that nobody segmented into words."""
    for name, texts in [(system.name, system.outputs), *(("--reference", r) for r in references)]:
        if message := find_unseen_words(texts[:SCRIPT_SAMPLE], options.tokenize):
            logger.warning("%s: %s", name, message)
            return
