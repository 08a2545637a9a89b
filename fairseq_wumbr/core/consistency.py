"""Checks that files belong together, using the sources, checkpoints and names that they record.

For plain text, which records none of these, alignment.py has statistical checks.
"""

import logging
import os
import re
import unicodedata
from collections.abc import Sequence

from rapidfuzz.distance import LCSseq

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.core.threshold import Threshold

logger = logging.getLogger(__name__)

_NOT_A_LETTER = re.compile(r"<unk>|&\w+;|[\W\d_]")
_NAME_PART = re.compile(r"[0-9]+|[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")


def is_same_source(one: str, other: str) -> bool:
    """Whether two texts are the same source sentence, allowing for what a model does to it.

    One may be tokenised, lower-cased, cut short, wrapped in a prompt, or have <unk> for some words.
    """
    if one == other:
        return True
    first, second = _letters(one), _letters(other)
    shorter = min(len(first), len(second))
    return first == second or LCSseq.similarity(first, second) >= 0.8 * shorter


def other_source(where: str, source: str, other_where: str, other: str) -> WumbrError:
    """The error for two files that have different sources for the same sentence."""
    return WumbrError(
        f"{where} has the source {source[:60]!r}, but {other_where} has {other[:60]!r}; give "
        "files of one data set, in one order. If they are right, give --force"
    )


def check_checkpoints(
    rule: Rule | None, threshold: Threshold | None, current: Sequence[CheckpointId]
) -> None:
    """Refuse, or warn of, a rule or threshold that was fitted with other checkpoints.

    Nothing is checked if either side does not name its checkpoints.
    """
    if not current:
        return
    if threshold and threshold.checkpoints and set(threshold.checkpoints) != set(current):
        raise WumbrError(
            f"{threshold.origin} was fitted with other checkpoints ({listed(threshold.checkpoints)}"
            f", and now {listed(current)}), whose confidence means something else; run `wumbr "
            "abstain fit` on a dev set that these decoded"
        )
    if rule is None or not rule.checkpoints or rule.checkpoints == tuple(current):
        return
    if rule.weighs_members:
        raise WumbrError(
            f"{rule.origin} has a weight for each of {listed(rule.checkpoints)}, in that order, "
            f"and not for {listed(current)}; give those, or run `wumbr tune` again"
        )
    if set(rule.checkpoints) != set(current):
        logger.warning(
            "%s was fitted with other checkpoints (%s, and now %s); its weights still apply, but "
            "these may have better ones",
            rule.origin,
            listed(rule.checkpoints),
            listed(current),
        )


def listed(checkpoints: Sequence[CheckpointId]) -> str:
    """The checkpoints' names and fingerprints, for a message."""
    return " + ".join(f"{each.name} [{each.fingerprint}]" for each in checkpoints) or "none"


def system_names(paths: Sequence[str]) -> list[str]:
    """Name each system by the parts of its path that the other paths do not share.

    `dev/a.en` and `dev/b.en` give `a` and `b`, and so do `test/a.en` and `test/b.en`. That is how a
    rule finds the systems that it was fitted on.
    """
    parts = [_NAME_PART.findall(os.path.abspath(path).removesuffix(".gz")) for path in paths]
    shared = set(parts[0]).intersection(*parts)
    return ["-".join(part for part in each if part not in shared) for each in parts]


def order_of_systems(fitted: Sequence[str], paths: Sequence[str]) -> list[int] | None:
    """For each name in `fitted`, the place of its file in `paths`. None if they do not match."""
    if len(fitted) != len(paths):
        return None
    names = system_names(paths)
    for wanted, given in ((list(fitted), names), (_trimmed(fitted), _trimmed(names))):
        if sorted(wanted) == sorted(given) and len(set(given)) == len(given):
            return [given.index(name) for name in wanted]
    return None


def _trimmed(names: Sequence[str]) -> list[str]:
    """Remove the prefix and suffix that all names share: `deva` and `devb` become `a` and `b`."""
    for _ in range(2):  # each pass removes the shared prefix and reverses the names
        shared = len(os.path.commonprefix(names))  # noqa: RUF071 (these are not paths)
        names = [name[shared:][::-1] for name in names]
    return list(names)


def _letters(text: str) -> str:
    return _NOT_A_LETTER.sub("", unicodedata.normalize("NFKD", text).casefold())
