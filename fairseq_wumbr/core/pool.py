"""The hypotheses of one source sentence, and how large a pool may be."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fairseq_wumbr.core.errors import WumbrError

# Together these limits keep the memory of a lexical utility, such as BLEU, within 2 GB.
MAX_HYPOTHESES = 10_000
MAX_MEMBERS = 1_024
MAX_TEXT_CHARACTERS = 20_000
MAX_POOL_CHARACTERS = 5_000_000


@dataclass(frozen=True, slots=True)
class Hypothesis:
    """One translation.

    `member` numbers the search that produced it. `logprob` is the natural log of the whole
    sequence's probability. `score` is what the search ranked by, usually `logprob` normalised
    by length. `features` holds any other named numbers, which a rule may weigh.
    """

    text: str
    member: int = 0
    logprob: float | None = None
    score: float | None = None
    features: Mapping[str, float] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, slots=True)
class Pool:
    """A multiset of hypotheses. They are their own references unless `references` is given."""

    id: int
    hypotheses: Sequence[Hypothesis]
    source: str | None = None
    references: Sequence[Hypothesis] | None = None


@dataclass(frozen=True, slots=True)
class CheckpointId:
    """Identifies a checkpoint that made a pool, so that a rule or threshold can notice others.

    `fingerprint` comes from the weights, so a copy under another `name` compares equal.
    """

    name: str = field(compare=False)
    fingerprint: str


def by_member(hypotheses: Sequence[Hypothesis]) -> dict[int, list[Hypothesis]]:
    """Group hypotheses by member, in order of member number. Each group keeps its order."""
    groups: dict[int, list[Hypothesis]] = {}
    for hypothesis in hypotheses:
        groups.setdefault(hypothesis.member, []).append(hypothesis)
    return dict(sorted(groups.items()))


def is_blank(source: str | None, output: str) -> bool:
    """Whether both the source and the output are empty. Such a line tells nothing about a model."""
    return source is not None and not (source + output).strip()


def may_win(pool: Pool, text: str) -> bool:
    """Whether a rule may choose `text`. An empty text may win only if half the pool is empty."""
    if text.strip():
        return True
    return 2 * sum(not each.text.strip() for each in pool.hypotheses) >= len(pool.hypotheses)


def mean_logprob(pool: Pool, text: str) -> float | None:
    """The mean log-probability of the copies of `text` in a pool, or None if none has one.

    Copies differ because each member scores the text under its own weights.
    """
    values = [h.logprob for h in pool.hypotheses if h.text == text and h.logprob is not None]
    if not values:
        return None
    try:
        return math.fsum(values) / len(values)
    except OverflowError:
        # Slow, but exact. Imported here because it would add to every command's start-up time.
        from statistics import mean

        return float(mean(values))


def check_count(count: int, where: str) -> None:
    """Refuse too many hypotheses. Readers call this as a pool grows, so they stop early."""
    if count > MAX_HYPOTHESES:
        raise WumbrError(
            f"{where}: the pool has more than the limit of {MAX_HYPOTHESES:,} hypotheses; use fewer"
        )


def check_length(characters: int, where: str) -> None:
    """Refuse a text that is too long to be a translation."""
    if characters > MAX_TEXT_CHARACTERS:
        raise WumbrError(
            f"{where}: a text of {characters:,} characters is over the limit of "
            f"{MAX_TEXT_CHARACTERS:,}; split the input into shorter segments"
        )


def check_size(hypotheses: Sequence[Hypothesis], where: str) -> None:
    """Refuse a list that is empty or past any limit. `where` opens the message."""
    if not hypotheses:
        raise WumbrError(f"{where}: a pool needs at least one hypothesis, and one reference")
    check_count(len(hypotheses), where)
    lengths = [len(hypothesis.text) for hypothesis in hypotheses]
    check_length(max(lengths), where)
    if sum(lengths) > MAX_POOL_CHARACTERS:
        raise WumbrError(
            f"{where}: the pool has more than the limit of {MAX_POOL_CHARACTERS:,} characters; "
            "use fewer hypotheses"
        )
    if len(hypotheses) > MAX_MEMBERS and len(by_member(hypotheses)) > MAX_MEMBERS:
        raise WumbrError(
            f"{where}: the pool has more than the limit of {MAX_MEMBERS:,} members; use fewer"
        )
