"""The check that every command makes of its parsed flags."""

import argparse

from fairseq_wumbr.core.errors import WumbrError, spelled


def refuse_empty_values(args: argparse.Namespace) -> None:
    """An unset shell variable must not pass for a flag that was not given."""
    for name, value in vars(args).items():
        if value == "" or (isinstance(value, list) and "" in value):
            what = (
                "a file's name"
                if name in ("files", "file", "model", "shards", "pool")
                else spelled(name)
            )
            raise WumbrError(f"{what} is empty; give it a value, or check the variable that has it")
