"""The decoding flags. fairseq reads these annotations itself, and knows only `Optional[X]`."""

# ruff: noqa: UP045, RUF009

from argparse import Namespace
from dataclasses import dataclass, field, make_dataclass
from typing import Any, Optional

from fairseq.dataclass import ChoiceEnum, FairseqDataclass

from fairseq_wumbr.mbr.settings import OPTIONS, Settings, parse_weights

TASK = "translation_mbr"
DEFAULT_TASK = "translation"

Aggregation: Any = ChoiceEnum(["seq", "tok", "hier"])
Decoder: Any = ChoiceEnum(["auto", "stock"])
Precision: Any = ChoiceEnum(["float32", "bfloat16", "int8"])


def flag(default: object, text: str) -> Any:
    return field(default=default, metadata={"help": text})


def _settings_fields() -> list[tuple[str, Any, Any]]:
    """Each option of `Settings`, as a flag that starts with `--mbr-`."""
    fields: list[tuple[str, Any, Any]] = []
    for name, option in OPTIONS.items():
        if option.switch:
            fields.append((f"mbr_{name}", bool, flag(False, option.help)))
            continue
        kind = str if option.choices is None else ChoiceEnum(list(option.choices))
        # None until it is given, since a rule may set it.
        fields.append((f"mbr_{name}", Optional[kind], flag(None, option.help)))
    return fields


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
        "draws from each checkpoint; 0 takes its mean (default: 4 from a single IVON checkpoint"
        " whose variances are learned, otherwise the means)",
    )
    posterior_temperature: Optional[float] = flag(
        None, "multiplies the variance that the checkpoint learned (default: 1)"
    )
    sampling_epsilon: Optional[float] = flag(
        None,
        "never sample a token whose probability is below this, unless it is the best"
        " (default: the rule's)",
    )
    mbr_reference_samples: Optional[int] = flag(
        None,
        "draw so many samples for each search as references; its hypotheses stay candidates"
        " (default: the rule's, and none under plain MBR)",
    )
    mbr_nbest: Optional[int] = flag(None, "print so many distinct candidates (default: 1)")
    mbr_output: Optional[str] = flag(None, "write the pool file here; .gz is compressed")
    mbr_resume: bool = flag(
        False, "keep finished batches beside --mbr-output, and carry on from them if there are any"
    )
    mbr_abstain: Optional[str] = flag(None, "apply this threshold from `wumbr abstain fit`")
    mbr_print_confidence: bool = flag(
        False, "print a Q- line with each output's confidence, and a QW- line with its words'"
    )
    mbr_decoder: Decoder = flag("auto", "stock runs fairseq's own generator on the same members")
    mbr_precision: Precision = flag(
        "float32", "of the fast decoder's matrix products on a CPU; int8 is the fastest"
    )
    mbr_memory: Optional[float] = flag(
        None, "the most GB for the members' weights and the search's buffers together"
    )


def parse_member_weights(args: Namespace) -> tuple[float, ...] | None:
    """One weight for each checkpoint."""
    if args.mbr_member_weights is None:
        return None
    return parse_weights(args.mbr_member_weights, "--mbr-member-weights")


def read_settings(args: Namespace, member_weights: tuple[float, ...] | None) -> Settings:
    """`member_weights` has one for each search, where the flag has one for each checkpoint."""
    values = {name: getattr(args, f"mbr_{name}") for name in OPTIONS}
    values["rule"] = args.mbr_chosen_rule
    return Settings.from_flags(values | {"member_weights": member_weights}, "--mbr-")
