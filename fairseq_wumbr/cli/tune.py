"""`wumbr tune`: the flags. The work is imported only when it runs, so `--help` is quick."""

import argparse

from fairseq_wumbr.cli.flags import (
    add_hardware_arguments,
    add_input_arguments,
    add_reference_layout_arguments,
    add_settings_arguments,
)
from fairseq_wumbr.mbr.feature_names import MODEL_FEATURES, POOL_FEATURES
from fairseq_wumbr.mbr.settings import RULE_OPTIONS
from fairseq_wumbr.tuning.metric_names import DEFAULT_AIM, METRICS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add = parser.add_argument_group("fitting").add_argument
    add(
        "-r",
        "--reference",
        action="append",
        required=True,
        metavar="REF",
        help="the dev set's translations, one on each line; repeat the flag for several",
    )
    add_reference_layout_arguments(add)
    add("--output", required=True, metavar="RULE", help="the rule file to write")
    add(
        "--metric",
        default=DEFAULT_AIM,
        metavar="NAME",
        help=f"the corpus metric to raise: {', '.join(METRICS)}, or a mix such as bleu:2,chrf:1 "
        "(default: %(default)s)",
    )
    add("--lowercase", action="store_true", help="ignore case when scoring against the references")
    add(
        "--features",
        metavar="A,B,...",
        help=f"what to weigh: utilities, scorers, {', '.join([*POOL_FEATURES, *MODEL_FEATURES])}, "
        "member0 and so on, module:callable, or names in the input (default: the lexical "
        "features, and the input's own)",
    )
    add(
        "--length",
        choices=("keep", "fit"),
        default="keep",
        help="keep the baseline's total length (the default), or fit it to these references, "
        "which other test sets may not share",
    )
    group = parser.add_argument_group("plain MBR, and how the features' utilities are computed")
    add_settings_arguments(group, RULE_OPTIONS)
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fairseq_wumbr.cli.tune_job import tune_files

    tune_files(args)
