"""Times fairseq-generate with our decoder against stock fairseq and CTranslate2.

    python benchmarks/speed/decoding.py BIN CHECKPOINT [--sentences 1000] [--int8] [--fp16]

CHECKPOINT is an IVON checkpoint on SentencePiece data. A GPU is used if there is one.
With --repeats, we and the peer take turns, and the table has the median run of each.

--work chooses the rows:

    default  the built-in rule on one model, against a stock beam of 5
    draws    the same on four draws
    rule     a tuned rule, against a stock beam of 5
    wide     the same with a vocabulary of 32,000
    seq      four members that search separately, against four stock searches
    tok      four members as an ensemble, against stock fairseq's ensemble
    one      one member, against CTranslate2
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from decoding_data import excerpt, printed_lines, widen
from decoding_job import Job, measure
from measuring import Timing, medians

WORK = ("default", "draws", "seq", "tok", "one", "rule", "wide")
SEARCHES = ("sampling", "beam")
# The searches under a tuned rule: the beam size, and the number of sampled pseudo-references.
RECIPES = ((20, 40), (10, 8))
WIDE_VOCABULARY = 32000
DEV_SENTENCES = 50
HEADER = """\
| Work | Peer | Peer, s | Ours, s | Ratio | Peak MB, peer / ours |
|---|---|--:|--:|--:|--:|"""


@dataclass(frozen=True)
class Row:
    work: str
    peer_name: str
    ours: Job
    peer: Job


def with_rule(job: Job, beam: int, references: int, dev: Path) -> Job:
    """The job under a rule that is tuned on `dev`. Only its time is measured, not its quality."""
    search = "--mbr-reference-samples", str(references), "--sampling-epsilon", "0.02"
    job = replace(job, size=beam, flags=search)
    pool, printed, text = (dev / name for name in ("pool.jsonl", "printed.txt", "reference.txt"))
    flags = (*search, "--mbr-output", str(pool))
    measure(replace(job, data=str(dev), flags=flags, printed=str(printed)))
    text.write_text("".join(f"{line}\n" for line in printed_lines(printed, "T")), encoding="utf-8")
    rule = Path(job.data, f"rule{beam}.json")
    tune = [Path(sys.executable).with_name("wumbr"), "tune", pool, "--reference", text]
    subprocess.run([*tune, "--output", rule], check=True, stdout=subprocess.DEVNULL)
    return replace(job, flags=(*search, "--mbr-rule", str(rule)))


def rows(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    data = excerpt(args.data, folder / "test", args.sentences)
    precision = "float16" if args.fp16 else "float32"
    base = Job("command", str(data), args.checkpoint, args.max_tokens, precision=precision)
    for work in args.work:
        if work in ("default", "draws"):
            yield default_row(base, members=4 if work == "draws" else 0)
            continue
        if work in ("rule", "wide"):
            yield from rule_rows(args, base, folder / work, wide=work == "wide")
            continue
        for search in args.search:
            job = replace(base, sampling=search == "sampling")
            if work == "one":
                job = replace(job, members=0, flags=("--mbr-utility", "none"))
                peer = replace(job, side="ctranslate2", flags=())
                yield Row(f"one member, {search}", "CTranslate2", job, peer)
            else:
                job = replace(job, aggregation=work, flags=("--mbr-utility", "bleu"))
                name = "stock, 4 searches" if work == "seq" else "stock ensemble"
                yield Row(f"`{work}` {search}", name, job, replace(job, side="stock", flags=()))


def default_row(base: Job, members: int) -> Row:
    """`--mbr-aggregation seq` alone: on one set of weights, or on an IVON checkpoint's draws."""
    ours = replace(base, sampling=False, size=None, members=members)
    work = f"the built-in rule, {f'{members} draws' if members else 'one model'}"
    return Row(work, "stock command, beam 5", ours, replace(ours, aggregation=None, size=5))


def rule_rows(args: argparse.Namespace, base: Job, folder: Path, wide: bool) -> Iterator[Row]:
    """One model under a tuned rule, against the stock command with a beam of 5."""
    base = replace(base, aggregation="tok", members=0, sampling=False)
    dev = excerpt(args.data, folder / "dev", DEV_SENTENCES, "valid")
    recipes, note = RECIPES, ""
    if wide:
        data = excerpt(args.data, folder / "test", args.sentences)
        widen(dev, Path(args.checkpoint), WIDE_VOCABULARY)
        checkpoint = widen(data, Path(args.checkpoint), WIDE_VOCABULARY)
        base = replace(base, data=str(data), checkpoint=str(checkpoint))
        recipes, note = RECIPES[-1:], f", vocabulary of {WIDE_VOCABULARY:,}"
    for beam, references in recipes:
        work = f"rule, beam {beam} with {references} references{note}"
        stock = replace(base, aggregation=None, size=5)
        yield Row(work, "stock command, beam 5", with_rule(base, beam, references, dev), stock)


def in_int8(row: Row) -> Row:
    """The same row in int8. Stock fairseq has no int8, so as a peer it stays in float32."""
    peer = replace(row.peer, precision="int8") if row.peer.side == "ctranslate2" else row.peer
    return Row(f"{row.work}, int8", row.peer_name, replace(row.ours, precision="int8"), peer)


def print_row(row: Row, timings: dict[Job, Timing]) -> None:
    ours, peer = timings[row.ours], timings[row.peer]
    print(
        f"| {row.work} | {row.peer_name} | {peer.seconds:.1f} | {ours.seconds:.1f}"
        f" | {peer.seconds / ours.seconds:.2f}× | {peer.megabytes:,.0f} / {ours.megabytes:,.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoint")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--max-tokens", type=int, default=2048)
    precisions = parser.add_mutually_exclusive_group()
    precisions.add_argument("--fp16", action="store_true")
    precisions.add_argument("--int8", action="store_true", help="each row in int8 too")
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--search", nargs="+", choices=SEARCHES, default=SEARCHES)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()

    print(HEADER)
    with tempfile.TemporaryDirectory() as folder:
        for row in rows(args, Path(folder)):
            together = [row, in_int8(row)] if args.int8 else [row]
            jobs = dict.fromkeys(job for each in together for job in (each.ours, each.peer))
            timings = medians(measure, list(jobs), args.repeats)
            for each in together:
                print_row(each, timings)


if __name__ == "__main__":
    main()
