"""What the import hook costs other Python programs, and how soon `wumbr rerank --help` answers.

    python benchmarks/start_up.py

The hook's file is read even when the hook is switched off, so its cost is measured in two parts:
importing it, by Python's own count, and passing every later import through it.
"""

import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 41
# Some hundreds of modules, each of which the hook is asked about.
PROGRAM = "import numpy, asyncio, unittest, email.message"


def seconds(*command: object, switched_off: bool = False) -> float:
    env = {**os.environ, "WUMBR_NO_HOOK": str(int(switched_off))}
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), env=env, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def import_seconds() -> float:
    command = [sys.executable, "-X", "importtime", "-c", "pass"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    (microseconds,) = re.findall(r"(\d+) \| +fairseq_wumbr_hook$", report, re.M)
    return int(microseconds) / 1e6


def main() -> None:
    program = sys.executable, "-c", PROGRAM
    wumbr = Path(sys.executable).with_name("wumbr")
    rows = {
        "importing the hook": import_seconds,
        f"`{PROGRAM}`, hook off": lambda: seconds(*program, switched_off=True),
        "the same, hook on": lambda: seconds(*program),
        "`wumbr rerank --help`": lambda: seconds(wumbr, "rerank", "--help"),
    }
    rounds = [[work() for work in rows.values()] for _ in range(ROUNDS)]
    print("| Work | Median, ms |\n|---|--:|")
    for name, times in zip(rows, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {1000 * statistics.median(times):.1f} |")


if __name__ == "__main__":
    main()
