"""The flags that `Settings` declares, for the commands that choose among hypotheses."""

import argparse
from collections.abc import Iterable

from fairseq_wumbr.core.errors import spelled
from fairseq_wumbr.mbr.settings import OPTIONS


def add_settings_arguments(group: argparse._ArgumentGroup, names: Iterable[str] = OPTIONS) -> None:
    """A flag that is not given stays None, since a rule may then set it."""
    for name in names:
        option = OPTIONS[name]
        if option.switch:
            group.add_argument(spelled(name), action="store_true", help=option.help)
        else:
            group.add_argument(
                spelled(name), choices=option.choices, metavar=option.metavar, help=option.help
            )
