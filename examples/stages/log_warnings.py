"""The warnings in steps' logs, for the terminal and the report."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

# A warning as `wumbr` and the stages write it, or as fairseq's commands do.
_WARNING = re.compile(r"(?:WARNING: |[-\d :]+ \| WARNING \| \S+ \| )(.+)")
_OF_AN_EPOCH = re.compile(r".*?((?:checkpoint\d+|crash)\.pt): (.+)")
# Of each step's warnings, so many are passed on, each up to so many characters.
MOST_WARNINGS, MOST_CHARACTERS = 5, 500


def warn(message: str) -> None:
    print(f"WARNING: {message}", file=sys.stderr, flush=True)


def read_warnings(log: Path) -> list[str]:
    """Each message once. Of the warnings about saved epochs, only the best epoch's count."""
    best = (log.parent / "best.pt").resolve().name
    found: dict[str, None] = {}
    if log.is_file():
        with log.open(encoding="utf-8", errors="replace") as lines:
            for warning in filter(None, map(_WARNING.match, lines)):
                epoch = _OF_AN_EPOCH.match(warning[1])
                if epoch is None or epoch[1] == best:
                    found[(epoch[2] if epoch else warning[1])[:MOST_CHARACTERS]] = None
    if len(found) > MOST_WARNINGS:
        return [*list(found)[:MOST_WARNINGS], "there are more warnings in the log"]
    return list(found)


def summarise(warnings: Mapping[str, Sequence[str]]) -> list[str]:
    """From each step's warnings to one line for each message, which names its steps."""
    steps: dict[str, list[str]] = {}
    for step, messages in warnings.items():
        for message in messages:
            steps.setdefault(message, []).append(step)
    lines = []
    for message, names in steps.items():
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        lines.append(f"{', '.join(names[:4])}{more}: {message}")
    return lines
