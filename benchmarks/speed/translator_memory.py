"""A `Translator`'s resident memory over many calls, each with another sentence. Linux only.

python benchmarks/speed/translator_memory.py BIN CHECKPOINT SPM_MODEL TEXT [--calls 10000]
"""

import argparse
import itertools
import resource
from pathlib import Path

from fairseq_wumbr import Translator

ROWS = 10


def resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("data", "checkpoint", "sentencepiece_model", "text"):
        parser.add_argument(name)
    parser.add_argument("--calls", type=int, default=10_000)
    args = parser.parse_args()

    translator = Translator(
        args.checkpoint,
        args.data,
        beam=2,
        sampling=True,
        sentencepiece_model=args.sentencepiece_model,
        flags=["--posterior-samples", "2"],
    )
    sources = itertools.cycle(Path(args.text).read_text(encoding="utf-8").splitlines())
    print("| Calls | Resident MB |\n|--:|--:|")
    for call in range(1, args.calls + 1):
        translator.translate([next(sources)])
        if call == 1 or call % max(args.calls // ROWS, 1) == 0:
            print(f"| {call:,} | {resident_megabytes():.1f} |", flush=True)


if __name__ == "__main__":
    main()
