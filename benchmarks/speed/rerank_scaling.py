"""Time and peak memory of `wumbr rerank` as the input grows, up to the largest pool allowed.

    python benchmarks/speed/rerank_scaling.py DATA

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


def write(path, lines):
    # Lines are streamed to the file, since a child's peak memory starts from its parent's.
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path


def rerank(*args):
    """Its seconds, its seconds of processor time, and its peak megabytes."""
    command = [Path(sys.executable).with_name("wumbr"), "rerank", *map(str, args)]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def measure(work, path, lines, *flags):
    seconds, _, megabytes = rerank(write(path, lines), *flags)
    print(f"| {work} | {seconds:.1f} | {megabytes:.0f} |", flush=True)


def cost_of_checks(work, *args):
    """The least of five runs on one thread, with the checks and with all of them turned off."""
    off = "--format", "text", "--force", "--tokenize", "13a"
    runs = [[rerank(*args, "--threads", 1, *flags)[1] for flags in (off, ())] for _ in range(5)]
    without, checked = map(min, zip(*runs, strict=True))
    print(f"| {work} | {without:.1f} | {checked:.1f} | {checked / without - 1:+.1%} |", flush=True)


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
            flags = "-n", 10_000, "--force", "--utility", utility  # its lines are of many sources
            measure(f"one pool of 10,000, {utility}", path, lines, *flags)

        print("\n| 100,000 sources | Unchecked (s) | Checked (s) | Cost |\n|---|--:|--:|--:|")
        lists = write(path, islice(cycle(texts), 100_000 * SIZE))
        cost_of_checks(f"one file with {SIZE} lines for each", lists, "-n", SIZE)
        files = [
            write(Path(folder, f"system{k}"), islice(cycle(texts[k::SIZE]), 100_000))
            for k in range(4)
        ]
        sources = (data / "tatoeba/source.en").read_text(encoding="utf-8").split("\n")[:2500]
        source = write(Path(folder, "source"), islice(cycle(sources), 100_000))
        cost_of_checks("four systems and their source", *files, "--source", source)


if __name__ == "__main__":
    main()
