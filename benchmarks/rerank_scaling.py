"""Time and peak memory of `wumbr rerank` as the input grows, up to the largest pool allowed.

    python benchmarks/rerank_scaling.py DATA

DATA holds tatoeba/beam10.fr, ten hypotheses for each of 2,500 sources, which is repeated as needed.
Its lines also make the large pool, where a number after each keeps them distinct.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

SIZE = 10


def measure(work, path, lines, *flags):
    # Lines are streamed to the file, since a child's peak memory starts from its parent's.
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
    command = [Path(sys.executable).with_name("wumbr"), "rerank", path, *map(str, flags)]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"| {work} | {time.perf_counter() - start:.1f} | {megabytes:.0f} |", flush=True)


def records(texts, ids):
    for number in ids:
        start = number * SIZE % len(texts)
        hypotheses = [{"text": text} for text in texts[start : start + SIZE]]
        yield json.dumps({"id": number, "hypotheses": hypotheses})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    texts = (data / "tatoeba/beam10.fr").read_text(encoding="utf-8").split("\n")[:25_000]

    print("| Input | Time (s) | Peak memory (MB) |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        for sources in (10_000, 100_000):
            lines = islice(cycle(texts), sources * SIZE)
            measure(f"{sources:,} sources × {SIZE}, plain text", path, lines, "-n", SIZE)
        for sources in (10_000, 100_000):
            lines = records(texts, reversed(range(sources)))
            measure(f"{sources:,} sources × {SIZE}, pool file in reverse order", path, lines)
        for utility in ("bleu", "chrf++"):
            lines = (f"{text} {number}" for number, text in enumerate(texts[:10_000]))
            # Without --format, those numbers would be taken for ids, and the file refused.
            flags = "--format", "text", "-n", 10_000, "--utility", utility
            measure(f"one pool of 10,000, {utility}", path, lines, *flags)


if __name__ == "__main__":
    main()
