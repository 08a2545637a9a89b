"""Fills in the search flags that a user left out: from a rule, or for the built-in rule."""

from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fairseq.dataclass.configs import GenerationConfig

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.rule import VARYING, Rule
from fairseq_wumbr.core.signature import describe, parse_signature
from fairseq_wumbr.generation.search_plan import DEFAULT_MAX_LENGTH, RESCORING
from fairseq_wumbr.mbr import builtin_rule
from fairseq_wumbr.mbr.settings import find_rule
from fairseq_wumbr.plugin.generation.flags import MbrFlags

# A signature's field: the flag that it comes from, how to read it, and its value if it is absent.
FLAGS_OF_FIELDS: dict[str, tuple[str, Callable[[str], Any], Any]] = {
    "topk": ("sampling_topk", int, -1),
    "topp": ("sampling_topp", float, -1),
    "epsilon": ("sampling_epsilon", float, None),
    "temperature": ("temperature", float, 1),
    "lenpen": ("lenpen", float, 1),
    "unkpen": ("unkpen", float, 0),
    "minlen": ("min_len", int, 1),
    "prefix_size": ("prefix_size", int, 0),
    "no_repeat_ngram_size": ("no_repeat_ngram_size", int, 0),
    "diverse_beam_groups": ("diverse_beam_groups", int, -1),
    "diversity_rate": ("diversity_rate", float, -1),
    "match_source_len": ("match_source_len", bool, False),
    "retain_dropout": ("retain_dropout", bool, False),
    "posterior-temperature": ("posterior_temperature", float, None),
}


def choose_rule(args: Namespace) -> Rule | None:
    """The rule that decides under these flags, or None for plain MBR."""
    if args.mbr_rule:
        return find_rule(args.mbr_rule)
    return None if plain_mbr_flag(args) else builtin_rule.BUILT_IN_RULE


def plain_mbr_flag(args: Namespace) -> str | None:
    """The first flag that asks for plain MBR, or that leaves no log-probability to weigh."""
    for name in builtin_rule.PLAIN_MBR_OPTIONS:
        if getattr(args, f"mbr_{name}") is not None:
            return spelled(f"mbr_{name}")
    for name in ("sampling", *RESCORING):
        if getattr(args, name, None) not in (None, False, -1):
            return spelled(name)
    return None


def changed_flags(values: Mapping[str, Any]) -> set[str]:
    """Those of fairseq's generation flags and ours that are not at their defaults."""
    defaults = {**vars(GenerationConfig()), **vars(MbrFlags())}
    return {name for name, default in defaults.items() if values.get(name, default) != default}


def complete_search(args: Namespace, rule: Rule | None, given: Collection[str]) -> None:
    """`args` has fairseq's generation flags and ours, of which the user chose those in `given`.

    `args.mbr_chosen_rule` keeps the rule, whose file may be a pipe that cannot be read twice.
    """
    args.mbr_chosen_rule = rule
    if rule is not None and rule.built_in:
        if "beam" not in given and not args.sampling:
            args.beam = builtin_rule.BEAM
        if args.sampling_epsilon is None:
            args.sampling_epsilon = builtin_rule.EPSILON
    elif rule is not None:
        _adopt_search(args, rule, given)
    if rule is not None and args.sampling and "nbest" not in given:
        args.nbest = args.beam  # as fairseq's commands insist


def _adopt_search(args: Namespace, rule: Rule, given: Collection[str]) -> None:
    """What the flags cannot set, such as the number of checkpoints, is checked by the signature."""
    try:
        fields = parse_signature(rule.signature)
        fitted = _fitted_flags(fields)
        # The signature has a weight for each draw, and the flag takes one for each checkpoint.
        draws = max(int(fields.get("draws", 0)), 1)
        mixture = ",".join(fields.get("mixture", "").split(",")[::draws])
    except ValueError:
        raise WumbrError(
            f'{rule.origin}: its "signature" has a value that no search takes; make the rule again'
            " with `wumbr tune`"
        ) from None
    for flag, (field, value) in fitted.items():
        if flag not in given:
            setattr(args, flag, value)
        elif _spelled_value(getattr(args, flag)) != _spelled_value(value):
            change = {field: (_spelled_value(value), _spelled_value(getattr(args, flag)))}
            raise WumbrError(
                f"{rule.origin} was fitted on another search ({describe(change)}); drop"
                f" {spelled(flag)}, since the rule sets the search"
            )
    if mixture and args.mbr_member_weights is None:
        args.mbr_member_weights = mixture


def _fitted_flags(fields: dict[str, str]) -> dict[str, tuple[str, Any]]:
    """By flag, its field in the signature and its value.

    Our decoder's signature leaves out only defaults. Another tool's may leave out anything.
    """
    is_ours = "aggregation" in fields and "input" not in fields
    flags: dict[str, tuple[str, Any]] = {}
    if "search" in fields:
        flags["sampling"] = "sampling", fields["search"] == "sampling"
    if fields.get("N", VARYING) != VARYING:
        flags["beam"] = "N", int(fields["N"])
    searches = fields.get("M", VARYING)
    if searches != VARYING and fields.get("refs") != VARYING:
        references = int(fields.get("refs", 0)) // max(int(searches), 1)
        flags["mbr_reference_samples"] = "refs", references or None
    for field, (flag, read, default) in FLAGS_OF_FIELDS.items():
        if field in fields or is_ours:
            flags[flag] = field, read(fields[field]) if field in fields else default
    if is_ours:
        if fields["aggregation"] not in ("seq", "tok", "hier"):
            raise ValueError
        flags["mbr_aggregation"] = "aggregation", fields["aggregation"]
        flags["posterior_samples"] = "draws", int(fields.get("draws", 0))
        ratio, offset = fields.get("maxlen", f"0x+{DEFAULT_MAX_LENGTH}").split("x+")
        flags["max_len_a"] = "max-len-a", float(ratio)
        flags["max_len_b"] = "max-len-b", int(offset)
    return flags


def _spelled_value(value: object) -> str | None:
    """As a signature would have it."""
    if value is None:
        return None
    return f"{value:g}" if isinstance(value, float) else str(value)
