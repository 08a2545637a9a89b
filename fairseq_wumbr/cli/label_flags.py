"""The flags with which `wumbr tune` and `wumbr abstain` take the user's own scores and spans."""

import argparse
from collections.abc import Callable

from fairseq_wumbr.core.errors import WumbrError, spelled

# These flags say how outputs are scored against references, so given scores leave them no use.
_FOR_REFERENCES = ("reference", "metric", "lowercase")


def add_score_arguments(add: Callable[..., object], scores_help: str, field_help: str) -> None:
    """`add` is the `add_argument` of a group of flags."""
    add("--scores", action="append", default=[], metavar="SCORES", help=scores_help)
    add("--scores-field", metavar="FIELD", help=field_help)
    add(
        "--lower-is-better",
        action="store_true",
        help="the scores are penalties or effort. They are then negated, so a penalty of 5 is -5 "
        "in tables, in the predicted score and in --min-quality",
    )


def has_scores(args: argparse.Namespace) -> bool:
    """Whether quality is given as scores, and not by references. Refuses a mix of their flags."""
    refuse_both(args, "scores", "scores_field")
    if not (args.scores or args.scores_field):
        if args.lower_is_better:
            raise WumbrError("--lower-is-better needs --scores or --scores-field; add one")
        return False
    for name in _FOR_REFERENCES:
        if getattr(args, name):
            raise WumbrError(f"{spelled(name)} has no effect when scores are given; drop one")
    return True


def refuse_both(args: argparse.Namespace, first: str, second: str) -> None:
    if getattr(args, first) and getattr(args, second):
        raise WumbrError(f"give either {spelled(first)} or {spelled(second)}, not both")
