"""Reads back what a pool file remembers, so that a later command need not compute it again.

That is three things: the settings that decided each record, the decision itself, and the values of
utilities and scorers, as far as they still hold under the new command's settings.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from fairseq_wumbr.core.decision import Confidence, Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Pool
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.core.signature import describe, parse_signature
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.formats.sentences import Sentence
from fairseq_wumbr.mbr.builtin_rule import BUILT_IN_RULE
from fairseq_wumbr.mbr.error_spans import words_and_spans
from fairseq_wumbr.mbr.expected_utility import Estimate, expectations_by_member, rank_candidates
from fairseq_wumbr.mbr.feature_catalogue import SEARCH_FEATURES
from fairseq_wumbr.mbr.features import stored_names
from fairseq_wumbr.mbr.reranker import member_support, rule_scores
from fairseq_wumbr.mbr.rule_settings import rule_functions
from fairseq_wumbr.mbr.settings import MBR_OPTIONS, OPTIONS, Settings
from fairseq_wumbr.mbr.signature import SIGNATURE_KEYS, build_signature
from fairseq_wumbr.utilities.building import build_utility
from fairseq_wumbr.utilities.catalogue import Entry, entry_of, options_read_by, parse_utility
from fairseq_wumbr.utilities.protocol import Utility

logger = logging.getLogger(__name__)

ANOTHER_DECISION = "give --rule or --utility to decide again"


# The settings that decided a record.


def stored_flags(record: Record) -> dict[str, Any]:
    """The settings of plain MBR in the record's signature, as `Settings.from_flags` takes them."""
    fields = parse_signature(record.signature or "")
    flags: dict[str, Any] = {}
    for name, key in SIGNATURE_KEYS.items():
        # `stored_rule` and `stored_member_weights` restore these two.
        if key in fields and name not in ("rule", "member_weights"):
            flags[name] = fields[key] == "True" if OPTIONS[name].switch else fields[key]
    if flags.get("tokenize") == "13a":
        # That may be the default and not the user's choice, so the script decides again.
        del flags["tokenize"]
    if not _is_built_in(flags.get("utility", "none")):
        raise _needs_function(record, flags["utility"])
    return flags


def stored_rule(record: Record) -> Rule | None:
    """The rule that decided the record. An undecided one gets the built-in rule, if that suits."""
    fields, rule = parse_signature(record.signature or ""), record.rule
    if rule is None and "rule" in fields:
        raise WumbrError(
            f"{record.where}: a rule decided this, and the file does not hold it; "
            f"{ANOTHER_DECISION}"
        )
    if rule is None:
        is_undecided = record.output is None and "utility" not in fields
        suits = suits_built_in_rule([record.pool], fields.get("search"))
        return BUILT_IN_RULE if is_undecided and suits else None
    for name in rule_functions(rule):
        raise _needs_function(record, name)
    return rule


def suits_built_in_rule(pools: Sequence[Pool], search: str | None) -> bool:
    """Whether these are beam lists with the model's scores, and with samples as references."""
    return search == "beam" and all(
        pool.references and set(SEARCH_FEATURES) <= set(stored_names(pool.hypotheses))
        for pool in pools
    )


def stored_member_weights(records: Sequence[Record]) -> tuple[float, ...] | None:
    """The weights of all members, from one record of each input file. None if they are equal."""
    weights: list[float] = []
    for record in records:
        pool = record.pool
        members = max(each.member for each in pool.references or pool.hypotheses) + 1
        shares = _shares(record.signature or "")
        if len(shares) < members:
            weights += [1.0] * members
        elif len(records) == 1:
            weights += shares
        else:
            # A file's weights add up to its number of members, as they would if they were equal.
            weights += [share * members for share in shares[:members]]
    return tuple(weights) if len(set(weights)) > 1 else None


def _needs_function(record: Record, name: str) -> WumbrError:
    return WumbrError(
        f"{record.where}: this was decided with {name}, and a pool file may not import code; "
        f"{ANOTHER_DECISION}"
    )


def _is_built_in(utility: str) -> bool:
    try:
        return all(entry_of(term.name) for term in parse_utility(utility, "utility"))
    except WumbrError:
        return False


def _shares(signature: str) -> list[float]:
    try:
        return [float(each) for each in parse_signature(signature)["weights"].split(",")]
    except (KeyError, ValueError):
        return []


# The decision itself.


def stored_decision(
    record: Record, pool: Pool, *, explained: bool, span_threshold: float | None = None
) -> Decision:
    """The decision as it was made, with no utility computed. `pool` has the record's hypotheses.

    Numbers that another tool's record lacks are NaN. If the decision is to be `explained`, it gains
    its words and error spans and, under a cheap utility, each member's support.
    """
    if record.output is None:
        raise WumbrError(f'{record.where}: the record has no "output"; {ANOTHER_DECISION}')
    settings = _reference_settings(record.signature or "")
    estimate = Estimate(pool, settings)
    candidates = estimate.candidates
    if record.output not in candidates.texts:
        raise WumbrError(
            f'{record.where}: the "output" is none of the hypotheses; {ANOTHER_DECISION}'
        )
    winner, first_copies = candidates.texts.index(record.output), candidates.first_copies()

    utilities = record.utilities or (math.nan,) * len(pool.hypotheses)
    totals = None
    if record.rule is not None:
        table = {name: np.array(values) for name, values in record.features.items()}
        totals = tuple(rule_scores(record.rule, table, pool).tolist())
    ranking = rank_candidates(candidates, np.array(totals or utilities, float)[first_copies])
    rivals = [place for place in ranking if place != first_copies[winner]]

    decision = Decision(
        pool,
        utilities,
        (first_copies[winner], *rivals),
        record.confidence or Confidence(math.nan, math.nan),
        estimate.pair_count if _compared_all_pairs(record.signature or "") else 0,
        totals,
        record.features,
        record.words,
        rule=record.rule,
        spans=record.spans,
    )
    if not explained:
        return decision
    support = {}
    if len(estimate.member_weights) > 1 and (utility := _cheap_utility(record.signature or "")):
        (by_member,) = expectations_by_member(utility, [estimate])
        support = member_support(estimate, by_member, winner)
    words, spans = words_and_spans(record.output, estimate, span_threshold, record.rule)
    return replace(decision, words=words, spans=spans, support=support)


@lru_cache(maxsize=256)
def _reference_settings(signature: str) -> Settings:
    """Of a signature's settings, only those that say how the references were weighed."""
    fields = parse_signature(signature)
    return Settings(
        estimator=fields.get("estimator", Settings.estimator),
        weighting=fields.get("weighting", Settings.weighting),
        member_weights=_shares(signature) or None,
    )


@lru_cache(maxsize=256)
def _compared_all_pairs(signature: str) -> bool:
    fields = parse_signature(signature)
    utility = fields.get("utility", "none")
    entry = entry_of(utility)
    return utility != "none" and not (entry and entry.scorer) and "approximate" not in fields


@lru_cache(maxsize=256)
def _cheap_utility(signature: str) -> Utility | None:
    """The signature's utility, unless it needs a neural model or the user's code."""
    fields = parse_signature(signature)
    name = fields.get("utility", "none")
    if name == "none" or not _is_built_in(name):
        return None
    settings = Settings(name, tokenize=fields.get("tok", "zh" if "asian" in fields else None))
    if settings.neural_names:
        return None
    return build_utility(settings.terms, settings.build_options(), "the stored utility")


# The stored values of utilities and scorers.

# The fields of a signature that an expected utility depends on, beside the utility's own options.
# A stored value is always exact and of a single utility, so three options cannot change it.
_EXPECTATION_KEYS = [
    key
    for name, key in SIGNATURE_KEYS.items()
    if name in MBR_OPTIONS and name not in ("utility", "approximate", "rule")
]


def without_stale_values(sentences: Iterator[Sentence], settings: Settings) -> Iterator[Sentence]:
    """Drop each stored value whose texts or settings have changed since it was computed.

    The values of a model that `settings` does not use are dropped too, because the new signature
    could not say which model they came from.
    """
    current = parse_signature(build_signature(settings, members=0, samples=0))
    unreported = set(settings.neural_names)
    for sentence in sentences:
        pool = sentence.pool
        stale = set()
        for name in {name for each in pool.hypotheses for name in each.features}:
            entry = entry_of(name)
            if entry is None or not (change := _change(name, entry, sentence, current)):
                continue
            stale.add(name)
            if name in unreported:
                unreported.remove(name)
                logger.info(
                    "%s: computing the stored %s again, since %s", sentence.where, name, change
                )
        if stale:
            hypotheses = [
                replace(each, features={k: v for k, v in each.features.items() if k not in stale})
                for each in pool.hypotheses
            ]
            sentence = replace(sentence, pool=replace(pool, hypotheses=hypotheses))
        yield sentence


def _change(name: str, entry: Entry, sentence: Sentence, current: dict[str, str]) -> str | None:
    """What has changed since the values were stored, if anything has."""
    pool, records = sentence.pool, sentence.records
    keys = [SIGNATURE_KEYS[option] for option in options_read_by(name) if option in SIGNATURE_KEYS]
    for record in records:
        stored = parse_signature(record.signature or "")
        for key in keys if entry.scorer else [*keys, *_EXPECTATION_KEYS]:
            if stored.get(key) != current.get(key):
                return describe({key: (stored.get(key), current.get(key))})
        if record.is_cleaned:
            return "subword marks or special tokens were taken out of the text"
        if pool.source != record.pool.source:
            return "the source has changed"
    if entry.scorer:
        # A score does not depend on the other hypotheses, so it holds when pools are cut or joined.
        before = {
            (each.text, each.features.get(name)) for r in records for each in r.pool.hypotheses
        }
        same = all((each.text, each.features.get(name)) in before for each in pool.hypotheses)
    else:
        first = records[0].pool
        same = tuple(pool.hypotheses) == tuple(first.hypotheses)
        same = same and tuple(pool.references or ()) == tuple(first.references or ())
    return None if same else "the pool has changed"
