"""The sentences that the flags of `input_flags.py` name, checked as only a command checks them."""

import argparse
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from fairseq_wumbr.cli.command_line import command_words, refuse_empty_values
from fairseq_wumbr.cli.input_warnings import with_warnings
from fairseq_wumbr.cli.layout_flags import read_options
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.formats.combine import Sentence, read_sentences
from fairseq_wumbr.formats.inputs import InputOptions
from fairseq_wumbr.mbr.feature_names import is_computed
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.signature import build_signature
from fairseq_wumbr.utilities.catalogue import UTILITIES

# The fields of a signature that an expected utility depends on, beside the pool itself.
_EXPECTATION = ("estimator", "weighting", "weights", "comet")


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
    return (without_stale_features(each, settings) for each in sentences)


def without_stale_features(sentence: Sentence, settings: Settings) -> Sentence:
    """A stored expected utility holds only for the pool and the settings that gave it."""
    pool = sentence.pool
    if not any(name in UTILITIES for each in pool.hypotheses for name in each.features):
        return sentence
    stored = parse_signature(sentence.records[0].signature or "")
    current = parse_signature(build_signature(settings, members=0, samples=0))
    # Without COMET among the settings nothing reads its values, and no signature would say whose.
    same_settings = all(stored.get(key) == current.get(key) for key in _EXPECTATION)
    before = sentence.records[0].pool
    same_pool = (
        tuple(pool.hypotheses) == tuple(before.hypotheses)
        and tuple(pool.references or ()) == tuple(before.references or ())
        and pool.source == before.source
    )
    if same_settings and same_pool:
        return sentence
    hypotheses = [
        replace(each, features={k: v for k, v in each.features.items() if k not in UTILITIES})
        for each in pool.hypotheses
    ]
    return replace(sentence, pool=replace(pool, hypotheses=hypotheses))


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
