"""Counts what stock fairseq and we would ask of a GPU, on a simulated one. No GPU is needed.

    python benchmarks/speed/simulated_gpu_counts.py [--only "seq beam"] [--operations]

Each row is a run of `fairseq-generate --fp16` on one batch. The model has six layers a side and a
few updates of IVON on random sentences. It is narrow, which changes the bytes but not the counts.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from gpu_rig import LENGTHS, generate_on, launches, train_six_layers, waits
from simulated_gpu import SimulatedGpu

BEAM = "--beam 20"
SAMPLING = "--beam 20 --nbest 20 --sampling"
SEQ = "--mbr-aggregation seq --posterior-samples 4 --mbr-utility bleu"
TOK = "--mbr-aggregation tok --posterior-samples 4 --mbr-utility bleu"
ROWS = {
    "stock beam": BEAM,
    "stock sampling": SAMPLING,
    "seq beam": f"{SEQ} {BEAM}",
    "tok beam": f"{TOK} {BEAM}",
    "seq sampling": f"{SEQ} {SAMPLING}",
    "tok sampling": f"{TOK} {SAMPLING}",
    "seq epsilon sampling": f"{SEQ} {SAMPLING} --sampling-epsilon 0.02",
    "seq top-k sampling": f"{SEQ} {SAMPLING} --sampling-topk 10",
    "seq top-p sampling": f"{SEQ} {SAMPLING} --sampling-topp 0.9",
}


def report(name: str, gpu: SimulatedGpu, operations: bool) -> None:
    steps = gpu.steps()
    cells = [name, "1" if name.startswith("stock") else "4"]
    for count in (launches, waits):
        totals = list(map(count, steps))
        cells.append(f"{statistics.median_low(totals)} / {max(totals)}")
    last = max(i for i, event in enumerate(gpu.events) if event.name == "_log_softmax")
    cells += [str(waits(gpu.events[last:])), f"{gpu.peak / 1e6:.1f}"]
    print("|", " | ".join(cells), "|", flush=True)
    if operations:
        counts: Counter[str] = Counter()
        for event in max(steps, key=launches):
            counts[event.name + ("" if event.priced else "?")] += event.launches
        print("  ", ", ".join(f"{name} {count}" for name, count in counts.most_common()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument(
        "--operations", action="store_true", help="list the operations of the costliest step"
    )
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")  # fairseq uses much that torch has deprecated
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        checkpoint = train_six_layers(folder)
        print("| Search | Members | Launches a step | Waits a step | Waits at the end | Peak MB |")
        print("|---|--:|--:|--:|--:|--:|")
        for name in args.only:
            gpu, flags = SimulatedGpu(), f"{ROWS[name]} {LENGTHS} --fp16"
            generate_on(gpu, folder, checkpoint, flags, folder / f"{name}.jsonl")
            report(name, gpu, args.operations)


if __name__ == "__main__":
    main()
