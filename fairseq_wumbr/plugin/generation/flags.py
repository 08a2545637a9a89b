"""Our decoding flags, and the values that a decision rule gives to those that are left out.

To add an option, declare a field of `MbrFlags` whose name starts with `mbr_`. It becomes a flag of
fairseq's commands, of `wumbr translate` and of `Translator`, and a keyword of the hub interface.
`build.py` finds its value in `args`.
"""

# fairseq reads the fields' annotations itself, and knows only the spelling `Optional[X]`.
# ruff: noqa: UP045, RUF009

import math
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, Literal, Optional

from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.dataclass.configs import GenerationConfig

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.rule import VARYING, Rule
from fairseq_wumbr.core.signature import describe, parse_signature
from fairseq_wumbr.mbr import builtin_rule
from fairseq_wumbr.mbr.option_values import parse_weights
from fairseq_wumbr.mbr.rule_settings import find_rule
from fairseq_wumbr.mbr.settings import OPTIONS, Settings

TASK = "translation_mbr"
DEFAULT_TASK = "translation"
# fairseq's default for --max-len-b.
DEFAULT_MAX_LENGTH = 200
# With any of these flags of fairseq's, a hypothesis's score is no longer its log-probability.
RESCORING = ("lm_path", "diverse_beam_groups", "diversity_rate", "match_source_len")

Aggregation: Any = ChoiceEnum(["seq", "tok", "hier"])
Decoder: Any = ChoiceEnum(["auto", "stock"])
Precision: Any = ChoiceEnum(["float32", "bfloat16", "int8"])


#: The ways to decode: fairseq's commands, its hub interface, and `Translator`.
Interface = Literal["commands", "hub", "translator"]


@dataclass(frozen=True)
class Range:
    """The values that a flag accepts. `description` completes "The flag must be …"."""

    description: str
    accepts: Callable[[Any], bool]


COUNT = Range("1 or more", lambda value: value >= 1)
POSITIVE = Range("a finite number above 0", lambda value: 0 < value < math.inf)


def flag(
    default: object,
    help: str,
    *,
    valid: Range | None = None,
    only_in: list[Interface] | None = None,
    in_signature: bool = False,
    may_change_on_resume: bool = False,
) -> Any:
    """Declare an option.

    `only_in` names the interfaces that have it, and the others refuse it. With `in_signature`, a
    value other than the default is added to the signature. `--mbr-resume` insists on the first
    run's value, unless the option `may_change_on_resume`.
    """
    metadata = {
        "help": help,
        "valid": valid,
        "only_in": only_in,
        "in_signature": in_signature,
        "may_change_on_resume": may_change_on_resume,
    }
    return field(default=default, metadata=metadata)


def _settings_fields() -> list[tuple[str, Any, Any]]:
    """Each option of `Settings`, as a flag that starts with `--mbr-`."""
    options: list[tuple[str, Any, Any]] = []
    for name, option in OPTIONS.items():
        if option.switch:
            options.append((f"mbr_{name}", bool, flag(False, option.help)))
            continue
        kind = str if option.choices is None else ChoiceEnum(list(option.choices))
        # None until it is given, since a rule may set it.
        options.append((f"mbr_{name}", Optional[kind], flag(None, option.help)))
    return options


SettingsFlags: Any = make_dataclass("SettingsFlags", _settings_fields(), bases=(FairseqDataclass,))


@dataclass
class MbrFlags(SettingsFlags):
    mbr_aggregation: Optional[Aggregation] = flag(
        None,
        "decode with MBR. seq: each member searches on its own; tok: one search on the members'"
        " mean probability; hier: tok within each checkpoint, seq across them",
    )
    posterior_samples: Optional[int] = flag(
        None,
        "the number of weight samples to draw from each checkpoint's posterior; 0 takes its mean"
        " (default: 4 for a single IVON checkpoint whose variances are learned, otherwise 0)",
    )
    posterior_temperature: Optional[float] = flag(
        None, "multiply the posterior's variance by this (default: 1)"
    )
    sampling_epsilon: Optional[float] = flag(
        None,
        "epsilon sampling: never sample a token whose probability is below this, unless it is the"
        " most probable (default: set by the decision rule)",
        valid=Range("at least 0 and below 1", lambda value: 0 <= value < 1),
    )
    mbr_reference_samples: Optional[int] = flag(
        None,
        "the number of pseudo-references to sample for each search, whose own hypotheses are then"
        " only candidates (default: set by the decision rule; none under plain MBR)",
        valid=COUNT,
    )
    mbr_nbest: Optional[int] = flag(
        None,
        "the number of distinct candidates to print (default: 1)",
        valid=COUNT,
        only_in=["commands", "hub"],
    )
    mbr_output: Optional[str] = flag(
        None,
        "write the pool file here; a name that ends in .gz is compressed",
        only_in=["commands"],
        may_change_on_resume=True,
    )
    mbr_resume: bool = flag(
        False,
        "save finished batches beside --mbr-output, and continue from those of an interrupted run",
        only_in=["commands"],
    )
    mbr_abstain: Optional[str] = flag(
        None,
        "a threshold file from `wumbr abstain fit`; outputs with less confidence are left empty",
        may_change_on_resume=True,  # the threshold's value is compared, and not the file's name
    )
    mbr_print_confidence: bool = flag(
        False,
        "print a Q- line with each output's confidence, and a QW- line with that of its words",
        only_in=["commands"],
    )
    mbr_decoder: Decoder = flag(
        "auto",
        "auto uses the fast decoder where it can; stock runs fairseq's own generator on the same"
        " members",
    )
    mbr_precision: Precision = flag(
        "float32",
        "the precision of the fast decoder's matrix products on a CPU; int8 is the fastest",
        in_signature=True,
    )
    mbr_memory: Optional[float] = flag(
        None,
        "a memory limit in GB, for the members' weights and the search's buffers together",
        valid=POSITIVE,
        may_change_on_resume=True,
    )


def declared(key: str) -> dict[str, Any]:
    """By option, its value of the keyword `key` of `flag`. Options without one are left out."""
    return {each.name: each.metadata[key] for each in fields(MbrFlags) if each.metadata.get(key)}


def unavailable_in(interface: Interface) -> list[str]:
    return [name for name, allowed in declared("only_in").items() if interface not in allowed]


def is_interactive(args: Namespace) -> bool:
    """Whether these are the flags of fairseq-interactive, and not those of fairseq-generate."""
    return hasattr(args, "buffer_size")


def signature_fields(args: Namespace) -> dict[str, str]:
    """What the options that are declared `in_signature` add to it."""
    values = {name: str(getattr(args, name)) for name in declared("in_signature")}
    return {
        name.removeprefix("mbr_"): value
        for name, value in values.items()
        if value != str(getattr(MbrFlags, name))
    }


def parse_member_weights(args: Namespace) -> tuple[float, ...] | None:
    """One weight for each checkpoint."""
    if args.mbr_member_weights is None:
        return None
    return parse_weights(args.mbr_member_weights, "--mbr-member-weights")


def read_settings(args: Namespace, member_weights: tuple[float, ...] | None) -> Settings:
    """The reranker's settings. `member_weights` has one for each group, unlike the flag."""
    values = {name: getattr(args, f"mbr_{name}") for name in OPTIONS}
    values["rule"] = args.mbr_chosen_rule
    return Settings.from_flags(values | {"member_weights": member_weights}, "--mbr-")


# The search that goes with a decision rule


# For each field of a signature: its flag, how to parse it, and the flag's value if it is absent.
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


def complete_search(
    args: Namespace, rule: Rule | None, given: Collection[str], own_beam: int | None = None
) -> None:
    """Set the search flags in `args` as `rule` wants them, except those that were `given`.

    The built-in rule's beam is no smaller than `own_beam`, which an imported model asks for.
    `args.mbr_chosen_rule` keeps the rule, whose file may be a pipe that cannot be read twice.
    """
    args.mbr_chosen_rule = rule
    if rule is not None and rule.built_in:
        if "beam" not in given and not args.sampling:
            args.beam = max(builtin_rule.BEAM, own_beam or 1)
        if args.sampling_epsilon is None:
            args.sampling_epsilon = builtin_rule.EPSILON
    elif rule is not None:
        _adopt_search(args, rule, given)
    if rule is not None and args.sampling and "nbest" not in given:
        args.nbest = args.beam  # as fairseq's commands insist


def _adopt_search(args: Namespace, rule: Rule, given: Collection[str]) -> None:
    """Repeat the search that `rule` was fitted on.

    What no flag sets, such as the number of checkpoints, is checked later by the signature.
    """
    try:
        parsed = parse_signature(rule.signature)
        fitted = _fitted_flags(parsed)
        # The signature has a weight for each draw, and the flag takes one for each checkpoint.
        draws = max(int(parsed.get("draws", 0)), 1)
        mixture = ",".join(parsed.get("mixture", "").split(",")[::draws])
    except ValueError:
        raise WumbrError(
            f'{rule.origin}: its "signature" has a value that no search takes; make the rule again'
            " with `wumbr tune`"
        ) from None
    for flag, (name, value) in fitted.items():
        if flag not in given:
            setattr(args, flag, value)
        elif _spelled_value(getattr(args, flag)) != _spelled_value(value):
            change = {name: (_spelled_value(value), _spelled_value(getattr(args, flag)))}
            raise WumbrError(
                f"{rule.origin} was fitted on another search ({describe(change)}); drop"
                f" {spelled(flag)}, since the rule sets the search"
            )
    if mixture and args.mbr_member_weights is None:
        args.mbr_member_weights = mixture


def _fitted_flags(parsed: dict[str, str]) -> dict[str, tuple[str, Any]]:
    """For each flag that a `parsed` signature determines: the field's name and the flag's value.

    Our decoder's signature leaves out only defaults. Another tool's may leave out anything.
    """
    is_ours = "aggregation" in parsed and "input" not in parsed
    flags: dict[str, tuple[str, Any]] = {}
    if "search" in parsed:
        flags["sampling"] = "sampling", parsed["search"] == "sampling"
    if parsed.get("N", VARYING) != VARYING:
        flags["beam"] = "N", int(parsed["N"])
    searches = parsed.get("M", VARYING)
    if searches != VARYING and parsed.get("refs") != VARYING:
        references = int(parsed.get("refs", 0)) // max(int(searches), 1)
        flags["mbr_reference_samples"] = "refs", references or None
    for name, (flag, read, default) in FLAGS_OF_FIELDS.items():
        if name in parsed or is_ours:
            flags[flag] = name, read(parsed[name]) if name in parsed else default
    if is_ours:
        if parsed["aggregation"] not in ("seq", "tok", "hier"):
            raise ValueError
        flags["mbr_aggregation"] = "aggregation", parsed["aggregation"]
        flags["posterior_samples"] = "draws", int(parsed.get("draws", 0))
        ratio, offset = parsed.get("maxlen", f"0x+{DEFAULT_MAX_LENGTH}").split("x+")
        flags["max_len_a"] = "max-len-a", float(ratio)
        flags["max_len_b"] = "max-len-b", int(offset)
    return flags


def _spelled_value(value: object) -> str | None:
    """`value` as a signature writes it."""
    if value is None:
        return None
    return f"{value:g}" if isinstance(value, float) else str(value)
