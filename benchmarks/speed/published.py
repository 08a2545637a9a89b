"""Times a published model against transformers, stock fairseq, CTranslate2 and mbrs, on the CPU.

    python benchmarks/speed/published.py DATA FOLDER [--threads 2] [--work beam memory]

DATA holds wmt14/newstest2014.en, which is cut into passages. FOLDER keeps each side's copy of the
models, so that they are converted only once. All sides have the same threads, sources and n-gram
blocking, and sample from the whole vocabulary. Every output is forced to one length, which is
checked. Only the time to the first line includes loading. A ratio is the peer's time over ours.

--work chooses the rows. All but the last two are for facebook/bart-large-cnn:

    samples       20 samples for each source, against transformers
    beam          a beam of 5, against transformers and stock fairseq
    int8-samples  20 samples in int8, against CTranslate2 in int8
    int8-beam     a beam of 5, likewise
    mbr           20 samples and MBR with chrF, against mbrs
    first-line    from the command to its output for one sentence, against a transformers script
    memory        our peak memory in the first two rows
    nllb-samples  the first row, with random weights of NLLB-600M's shape
    nllb-memory   our peak memory in that row
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import published_models
from measuring import Timing, medians
from published_job import BEAM, SAMPLES, WARM_UP, Job, measure

NAMES = {"fairseq": "stock fairseq", "ctranslate2": "CTranslate2"}
# Our peak memory should stay below this multiple of the weights, plus this many gigabytes.
MEMORY_FACTOR, MEMORY_EXTRA = 1.3, 0.6
HEADER = """\
| Model | Work | Peer | Peer's | Ours | Ratio | Target | Met |
|---|---|---|--:|--:|--:|--:|---|"""


@dataclass(frozen=True)
class Row:
    """We should be `target` times as fast as the side `peer`. Without one, the row is of memory."""

    label: str
    ours: Job
    peer: str | None = None
    target: float = 1

    def peer_jobs(self) -> list[Job]:
        """CTranslate2 can give its threads one batch, or a batch each. The faster way counts."""
        if self.peer is None:
            return []
        workers = {1, self.ours.threads} if self.peer == "ctranslate2" else {1}
        return [replace(self.ours, side=self.peer, workers=count) for count in sorted(workers)]


def passages(data: Path, count: int, words: int) -> tuple[str, ...]:
    """Runs of whole sentences from evenly spread places, each ending once it has `words` words."""
    lines = (data / "wmt14/newstest2014.en").read_text(encoding="utf-8").splitlines()
    found = []
    for place in range(count):
        passage: list[str] = []
        for line in lines[place * len(lines) // count :]:
            passage += line.split()
            if len(passage) >= words:
                break
        found.append(" ".join(passage))
    return tuple(found)


def rows_by_work(args: argparse.Namespace) -> dict[str, list[Row]]:
    sources = passages(args.data, args.passages, args.words)
    beam = Job("ours", str(args.folder / "bart"), sources, args.length, args.threads, args.cpu_time)
    samples = replace(beam, sampling=True, sources=passages(args.data, args.sampled, args.words))
    int8_samples, int8_beam = (replace(job, precision="int8") for job in (samples, beam))
    first_line = replace(beam, first_line=True, sources=(WARM_UP,))
    nllb = replace(samples, folder=str(args.folder / "nllb"))
    sampling, searching = f"{SAMPLES} samples", f"beam {BEAM}"
    return {
        "samples": [Row(sampling, samples, "transformers", 3)],
        "beam": [Row(searching, beam, "transformers", 3), Row(searching, beam, "fairseq", 2)],
        "int8-samples": [Row(f"{sampling}, both in int8", int8_samples, "ctranslate2", 2)],
        "int8-beam": [Row(f"{searching}, both in int8", int8_beam, "ctranslate2", 1.3)],
        "mbr": [Row(f"{sampling} and MBR", replace(samples, mbr=True), "mbrs", 3)],
        "first-line": [Row("from the command to the first line", first_line, "transformers", 0.5)],
        "memory": [Row(sampling, samples), Row(searching, beam)],
        "nllb-samples": [Row(sampling, nllb, "transformers", 3)],
        "nllb-memory": [Row(sampling, nllb)],
    }


def prepare_models(folder: Path, jobs: Sequence[Job]) -> None:
    """Another process converts them, so that its memory is free again before anything is timed."""
    parts = sorted({str(job.part.relative_to(folder)) for job in jobs})
    if subprocess.run([sys.executable, published_models.__file__, folder, *parts]).returncode:
        sys.exit(f"error: the models in {folder} could not be prepared")


def speed_cells(row: Row, timings: dict[Job, Timing]) -> list[str]:
    ours, target = timings[row.ours].seconds, f"{row.target:g}×"
    cells = [row.label, NAMES.get(row.peer, row.peer)]
    peer = min((timings[job].seconds for job in row.peer_jobs() if job in timings), default=None)
    if peer is None:
        return [*cells, "", f"{ours:.1f} s", "", target, ""]
    met = "yes" if peer / ours >= row.target else "no"
    return [*cells, f"{peer:.1f} s", f"{ours:.1f} s", f"{peer / ours:.2f}×", target, met]


def memory_cells(row: Row, timings: dict[Job, Timing]) -> list[str]:
    """The original files hold each weight once, in float32."""
    files = Path(row.ours.original).glob("*.safetensors")
    weights = sum(file.stat().st_size for file in files) / 1e9
    ours, limit = timings[row.ours].megabytes / 1e3, MEMORY_FACTOR * weights + MEMORY_EXTRA
    label = f"peak memory, {row.label}, for {weights:.2f} GB of weights"
    return [
        label,
        "",
        "",
        f"{ours:.2f} GB",
        "",
        f"{limit:.2f} GB",
        "yes" if ours <= limit else "no",
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path)
    add("folder", type=Path)
    add("--work", nargs="+", metavar="NAME", help="default: all")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: all cores")
    add("--passages", type=int, default=8, help="sources of a beam search (default: 8)")
    add("--sampled", type=int, default=4, help="sources to sample for (default: 4)")
    add("--words", type=int, default=150, help="the least words in a source (default: 150)")
    add("--length", type=int, default=32, help="tokens in each output (default: 32)")
    add("--repeats", type=int, default=1, help="runs of each side, whose median counts")
    add("--cpu-time", action="store_true", help="count CPU seconds, as on a busy machine")
    add("--no-peers", action="store_true", help="time only our side")
    add("--prepare", action="store_true", help="only convert the models")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    choices = rows_by_work(args)
    if unknown := set(args.work or ()) - set(choices):
        sys.exit(f"error: there is no --work {min(unknown)}; choose from {', '.join(choices)}")
    rows = [row for name in args.work or choices for row in choices[name]]
    jobs = {row: [row.ours] if args.no_peers else [row.ours, *row.peer_jobs()] for row in rows}
    prepare_models(args.folder, [job for own in jobs.values() for job in own])
    if args.prepare:
        return

    print(HEADER)
    timings: dict[Job, Timing] = {}
    for row in rows:
        timings |= medians(measure, [job for job in jobs[row] if job not in timings], args.repeats)
        cells = speed_cells(row, timings) if row.peer else memory_cells(row, timings)
        print(f"| {row.ours.model.title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
