"""How sampling time grows with sentences, M and N, and a large ensemble under a memory budget.

    python benchmarks/decoding_scale.py BIN SMALL_CHECKPOINT PAPER_SIZE_CHECKPOINT

The growth rows leave out the utility, whose pairs grow with (M N)².
"""

import argparse
from dataclasses import replace

from decoding_side import Job, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("data", "small", "large"):
        parser.add_argument(name)
    parser.add_argument("--memory", type=float, default=1.5, help="the budget, in GB")
    args = parser.parse_args()

    small = Job("ours", args.data, args.small, 100, 2048, flags="--mbr-utility none")
    usual = {
        "sentences": replace(small, sentences=1000, members=1, size=4, subset="train"),
        "members": small,
        "size": replace(small, members=1),
    }
    print("| Sentences | M | N | Seconds | Growth | Peak MB |\n|--:|--:|--:|--:|--:|--:|")
    for name, job in usual.items():
        jobs = job, replace(job, **{name: 10 * getattr(job, name)})
        timings = list(map(measure, jobs))
        for each, timing in zip(jobs, timings, strict=True):
            growth = timing.seconds / timings[0].seconds
            print(
                f"| {each.sentences:,} | {each.members} | {each.size} | {timing.seconds:.1f}"
                f" | {growth:.1f}× | {timing.megabytes:,.0f} |",
                flush=True,
            )

    print(f"\n| Paper-size, --mbr-memory {args.memory:g} | M | N | Seconds | Peak MB |")
    print("|---|--:|--:|--:|--:|")
    large = Job("ours", args.data, args.large, 1, 2048, flags=f"--mbr-memory {args.memory}")
    for members, size in ((1, 1), (32, 20), (32, 256)):
        timing = measure(replace(large, members=members, size=size))
        cells = members, size, f"{timing.seconds:.1f}", f"{timing.megabytes:,.0f}"
        print("| one sentence |", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
