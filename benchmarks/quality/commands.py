"""Runs the real commands for the benchmarks in this folder, each with one thread."""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

WUMBR = Path(sys.executable).with_name("wumbr")


def run(*command: object) -> str:
    """What the command prints. If it fails, the benchmark ends with its error."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "LOGLEVEL": "ERROR"}
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def rerank(*words: object) -> list[str]:
    """The lines that `wumbr rerank` prints."""
    return run(WUMBR, "rerank", *words).split("\n")[:-1]


def write_lines(path: Path, lines: Iterable[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path
