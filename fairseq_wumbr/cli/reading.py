"""The sentences that the flags of `input_flags.py` name, checked as only a command checks them."""

import argparse
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import chain
from typing import Any

from fairseq_wumbr.cli.command_line import command_words, refuse_empty_values
from fairseq_wumbr.cli.input_warnings import with_warnings
from fairseq_wumbr.cli.layout_flags import read_options
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.combine import Sentence
from fairseq_wumbr.formats.inputs import InputOptions
from fairseq_wumbr.mbr.feature_names import is_computed
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.stored_decision import stored_member_weights
from fairseq_wumbr.mbr.stored_values import without_stale_values


def input_options(
    args: argparse.Namespace, named_scores: bool, one_shard: bool = False
) -> InputOptions:
    refuse_empty_values(args)
    # Other files of hypotheses or of features would have to be cut into the same shard.
    one_shard = one_shard and len(args.files) == 1 and not args.feature_file
    others: dict[str, Any] = {
        "layout": replace(read_options(args), one_shard=one_shard),
        "named_scores": named_scores,
        "command": command_words(args),
    }
    values = {**vars(args), **others}
    options = InputOptions(**{field.name: values[field.name] for field in fields(InputOptions)})
    for name in filter(is_computed, options.feature_files):
        raise WumbrError(f"--feature-file: {name} is a built-in feature; choose another name")
    return options


def peek(sentences: Iterator[Sentence]) -> tuple[Sentence | None, Iterator[Sentence]]:
    """The first sentence that was translated, and all the sentences."""
    head = []
    for sentence in sentences:
        head.append(sentence)
        if not sentence.skipped:
            return sentence, chain(head, sentences)
    return None, iter(head)


def with_stored_weights(
    settings: Settings, first: Sentence | None, options: InputOptions
) -> Settings:
    """Members keep the weights that they were decoded with, unless a flag or a rule sets others."""
    rule = settings.fitted_rule
    is_set = settings.member_weights is not None or (rule is not None and not rule.built_in)
    if first is None or is_set or options.pseudo_references or not settings.reads_references:
        return settings
    weights = stored_member_weights(first.records)
    return replace(settings, member_weights=weights[: options.members]) if weights else settings


def checked_sentences(
    sentences: Iterator[Sentence], options: InputOptions, settings: Settings
) -> Iterator[Sentence]:
    """Those that are `skipped` too, which keep the rest aligned with references and output."""
    sentences = _with_weights_checked(sentences, settings)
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
