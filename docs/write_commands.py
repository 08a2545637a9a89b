"""Writes commands.md from the declarations of the flags.

Run `python docs/write_commands.py` after changing a flag or its help.
"""

import argparse
import importlib
import re
from collections.abc import Iterator
from pathlib import Path

from fairseq.dataclass.utils import gen_parser_from_dataclass

from fairseq_wumbr.cli.main import COMMANDS
from fairseq_wumbr.mbr.settings import OPTIONS
from fairseq_wumbr.plugin.generation.flags import MbrFlags
from fairseq_wumbr.plugin.training.optimizer import IVONConfig

PAGE = Path(__file__).with_name("commands.md")
OPENING = """\
# Commands

Every flag, with the text that `--help` prints. [Concepts](concepts.md) defines the terms, and each
command links to a guide with examples. `python docs/write_commands.py` writes this page from the
flags' declarations, so change those and not this file.
"""
# If a command shares more flags than this with an earlier one, it lists only their names.
MOST_REPEATED = 2
GENERATE = "fairseq-generate and fairseq-interactive"
# In the order of the page. The first command that has a flag describes it.
GUIDES = {
    "wumbr rerank": "rerank.md",
    GENERATE: "decode.md",
    "wumbr translate": "decode.md#raw-text",
    "wumbr import": "published.md",
    "wumbr preprocess": "published.md#binarised-data",
    "wumbr evaluate": "evaluate.md",
    "wumbr tune": "rules.md",
    "wumbr explain": "confidence.md",
    "wumbr abstain": "confidence.md#abstain",
    "wumbr merge": "decode.md#long-jobs",
    "fairseq-train": "ivon.md",
    "wumbr inspect": "ivon.md#inspect",
    "wumbr export": "ivon.md#export",
    "wumbr report": "pipelines.md",
    "wumbr user-dir": "install.md",
}


def fairseq_parser(command: str, description: str, flags: object) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(command, description=description)
    gen_parser_from_dataclass(parser, flags)
    # argparse has no public list of a parser's arguments.
    for action in parser._actions:
        option = OPTIONS.get(action.dest.removeprefix("mbr_"))
        action.metavar = None if action.choices else (option and option.metavar) or "VALUE"
    return parser


def parsers() -> Iterator[tuple[argparse.ArgumentParser, str]]:
    """Each command with its guide. A command with subcommands stands for those."""
    commands = [
        fairseq_parser("fairseq-train", "our flags, which need `--optimizer ivon`", IVONConfig()),
        fairseq_parser(
            GENERATE, "our flags, which need `--mbr-aggregation` or `--mbr-rule`", MbrFlags()
        ),
    ]
    for name, description in COMMANDS.items():
        parser = argparse.ArgumentParser(f"wumbr {name}", description=description)
        importlib.import_module(f"fairseq_wumbr.cli.{name.replace('-', '_')}").add_arguments(parser)
        commands.append(parser)
    for parser in sorted(commands, key=lambda each: list(GUIDES).index(each.prog)):
        groups = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
        for command in groups[0].choices.values() if groups else [parser]:
            yield command, GUIDES[parser.prog]


def row(action: argparse.Action) -> str:
    value = action.metavar or action.dest.upper()
    if isinstance(value, tuple):
        value = " ".join(value)
    if action.choices and not action.metavar:
        value = "{" + ",".join(map(str, action.choices)) + "}"
    forms = {0: "", "?": f"[{value}]", "+": f"{value}...", "*": f"[{value}...]"}
    usage = f"{', '.join(action.option_strings)} {forms.get(action.nargs, value)}".strip()
    text = (action.help or "") % vars(action)
    if action.required and action.option_strings:
        text += " (required)"
    text = re.sub(r"([|*<\[])", r"\\\1", text)  # what Markdown would take for its own
    text = re.sub(r"(?<!\S)--[a-z][a-z-]*", r"`\g<0>`", text)
    return f"| `{usage}` | {text} |"


def section(parser: argparse.ArgumentParser, guide: str, described: dict[str, str]) -> list[str]:
    """`described` maps each flag so far to the first command that had it."""
    actions = [a for a in parser._actions if a.dest != "help" and a.help != argparse.SUPPRESS]
    actions.sort(key=lambda action: bool(action.option_strings))
    by_command: dict[str, list[argparse.Action]] = {}
    for action in actions:
        if action.option_strings:
            # fairseq's --mbr-utility is the same flag as wumbr's --utility.
            flag = row(action).replace("`--mbr-", "`--", 1)
            by_command.setdefault(described.setdefault(flag, parser.prog), []).append(action)

    pointers = []
    for command, shared in by_command.items():
        if command != parser.prog and len(shared) > MOST_REPEATED:
            names = ", ".join(f"`{max(each.option_strings, key=len)}`" for each in shared)
            pointers.append(f"As in [`{command}`](#{command.replace(' ', '-')}): {names}.\n")
            actions = [action for action in actions if action not in shared]

    about = parser.description or ""
    parts = [f"## {parser.prog}\n\n{about[0].upper()}{about[1:]}. [Guide]({guide}).\n"]
    if actions:
        parts.append("\n".join(["| Argument | Meaning |", "|---|---|", *map(row, actions), ""]))
    return parts + pointers


def page() -> str:
    parts, described = [OPENING], {}
    for parser, guide in parsers():
        parts += section(parser, guide, described)
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
