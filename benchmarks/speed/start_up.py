"""What the import hook costs other Python programs, and how soon the commands answer.

    python benchmarks/speed/start_up.py [BIN CHECKPOINT...]

Each IVON checkpoint of the data in BIN adds rows for a whole run of fairseq-generate on one test
sentence, with a search of two steps. The file is in the system's cache after the first round.

The hook's file is read even when the hook is switched off, so its cost is measured in two parts:
importing it, by Python's own count, and passing every later import through it.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from decoding_data import excerpt

ROUNDS = 41
# Some hundreds of modules, each of which the hook is asked about.
PROGRAM = "import numpy, asyncio, unittest, email.message"
GENERATE_ROUNDS = 5
OURS = "--mbr-aggregation seq --posterior-samples"
SIDES = {"stock": "", "ours, the mean": f"{OURS} 0", "ours, 4 draws": f"{OURS} 4"}


def seconds(*command: object, switched_off: bool = False) -> float:
    env = {**os.environ, "WUMBR_NO_HOOK": str(int(switched_off))}
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def import_seconds() -> float:
    command = [sys.executable, "-X", "importtime", "-c", "pass"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    (microseconds,) = re.findall(r"(\d+) \| +fairseq_wumbr_hook$", report, re.M)
    return int(microseconds) / 1e6


def generate_rows(data: Path, checkpoint: Path) -> dict[str, Callable[[], float]]:
    command = Path(sys.executable).with_name("fairseq-generate"), data, "--path", checkpoint
    flags = "--beam 1 --max-len-b 1 --num-workers 0 --remove-bpe sentencepiece"
    name = f"`fairseq-generate`, {checkpoint} ({checkpoint.stat().st_size / 1e6:.0f} MB)"
    return {
        f"{name}, {side}": partial(seconds, *command, *f"{flags} {own}".split())
        for side, own in SIDES.items()
    }


def print_medians(rows: dict[str, Callable[[], float]], count: int) -> None:
    rounds = [[work() for work in rows.values()] for _ in range(count)]
    for name, times in zip(rows, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {1000 * statistics.median(times):,.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("checkpoints", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, help=f"instead of {ROUNDS} and {GENERATE_ROUNDS}")
    args = parser.parse_args()
    if args.data and not args.checkpoints:
        parser.error("name a checkpoint after the data")

    program = sys.executable, "-c", PROGRAM
    wumbr = Path(sys.executable).with_name("wumbr")
    rows = {
        "importing the hook": import_seconds,
        f"`{PROGRAM}`, hook off": lambda: seconds(*program, switched_off=True),
        "the same, hook on": lambda: seconds(*program),
        "`wumbr rerank --help`": lambda: seconds(wumbr, "rerank", "--help"),
    }
    print("| Work | Median, ms |\n|---|--:|")
    print_medians(rows, args.rounds or ROUNDS)
    for checkpoint in args.checkpoints:
        with tempfile.TemporaryDirectory() as folder:
            data = excerpt(args.data, Path(folder, "bin"), 1)
            print_medians(generate_rows(data, checkpoint), args.rounds or GENERATE_ROUNDS)


if __name__ == "__main__":
    main()
