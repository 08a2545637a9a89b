"""The sentences that the flags of `input_flags.py` name, checked as only a command checks them."""

import argparse
import os
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import chain
from typing import Any

from fairseq_wumbr.cli.command_line import refuse_empty_values
from fairseq_wumbr.cli.layout_flags import read_options
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.matching import order_of_systems, system_names
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.core.scripts import script_of
from fairseq_wumbr.formats.combine import Sentence
from fairseq_wumbr.formats.inputs import InputOptions
from fairseq_wumbr.formats.record import warn_of_skipped
from fairseq_wumbr.mbr.feature_names import is_computed
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.stored_decision import stored_member_weights, without_stale_values

# The start of a job shows what its text is like: so many sentences, or so many characters.
HEAD_SENTENCES, HEAD_CHARACTERS = 1000, 2_000_000


def input_options(
    args: argparse.Namespace, named_scores: bool, one_shard: bool = False
) -> InputOptions:
    refuse_empty_values(args)
    # Other files of hypotheses or of features would have to be cut into the same shard.
    one_shard = one_shard and len(args.files) == 1 and not args.feature_file
    others: dict[str, Any] = {
        "layout": replace(read_options(args), one_shard=one_shard),
        "named_scores": named_scores,
    }
    values = {**vars(args), **others}
    options = InputOptions(**{field.name: values[field.name] for field in fields(InputOptions)})
    for name in filter(is_computed, options.feature_files):
        raise WumbrError(f"--feature-file: {name} is a built-in feature; choose another name")
    return options


def in_order_of_rule(options: InputOptions, rule: Rule) -> InputOptions | None:
    """With the files in the order of the rule's members. None if their names do not tell it."""
    order = order_of_systems(rule.members, options.files)
    # The name of a pipe tells only its place in the command.
    if order is None or not all(map(os.path.isfile, options.files)):
        return None

    def ordered(paths: Sequence[str]) -> list[str]:
        return [paths[place] for place in order] if len(paths) == len(order) else list(paths)

    features = options.feature_files.items()
    return replace(
        options,
        files=ordered(options.files),
        pseudo_references=ordered(options.pseudo_references),
        feature_file=[f"{name}={path}" for name, paths in features for path in ordered(paths)],
    )


def unknown_systems(options: InputOptions, rule: Rule) -> WumbrError:
    given = system_names(options.files) if len(options.files) > 1 else options.files
    return WumbrError(
        f"{rule.origin} has a weight for each of the systems {', '.join(rule.members)}, but the "
        f"files' names give {', '.join(given)}; name the files as those of the dev set were, or "
        "give them in that order with --force"
    )


def read_head(
    sentences: Iterator[Sentence], options: InputOptions
) -> tuple[list[Sentence], Iterator[Sentence]]:
    """The first sentences that were translated, and all the sentences."""
    read, head, characters = [], [], 0
    most = 1 if options.is_live else HEAD_SENTENCES
    for sentence in sentences:
        read.append(sentence)
        if not sentence.skipped:
            head.append(sentence)
            every = (*sentence.pool.hypotheses, *(sentence.pool.references or ()))
            characters += sum(len(each.text) + 100 for each in every)
            if len(head) == most or characters > HEAD_CHARACTERS:
                break
    return head, chain(read, sentences)


def settings_for(settings: Settings, head: Sequence[Sentence], options: InputOptions) -> Settings:
    """With the script of the job's text, and the weights that its members were decoded with."""
    if not head:
        return settings
    lists = [sentence.pool.hypotheses for sentence in head]
    script = script_of(each.text for own in lists for each in (own[0], own[-1]))
    settings = replace(settings, script=script)
    _check_log_base(settings, head[0])
    rule = settings.fitted_rule
    is_set = settings.member_weights is not None or (rule is not None and not rule.built_in)
    if is_set or options.pseudo_references or not settings.reads_references:
        return settings
    weights = stored_member_weights(head[0].records)
    return replace(settings, member_weights=weights[: options.members]) if weights else settings


def checked_sentences(sentences: Iterator[Sentence], settings: Settings) -> Iterator[Sentence]:
    """Those that are `skipped` too, which keep the rest aligned with references and output."""
    sentences = with_skips_counted(_with_weights_checked(sentences, settings))
    return without_stale_values(sentences, settings)


def with_skips_counted(sentences: Iterator[Sentence]) -> Iterator[Sentence]:
    skipped = []
    for sentence in sentences:
        if sentence.skipped:
            skipped.append(sentence.where)
        yield sentence
    warn_of_skipped(skipped, "each gets an empty line, and takes no part in the rest")


def _check_log_base(settings: Settings, first: Sentence) -> None:
    if settings.weighting == "model" or settings.feature_names:
        for record in first.records:
            if record.lacks_log_base:
                raise WumbrError(
                    f"{record.file} has no D- lines and none of fairseq's messages, so the base of "
                    "its scores is not known; give --log-base e for fairseq 0.9 or older, or else "
                    "--log-base 2"
                )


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
