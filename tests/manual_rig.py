"""Reads the manual's pages, and runs their `console` blocks as a reader would type them."""

import re
from dataclasses import dataclass

from harness import ROOT, run

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]

# A prompt, a command whose lines may end in a backslash, and all up to the next prompt.
_STEP = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_END = "\x1e"


@dataclass(frozen=True)
class Step:
    """`shown` is the standard output on the page, and `printed` that of this run."""

    command: str
    shown: str
    printed: str


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def follow(page, folder):
    """Run the page's commands in one shell, which stops at the first that fails."""
    steps = [step for block in blocks(page, "console") for step in _STEP.findall(block)]
    assert steps, f"{page} has no commands"
    script = "".join(f"{command}\nprintf '{_END}'\n" for command, _ in steps)
    done = run("bash", "-e", "-o", "pipefail", "-c", script, cwd=folder)
    outputs = done.stdout.split(_END)[:-1]
    return [Step(*step, printed) for step, printed in zip(steps, outputs, strict=True)]
