"""What a pool file remembers: the settings that decided each record, and the decision itself."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fairseq_wumbr.core.decision import Confidence, Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Pool
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.mbr.builtin_rule import BUILT_IN_RULE
from fairseq_wumbr.mbr.estimate import Estimate
from fairseq_wumbr.mbr.expectation import expectations
from fairseq_wumbr.mbr.features import stored_names
from fairseq_wumbr.mbr.reranker import rule_scores
from fairseq_wumbr.mbr.settings import OPTIONS, Settings, rule_functions
from fairseq_wumbr.mbr.word_confidence import word_confidence
from fairseq_wumbr.utilities.building import build_utility
from fairseq_wumbr.utilities.catalogue import UTILITY_OPTIONS, entry_of
from fairseq_wumbr.utilities.names import parse_utility
from fairseq_wumbr.utilities.protocol import Utility

ANOTHER_DECISION = "give --rule or --utility to decide again"


def stored_flags(record: Record) -> dict[str, str]:
    """The settings of plain MBR in the record's signature, as `Settings.from_flags` takes them."""
    fields = parse_signature(record.signature or "")
    flags = {}
    for name in ("utility", "estimator", "weighting", "approximate", *UTILITY_OPTIONS):
        key = OPTIONS[name].signature_key or name
        if key in fields:
            flags[name] = fields[key]
    if flags.get("tokenize") == "13a":
        del flags["tokenize"]  # it may have been nobody's choice, so the script decides again
    if not _is_built_in(flags.get("utility", "none")):
        raise _needs_function(record, flags["utility"])
    return flags


def stored_rule(record: Record) -> Rule | None:
    """The rule that decided the record, or the built-in one for its own search left undecided."""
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
        pool.references and {"logprob", "score"} <= set(stored_names(pool.hypotheses))
        for pool in pools
    )


def stored_member_weights(records: Sequence[Record]) -> tuple[float, ...] | None:
    """The members' weights in these files, side by side. None if they are all equal."""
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
            # Each file keeps the part that it has with equal weights.
            weights += [share * members for share in shares[:members]]
    return tuple(weights) if len(set(weights)) > 1 else None


def stored_decision(record: Record, pool: Pool, *, explained: bool) -> Decision:
    """The decision as it was made, with no utility computed. `pool` has the record's hypotheses.

    Numbers that another tool's record lacks are NaN. If the decision is to be `explained`, it gains
    the confidence of its words and, under a cheap utility, each member's support.
    """
    if record.output is None:
        raise WumbrError(f'{record.where}: the record has no "output"; {ANOTHER_DECISION}')
    settings = _weighing(record.signature or "")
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
    ranking = candidates.ranking(np.array(totals or utilities, float)[first_copies])
    rivals = [place for place in ranking if place != first_copies[winner]]

    decision = Decision(
        pool,
        utilities,
        (first_copies[winner], *rivals),
        record.confidence or Confidence(math.nan, math.nan),
        estimate.comparisons if _compared_all_pairs(record.signature or "") else 0,
        totals,
        record.features,
        record.words,
        rule=record.rule,
    )
    if not explained:
        return decision
    support = {}
    if len(estimate.weights) > 1 and (utility := _cheap_utility(record.signature or "")):
        (expected,) = expectations(utility, [estimate])
        support = dict(zip(estimate.references.members, expected[winner].tolist(), strict=True))
    return replace(decision, words=word_confidence(record.output, estimate), support=support)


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


@lru_cache(maxsize=256)
def _weighing(signature: str) -> Settings:
    """Just the settings that say how the references were weighed."""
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
    if settings.costly_names:
        return None
    return build_utility(settings.terms, settings.build_options(), "the stored utility")
