"""The built-in features: named numbers that describe a candidate, for a rule to weigh.

To add one, give it an entry in `POOL_FEATURES`. Each utility and scorer is a feature too, and any
other name is looked up in the input. NumPy is imported late, so that `--help` stays quick.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.scripts import count_repeats, count_word_repeats, count_words
from fairseq_wumbr.utilities.catalogue import UTILITIES, is_function_name

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fairseq_wumbr.mbr.features import Candidates
    from fairseq_wumbr.utilities.protocol import Matrix

#: The search's own two numbers. A hypothesis has a field for each, beside its other features.
SEARCH_FEATURES = ("logprob", "score")
#: The same two under the whole ensemble. They need the models, so fairseq's commands compute them
#: while decoding, and store them in the pool file.
MODEL_FEATURES = ("ensemble_logprob", "ensemble_score")


@dataclass(frozen=True)
class Feature:
    """`compute` returns one number for each distinct candidate of a pool."""

    compute: Callable[[Candidates], ArrayLike]
    needs_source: bool = False
    #: It uses `MODEL_FEATURES` in place of the search's own numbers, if the pool has them.
    prefers_ensemble: bool = False
    #: The features that it reads from `Candidates.table`.
    reads: tuple[str, ...] = ()


def _of_each_text(count: Callable[[str], float]) -> Feature:
    return Feature(lambda candidates: [count(text) for text in candidates.texts])


def _scaled_score(candidates: Candidates) -> Matrix:
    """The log-probability that each candidate would have at the pool's usual length.

    The search's score is the log-probability divided by a power of the length. The ratio of the two
    therefore gives that divisor, without a count of tokens.
    """
    names = MODEL_FEATURES if all(map(candidates.has, MODEL_FEATURES)) else SEARCH_FEATURES
    logprobs, scores = map(candidates.stored, names)
    divisors = logprobs[scores != 0] / scores[scores != 0]
    return scores * median(divisors.tolist() or [1.0])


def _log_surprisal(candidates: Candidates) -> Matrix:
    """Like the scaled score without its sign, but it grows only slowly with a sentence's length."""
    import numpy as np

    return np.log1p(np.abs(_scaled_score(candidates)))


def _rank(candidates: Candidates) -> list[float]:
    """Each candidate's earliest place in any member's list, from 0."""
    ranks = dict.fromkeys(candidates.texts, math.inf)
    seen: Counter[int] = Counter()
    for hypothesis in candidates.pool.hypotheses:
        ranks[hypothesis.text] = min(ranks[hypothesis.text], seen[hypothesis.member])
        seen[hypothesis.member] += 1
    return list(ranks.values())


def _length_ratio(candidates: Candidates) -> Matrix:
    """The log of each candidate's length over the source's, in characters."""
    import numpy as np

    characters = np.array([len(text) for text in candidates.texts])
    return np.log((characters + 1) / (len(candidates.pool.source or "") + 1))


def _mismatch(candidates: Candidates) -> list[float]:
    """About how many of each candidate's characters the references disagree with."""
    pairs = zip(candidates.texts, candidates.table["chrf"], strict=True)
    return [len(text) * (100 - chrf) / 100 for text, chrf in pairs]


#: The features that need only the pool.
POOL_FEATURES = {
    "logprob": Feature(lambda candidates: candidates.stored("logprob")),
    "score": Feature(lambda candidates: candidates.stored("score")),
    "scaled_score": Feature(_scaled_score, prefers_ensemble=True),
    "log_surprisal": Feature(_log_surprisal, prefers_ensemble=True),
    "length": _of_each_text(count_words),
    "repeats": _of_each_text(count_repeats),
    "word_repeats": _of_each_text(count_word_repeats),
    "rank": Feature(_rank),
    "mismatch": Feature(_mismatch, reads=("chrf",)),
    "ratio": Feature(_length_ratio, needs_source=True),
    "ratio_squared": Feature(lambda candidates: _length_ratio(candidates) ** 2, needs_source=True),
}
SOURCE_FEATURES = tuple(name for name, each in POOL_FEATURES.items() if each.needs_source)
JOINT_FEATURES = tuple(name for name, each in POOL_FEATURES.items() if each.prefers_ensemble)

_MEMBER_FEATURE = re.compile(r"member([0-9]{1,4})")


def pool_feature(name: str) -> Feature | None:
    """The entry of `POOL_FEATURES`, or a feature such as `member3`. None for any other name.

    `member3` is 1 for the candidates that member 3 produced, and 0 for the rest.
    """
    if match := _MEMBER_FEATURE.fullmatch(name):
        member = int(match[1])
        return Feature(lambda candidates: candidates.produced_by(member))
    return POOL_FEATURES.get(name)


def with_features_read(names: Iterable[str]) -> tuple[str, ...]:
    """Each of `names` once, after the features that it is computed from."""
    ordered: list[str] = []
    for name in names:
        ordered += [*POOL_FEATURES[name].reads, name] if name in POOL_FEATURES else [name]
    return tuple(dict.fromkeys(ordered))


def is_member_feature(name: str) -> bool:
    return _MEMBER_FEATURE.fullmatch(name) is not None


def is_computed(name: str) -> bool:
    """Whether reranking computes this feature, rather than finding it in the input."""
    return pool_feature(name) is not None or name in UTILITIES or is_function_name(name)


def parse_features(text: str, flag: str) -> tuple[str, ...]:
    """Read `A,B,…` as given to `flag`."""
    names = tuple(name.strip() for name in text.split(","))
    check_features(names, flag)
    return names


def check_features(names: Iterable[str], flag: str) -> None:
    seen = set()
    for name in names:
        if not isinstance(name, str) or not name or name in seen:
            raise WumbrError(f"{flag} must name each feature once, as in bleu,chrf,length")
        seen.add(name)
