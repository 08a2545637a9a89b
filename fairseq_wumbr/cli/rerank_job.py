"""`wumbr rerank`: read, decide, print."""

import argparse
import json
import os
import sys
import time
from contextlib import ExitStack
from typing import Any

from fairseq_wumbr.cli.deciding import Decider, Outcome
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import check_count
from fairseq_wumbr.formats.matrix_file import matrix_writer
from fairseq_wumbr.formats.pool_file import PoolWriter, pool_writer
from fairseq_wumbr.formats.printing import Layout, print_lines

JSON_VERSION = 1


def rerank_files(args: argparse.Namespace) -> None:
    decider = Decider(args)
    _check_flags(args, decider)
    tally = _Tally()
    layout = None
    with ExitStack() as outputs:
        summary = args.json and outputs.enter_context(atomic_path(args.json))
        writer = args.output and outputs.enter_context(pool_writer(args.output))
        matrices = args.matrices and outputs.enter_context(matrix_writer(args.matrices))
        for batch in decider.decide(decider.sentences(), matrices=bool(matrices)):
            layout = layout or Layout(args.print, args.nbest, _pool_size(batch, args.samples))
            lines = []
            for outcome in batch:
                sentence = outcome.sentence
                if sentence.skipped:
                    lines += layout.blank_lines(sentence.pool.id)
                else:
                    lines += layout.lines(outcome.decision, outcome.abstained, sentence.where)
                if writer:
                    _write(outcome, writer)
                if outcome.decision.matrix is not None:
                    matrices.write(sentence.pool.id, outcome.decision.matrix)
                tally.add(outcome)
            print_lines(lines)
        if summary:
            summary.write_text(tally.as_json(decider.signature), encoding="utf-8")
    print(f"signature: {decider.signature}", file=sys.stderr)
    print(tally.summary(abstaining=decider.threshold is not None), file=sys.stderr)


def _pool_size(batch: list[Outcome], samples: int | None) -> int:
    """The hypotheses that each source should have, going by the first that was translated."""
    first = next((each for each in batch if not each.sentence.skipped), batch[0]).sentence
    return samples * first.members if samples else len(first.pool.hypotheses)


def _write(outcome: Outcome, writer: PoolWriter) -> None:
    sentence = outcome.sentence
    shared: dict[str, Any] = {
        "signature": outcome.signature,
        "total": sentence.total,
        "checkpoints": sentence.checkpoints,
        "original_id": sentence.original_id,
    }
    if sentence.skipped:
        writer.write_skipped(sentence.pool.id, **shared)
    else:
        writer.write(outcome.decision, abstained=outcome.abstained, **shared)


def _check_flags(args: argparse.Namespace, decider: Decider) -> None:
    check_count(args.nbest, f"--nbest {args.nbest}")
    if args.print == "hypotheses" and (args.abstain or args.nbest > 1):
        raise WumbrError("--print hypotheses prints them all; drop --abstain and --nbest")
    written: dict[str, str] = {}
    outputs = {"--output": args.output, "--json": args.json, "--matrices": args.matrices}
    for flag, path in outputs.items():
        refuse_replacing_input(path, flag, decider.inputs)
        if path and (first := written.setdefault(os.path.realpath(path), flag)) != flag:
            raise WumbrError(f"{flag} and {first} both name {path}; name two files")
    for flag, given in (("--word-confidence", args.word_confidence), ("--features", args.features)):
        if given and args.output is None:
            raise WumbrError(
                f"{flag} adds to the pool file, so it needs --output; `wumbr explain` shows the "
                "same on the screen"
            )


class _Tally:
    """Counts, with progress lines at growing intervals: they suit a terminal and a job's log."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._due = 1.0
        self._sentences = self._comparisons = self._abstentions = self._skipped = 0
        self._confidence = dict.fromkeys(("best", "mean", "disagreement", "predicted"), 0.0)

    def add(self, outcome: Outcome) -> None:
        self._sentences += 1
        if outcome.sentence.skipped:
            self._skipped += 1
            return
        decided = self._sentences - self._skipped
        self._comparisons += outcome.decision.comparisons
        self._abstentions += outcome.abstained
        for name, mean in list(self._confidence.items()):
            if (value := getattr(outcome.decision.confidence, name)) is None:
                del self._confidence[name]
            else:
                self._confidence[name] += value / decided - mean / decided
        if (seconds := self._seconds) >= self._due:
            self._due = seconds + min(seconds, 30)
            total = outcome.sentence.total
            whole = f" of {total:,}" if total else ""
            print(f"{self._sentences:,}{whole} sentences in {seconds:.0f} s", file=sys.stderr)

    def summary(self, abstaining: bool) -> str:
        abstentions = f", {self._abstentions:,} abstained" if abstaining else ""
        skipped = f", {self._skipped:,} skipped" if self._skipped else ""
        return (
            f"{self._sentences:,} sentences{skipped}{abstentions}, {self._comparisons:,} "
            f"comparisons, {self._seconds:.2f} s"
        )

    def as_json(self, signature: str) -> str:
        fields = {
            "version": JSON_VERSION,
            "signature": signature,
            "sentences": self._sentences,
            "abstained": self._abstentions,
            **({"skipped": self._skipped} if self._skipped else {}),
            "comparisons": self._comparisons,
            "seconds": round(self._seconds, 3),
            "confidence": self._confidence,
        }
        return json.dumps(fields, indent=2) + "\n"

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._start
