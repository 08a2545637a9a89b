"""Our decoder beside stock fairseq and CTranslate2, on the same weights, batches and threads.

    python benchmarks/decoding.py BIN CHECKPOINT [--sentences 1000] [--fp16]

CHECKPOINT is an IVON checkpoint on SentencePiece data. A GPU is used if there is one.
With --repeats the sides take turns, and each is given its median run.
"""

import argparse
from dataclasses import replace

from decoding_side import Job, Timing, measure

# Work -> the peer, the aggregation and the members.
WORK = {
    "seq": ("stock", "seq", 4),
    "tok": ("stock", "tok", 4),
    "one": ("ctranslate2", "seq", 0),
}
SEARCHES = ("sampling", "beam")
HEADER = """\
| Work | Peer | Peer's s | Our s | Ratio | Products' share | Peak MB, peer / ours | Length |
|---|---|--:|--:|--:|--:|--:|--:|"""


def median(timings: tuple[Timing, ...]) -> Timing:
    return sorted(timings, key=lambda timing: timing.seconds)[len(timings) // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data")
    parser.add_argument("checkpoint")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--max-tokens", type=int, default=2048)
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--search", nargs="+", choices=SEARCHES, default=SEARCHES)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()

    print(HEADER)
    for work in args.work:
        peer, aggregation, members = WORK[work]
        for search in args.search:
            job = Job("ours", args.data, args.checkpoint, args.sentences, args.max_tokens)
            job = replace(job, aggregation=aggregation, members=members, fp16=args.fp16)
            job = replace(
                job, sampling=search == "sampling", flags="--mbr-utility none" * (not members)
            )
            turns = [(measure(job), measure(replace(job, side=peer))) for _ in range(args.repeats)]
            ours, theirs = map(median, zip(*turns, strict=True))
            cells = (
                f"`{work}` {search}" if members else f"one member, {search}",
                peer,
                f"{theirs.seconds:.1f}",
                f"{ours.seconds:.1f}",
                f"{theirs.seconds / ours.seconds:.2f}×",
                f"{ours.product_seconds / ours.seconds:.0%}",
                f"{theirs.megabytes:,.0f} / {ours.megabytes:,.0f}",
                f"{theirs.mean_length:.1f}",
            )
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
