"""Reads the flags that the settings pass to `wumbr`, with the commands' own parsers."""

import argparse
import importlib
from collections.abc import Sequence
from typing import NoReturn

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.mbr.feature_names import parse_features
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.tuning.metric_names import parse_aim

# What each command needs beside the user's flags.
REQUIRED = {
    "rerank": ["pool"],
    "tune": ["pool", "--reference", "reference", "--output", "rule"],
    "report": ["folder"],
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise WumbrError(message)


def parse(command: str, flags: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog=f"wumbr {command}", add_help=False)
    importlib.import_module(f"fairseq_wumbr.cli.{command}").add_arguments(parser)
    return parser.parse_args([*REQUIRED[command], *flags])


def mbr_settings(command: str, flags: Sequence[str]) -> Settings:
    """Of `rerank` or `tune`. The metrics that a rule is tuned for count as its features."""
    args = parse(command, flags)
    values = vars(args)
    if command == "tune":
        features = parse_features(args.features, "--features") if args.features else ()
        values["features"] = tuple(dict.fromkeys([*features, "bleu", *parse_aim(args.metric)]))
    return Settings.from_flags(values, "--")


def needs_gpu(command: str, flags: Sequence[str]) -> bool:
    """A user's own function may be neural too, which only `--device` can tell us."""
    args = parse(command, flags)
    if args.device is not None:
        return not args.device.startswith("cpu")
    if command == "report":
        return bool(args.neural != "none")
    return bool(mbr_settings(command, flags).costly_names)


def with_tokenizer(command: str, flags: Sequence[str], tokenize: str) -> list[str]:
    """Adds the corpus's tokenizer, where BLEU is used and the flags name none."""
    named = parse(command, flags).tokenize is not None
    if tokenize == "13a" or named or not mbr_settings(command, flags).depends_on("tokenize"):
        return list(flags)
    return [*flags, "--tokenize", tokenize]
