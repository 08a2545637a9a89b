"""What each --mbr-precision does to the time and the BLEU of a beam search of 5.

    python benchmarks/speed/decoding_precision.py BIN CHECKPOINT [--sentences 1000]

The references are those that fairseq-generate prints, and the interval is a paired one, at 95%.
A precision that this processor cannot speed up is refused, and its row gives the reason.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from decoding_data import excerpt, printed_lines
from decoding_job import Job, measure
from measuring import JobError

from fairseq_wumbr.evaluation.bootstrap import interval, resampled
from fairseq_wumbr.evaluation.metrics import make_scorer
from fairseq_wumbr.evaluation.options import MetricOptions


def bleu_change(ours: list[str], exact: list[str], references: list[str]) -> str:
    scores = make_scorer("bleu", [references], None, MetricOptions())([ours, exact])
    resamples = resampled({"ours": scores[0], "exact": scores[1]})
    low, high = interval(resamples["ours"] - resamples["exact"])
    change = scores[0].corpus - scores[1].corpus
    return f"{scores[0].corpus:.2f} | {change:+.2f} [{low:+.2f}, {high:+.2f}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoint")
    parser.add_argument("--sentences", type=int, default=1000)
    args = parser.parse_args()

    print("| Precision | Seconds | Same output | BLEU | Change |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        data = excerpt(args.data, Path(folder, "test"), args.sentences)
        printed = data / "printed.txt"
        job = Job("command", str(data), args.checkpoint, sampling=False, members=0, size=5)
        job = replace(job, flags=("--mbr-utility", "none", "--cpu"), printed=str(printed))
        outputs = {}
        for precision in ("float32", "bfloat16", "int8"):
            try:
                seconds = measure(replace(job, precision=precision)).seconds
            except JobError as failure:
                reason = failure.errors.strip().rpartition("\n")[2]
                if f"--mbr-precision {precision}" not in reason:
                    raise
                print(f"| {precision} | refused ({reason}) | | | |", flush=True)
                continue
            ours = outputs[precision] = printed_lines(printed, "D")
            exact = outputs["float32"]
            same = sum(one == other for one, other in zip(ours, exact, strict=True)) / len(exact)
            cell = bleu_change(ours, exact, printed_lines(printed, "T"))
            print(f"| {precision} | {seconds:.1f} | {same:.0%} | {cell} |", flush=True)


if __name__ == "__main__":
    main()
