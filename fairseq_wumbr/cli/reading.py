"""The sentences that the flags of `input_flags.py` name, checked as only a command checks them."""

import argparse
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from fairseq_wumbr.cli.command_line import command_words, refuse_empty_values
from fairseq_wumbr.cli.input_warnings import with_warnings
from fairseq_wumbr.cli.layout_flags import read_options
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.combine import Sentence, read_sentences
from fairseq_wumbr.formats.inputs import InputOptions
from fairseq_wumbr.mbr.feature_names import is_computed
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.stored_values import without_stale_values


def input_options(args: argparse.Namespace, named_scores: bool) -> InputOptions:
    refuse_empty_values(args)
    others: dict[str, Any] = {
        "layout": read_options(args),
        "named_scores": named_scores,
        "command": command_words(args),
    }
    values = {**vars(args), **others}
    options = InputOptions(**{field.name: values[field.name] for field in fields(InputOptions)})
    for name in filter(is_computed, options.feature_files):
        raise WumbrError(f"--feature-file: {name} is a built-in feature; choose another name")
    return options


def checked_sentences(options: InputOptions, settings: Settings) -> Iterator[Sentence]:
    """Those that are `skipped` too, which keep the rest aligned with references and output."""
    sentences = _with_weights_checked(read_sentences(options), settings)
    sentences = with_warnings(sentences, options, settings)
    return without_stale_values(sentences, settings)


def _with_weights_checked(sentences: Iterator[Sentence], settings: Settings) -> Iterator[Sentence]:
    weights = settings.member_weights
    for sentence in sentences:
        if weights and not sentence.skipped:
            pool = sentence.pool
            members = max(each.member for each in pool.references or pool.hypotheses) + 1
            if members != len(weights):
                raise WumbrError(
                    f"{sentence.where}: there are {members} member(s), but --member-weights gives "
                    f"{len(weights)}; give one weight for each"
                )
            weights = None  # a later pool may lack a member
        yield sentence
