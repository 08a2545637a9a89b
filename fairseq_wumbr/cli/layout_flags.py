"""The flags that say how another tool laid out its output. See docs/other-tools.md."""

import argparse
from collections.abc import Callable
from dataclasses import fields

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.formats.read_options import ReadOptions

FORMATS = ("pool", "fairseq", "nbest", "text", "columns", "json")
_REFERENCE_FLAG_NEEDS = {
    "reference_format": "reference",
    "reference_field": "reference",
    "reference_id_field": "reference_field",
    "reference_separator": "reference_field",
}


def add_layout_arguments(parser: argparse.ArgumentParser, scores: bool = True) -> None:
    """Without `scores`, for a command that reads only one text for each source."""
    add = parser.add_argument_group(
        "other tools' output",
        "A FIELD is a column's number or name, or a JSON path such as choices[].message.content.",
    ).add_argument
    add(
        "--format",
        choices=FORMATS,
        help="the format of each FILE (default: told from its content); text takes every line as "
        "it stands",
    )
    add("--text-field", metavar="FIELD", help="the text; 2: is column 2 and all after it")
    add("--id-field", metavar="FIELD", help="the source's id, by which files are matched")
    add("--source-field", metavar="FIELD", help="the source text")
    add(
        "--records-field",
        metavar="PATH",
        help="the JSON list of records, or the object that holds them by id; . is the top",
    )
    add(
        "--separator",
        metavar="TEXT",
        help="between columns: tab, space, or the text itself, such as , (default: tab or |||)",
    )
    add(
        "--keep-skipped",
        action="store_true",
        help="take an input that fairseq skipped, or a request that failed, as an empty line",
    )
    if not scores:
        return
    add("--score-field", metavar="FIELD", help="the model score")
    add("--logprob-field", metavar="FIELD", help="the natural log of the sequence's probability")
    add(
        "--better-scores",
        choices=("higher", "lower"),
        help="lower if the scores are costs, as Sockeye's and Nematus's are",
    )
    add("--ranked-ids", action="store_true", help="ids end in a rank, as Kaldi's utt7-2 does")
    add(
        "--log-base",
        choices=("2", "e"),
        help="of a fairseq log's scores (default: told from its messages; e up to fairseq 0.9)",
    )


def add_reference_layout_arguments(add: Callable[..., object]) -> None:
    """`add` is `add_argument` of the group that has `--reference`."""
    add(
        "--reference-format",
        choices=FORMATS,
        help="their format (default: told from the content); text takes every line as it stands",
    )
    add(
        "--reference-field",
        metavar="FIELD",
        help="the column or JSON path that holds the references; A,B names several",
    )
    add("--reference-id-field", metavar="FIELD", help="their id, by which files are matched")
    add("--reference-separator", metavar="TEXT", help="between their columns (default: tab or |||)")


def add_force_argument(add: Callable[..., object]) -> None:
    add(
        "--force",
        action="store_true",
        help="go on with files that seem not to belong together, or to be out of step",
    )


def check_reference_layout(args: argparse.Namespace) -> None:
    for name, needed in _REFERENCE_FLAG_NEEDS.items():
        if getattr(args, name) and not getattr(args, needed):
            raise WumbrError(f"{spelled(name)} needs {spelled(needed)}; add it, or drop the flag")


def read_options(args: argparse.Namespace) -> ReadOptions:
    names = [field.name for field in fields(ReadOptions)]
    return ReadOptions(**{name: getattr(args, name) for name in names if hasattr(args, name)})
