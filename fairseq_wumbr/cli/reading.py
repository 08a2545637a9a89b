"""The sentences that the flags of `input_flags.py` name, checked as only a command checks them."""

import argparse
import logging
from collections.abc import Iterator
from dataclasses import fields, replace

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.core.subwords import find_subword_marker
from fairseq_wumbr.formats.combine import InputOptions, Sentence, read_sentences
from fairseq_wumbr.mbr.feature_names import is_computed
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.signature import build_signature
from fairseq_wumbr.utilities.catalogue import UTILITIES

logger = logging.getLogger(__name__)

# The fields of a signature that an expected utility depends on, beside the pool itself.
_EXPECTATION = ("estimator", "weighting", "weights", "comet")


def input_options(args: argparse.Namespace, named_scores: bool) -> InputOptions:
    flags = [field.name for field in fields(InputOptions) if field.name != "named_scores"]
    options = InputOptions(
        **{name: getattr(args, name) for name in flags}, named_scores=named_scores
    )
    for name in filter(is_computed, options.feature_files):
        raise WumbrError(f"--feature-file: {name} is a built-in feature; choose another name")
    return options


def checked_sentences(options: InputOptions, settings: Settings) -> Iterator[Sentence]:
    sentences = _checked(read_sentences(options), settings)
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


def _checked(sentences: Iterator[Sentence], settings: Settings) -> Iterator[Sentence]:
    marker, reads_source = None, bool(settings.source_readers)
    for sentence in sentences:
        pool, weights = sentence.pool, settings.member_weights
        if pool.id == 0 and weights:
            members = max(each.member for each in pool.references or pool.hypotheses) + 1
            if members != len(weights):
                raise WumbrError(
                    f"{sentence.where}: there are {members} member(s), but --member-weights gives "
                    f"{len(weights)}; give one weight for each"
                )
        # The ends of the lists stand for the rest, which would take as long to scan as to score.
        ends = [pool.hypotheses[0], pool.hypotheses[-1], *(pool.references or ())[:1]]
        texts = [each.text for each in ends]
        if reads_source:
            texts.append(pool.source or "")
        if marker is None and (marker := find_subword_marker(texts)):
            logger.warning(
                "%s: the text has the subword marker %s, so the utility compares pieces and not "
                "words; see --remove-bpe",
                sentence.where,
                marker,
            )
        yield sentence
