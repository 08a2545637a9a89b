"""The flags that `Settings` declares, for the commands that choose among hypotheses."""

import argparse

from fairseq_wumbr.core.errors import spelled
from fairseq_wumbr.mbr.settings import OPTIONS, Settings


def add_settings_arguments(group: argparse._ArgumentGroup) -> None:
    for name, option in OPTIONS.items():
        group.add_argument(
            spelled(name),
            default=getattr(Settings, name),
            choices=option.choices,
            metavar=option.metavar,
            help=option.help,
        )


def read_settings(args: argparse.Namespace) -> Settings:
    return Settings.from_flags(vars(args), "--")
