"""The features that we compute, each declared once. Any other name is looked up in the input."""

import re
from collections.abc import Iterable

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.catalogue import UTILITIES, is_function_name

# Computed from the pool alone. So is each scorer, and each utility as its expected value.
POOL_FEATURES = (
    "logprob",
    "score",
    "scaled_score",
    "log_surprisal",
    "length",
    "repeats",
    "word_repeats",
    "rank",
    "ratio",
    "ratio_squared",
)
# Those that compare a candidate with the source.
SOURCE_FEATURES = ("ratio", "ratio_squared")
# Computed by fairseq's commands, which have the members, and stored in the pool file.
MODEL_FEATURES = ("ensemble_logprob", "ensemble_score")
# Those that prefer the model features, if the pool has them.
JOINT_FEATURES = ("scaled_score", "log_surprisal")

_MEMBER = re.compile(r"member([0-9]{1,4})")


def member_of(name: str) -> int | None:
    """`member3` is 1 for what member 3 produced, and 0 for the rest."""
    match = _MEMBER.fullmatch(name)
    return int(match[1]) if match else None


def is_computed(name: str) -> bool:
    """Whether reranking computes this feature, rather than finding it in the input."""
    built_in = name in POOL_FEATURES or name in UTILITIES or member_of(name) is not None
    return built_in or is_function_name(name)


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
