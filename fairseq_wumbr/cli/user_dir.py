"""`wumbr user-dir`: the folder to give to fairseq's `--user-dir`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no options."""


def run(args: argparse.Namespace) -> None:
    print(Path(__file__).parents[1])
