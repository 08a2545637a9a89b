"""How sampling time grows with sentences, M and N, and a large ensemble under a memory budget.

    python benchmarks/speed/decoding_scale.py BIN SMALL_CHECKPOINT PAPER_SIZE_CHECKPOINT

The growth rows leave out the utility, whose pairs grow with (M N)².
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from decoding_data import excerpt
from decoding_job import Job, measure


def print_growth(args: argparse.Namespace, folder: Path) -> None:
    data = {
        100: excerpt(args.data, folder / "few", 100),
        1000: excerpt(args.data, folder / "many", 1000, "train"),
        10000: excerpt(args.data, folder / "most", 10000, "train"),
    }
    # Sentences, members and samples; then the same with ten times one of them.
    pairs = (
        ((1000, 1, 4), (10000, 1, 4)),
        ((100, 4, 20), (100, 40, 20)),
        ((100, 1, 20), (100, 1, 200)),
    )
    print("| Sentences | M | N | Seconds | Growth | Peak MB |\n|--:|--:|--:|--:|--:|--:|")
    for pair in pairs:
        seconds = []
        for sentences, members, size in pair:
            job = Job("command", str(data[sentences]), args.small, members=members, size=size)
            timing = measure(replace(job, flags=("--mbr-utility", "none")))
            seconds.append(timing.seconds)
            print(
                f"| {sentences:,} | {members} | {size} | {timing.seconds:.1f}"
                f" | {timing.seconds / seconds[0]:.1f}× | {timing.megabytes:,.0f} |",
                flush=True,
            )


def print_budget(args: argparse.Namespace, folder: Path) -> None:
    print(f"\n| Paper-size, --mbr-memory {args.memory:g} | M | N | Seconds | Peak MB |")
    print("|---|--:|--:|--:|--:|")
    data = excerpt(args.data, folder / "one", 1)
    large = Job("command", str(data), args.large, flags=("--mbr-memory", str(args.memory)))
    for members, size in ((1, 1), (32, 20), (32, 256)):
        timing = measure(replace(large, members=members, size=size))
        cells = members, size, f"{timing.seconds:.1f}", f"{timing.megabytes:,.0f}"
        print("| one sentence |", " | ".join(map(str, cells)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    for name in ("small", "large"):
        parser.add_argument(name)
    parser.add_argument("--memory", type=float, default=1.5, help="the budget, in GB")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        print_growth(args, Path(folder))
        print_budget(args, Path(folder))


if __name__ == "__main__":
    main()
