"""The command line after parsing: its words again, for a message, and values left empty."""

import argparse
from functools import partial

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.formats.flag_words import flag_words


def remember_command(parser: argparse.ArgumentParser) -> None:
    """Let `command_words` know the flags of `parser`, those that are added later too."""
    parser.set_defaults(spell_command=partial(_words, parser))


def command_words(args: argparse.Namespace) -> list[str]:
    """A command that means what the user typed."""
    words: list[str] = args.spell_command(args)
    return words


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


def _words(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[str]:
    files, flags = [], []
    # argparse has no public list of a parser's arguments.
    for action in parser._actions:
        value = getattr(args, action.dest, action.default)
        if value == action.default:
            continue
        for each in value if isinstance(value, list) else [value]:
            if not action.option_strings:
                files.append(f"./{each}" if each.startswith("-") and each != "-" else each)
            else:
                flags += flag_words(action.option_strings[-1], True if action.nargs == 0 else each)
    return [*parser.prog.split(), *files, *flags]
