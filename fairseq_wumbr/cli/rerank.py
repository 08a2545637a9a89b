"""`wumbr rerank`: choose among stored hypotheses with MBR, and print or write the results."""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from fairseq_wumbr.cli.flags import (
    add_hardware_arguments,
    add_input_arguments,
    add_settings_arguments,
    count,
)
from fairseq_wumbr.cli.progress import Progress
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import check_count
from fairseq_wumbr.formats.outputs import (
    SELF_CONTAINED,
    STYLES,
    Layout,
    corpus_writer,
    matrix_writer,
    print_lines,
    required_source,
)
from fairseq_wumbr.utilities.catalogue import is_function_name

if TYPE_CHECKING:
    from fairseq_wumbr.cli.read_and_decide import Decider, Outcome
    from fairseq_wumbr.formats.pool_file import PoolWriter

# The version of the summary that `--json` writes.
JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)

    selection = parser.add_argument_group("selection")
    add_settings_arguments(selection)
    add = selection.add_argument
    add("--abstain", metavar="FILE", help="apply a threshold from `wumbr abstain fit`")

    add = parser.add_argument_group("output").add_argument
    add("--nbest", type=count, default=1, metavar="K", help="print the K best distinct candidates")
    add(
        "--print",
        choices=STYLES,
        help="text (the default): K lines for each source; tsv: id, confidence and output; nbest: "
        "a Moses n-best list with utilities; pairs: the best and worst candidates, as JSON Lines "
        "for TRL; hypotheses: all of them, the same number for each source",
    )
    add(
        "--corpus",
        nargs=2,
        metavar=("SOURCES", "OUTPUTS"),
        help="write the sources and outputs as a parallel corpus instead of printing, leaving out "
        "those that --abstain rejects",
    )
    add("--output", metavar="FILE", help="also write a pool file, gzipped if its name ends in .gz")
    add("--matrices", metavar="FILE", help="also write each pool's utility matrix to a .npz file")
    add("--json", metavar="FILE", help="also write the summary as JSON, for scripts")
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> None:
    # Imported here, so that `--help` does not wait for NumPy and the readers.
    from fairseq_wumbr.cli.read_and_decide import Decider
    from fairseq_wumbr.formats.pool_file import pool_writer

    style = args.print or (None if args.corpus else "text")
    details = args.output, args.json, args.abstain, args.nbest > 1
    decider = Decider(
        args,
        one_shard=style is None or style in SELF_CONTAINED,
        only_outputs=style not in SELF_CONTAINED and not any(details),
    )
    _check_flags(args, decider)
    tally = _Tally()
    layout = None
    with ExitStack() as outputs:
        summary = args.json and outputs.enter_context(atomic_path(args.json))
        writer = args.output and outputs.enter_context(pool_writer(args.output))
        add_matrix = args.matrices and outputs.enter_context(matrix_writer(args.matrices))
        add_pair = args.corpus and outputs.enter_context(corpus_writer(*args.corpus))
        for batch in decider.decide(decider.sentences(), matrices=bool(add_matrix)):
            if layout is None and style is not None:
                size = _pool_size(batch, args.samples)
                layout = Layout(style, args.nbest, size, batch[0].signature)
            lines = []
            for outcome in batch:
                sentence, decision = outcome.sentence, outcome.decision
                if (add_pair or style == "pairs") and args.source is None:
                    _refuse_unk_in_source(outcome)
                if layout is not None:
                    lines += _lines(outcome, layout, ranked=args.nbest > 1 or style == "pairs")
                if add_pair and not (sentence.skipped or outcome.abstained):
                    add_pair(required_source(decision, "--corpus", sentence.where), decision.output)
                if writer:
                    _write(outcome, writer)
                if decision.matrix is not None:
                    add_matrix(sentence.pool.id, decision.matrix)
                tally.add(outcome)
            print_lines(lines)
        if summary:
            summary.write_text(tally.as_json(decider.signature), encoding="utf-8")
    if layout is not None and layout.score is not None:
        print(f"columns: id, {layout.score}, output", file=sys.stderr)
    print(f"signature: {decider.signature}", file=sys.stderr)
    print(tally.summary(abstaining=decider.threshold is not None), file=sys.stderr)


def _lines(outcome: Outcome, layout: Layout, ranked: bool) -> list[str]:
    """The lines to print for one sentence. `ranked` means that they show more than the winner."""
    sentence = outcome.sentence
    if sentence.skipped:
        return layout.blank_lines(sentence.pool.id)
    if ranked:
        outcome.require_ranking()
    return layout.lines(outcome.decision, outcome.abstained, sentence.where)


def _refuse_unk_in_source(outcome: Outcome) -> None:
    """Keep <unk> out of training data. A source that fairseq rebuilt from tokens may have it."""
    if "<unk>" in (outcome.sentence.pool.source or "") and not outcome.abstained:
        raise WumbrError(
            f"{outcome.sentence.where}: the source has <unk> for a word that the model lacks; give "
            "the raw text with --source"
        )


def _pool_size(batch: list[Outcome], samples: int | None) -> int:
    """How many hypotheses to print for each source: as many as the first translated one has."""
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
    if args.nbest > 1 and (args.print in ("tsv", "pairs") or (args.corpus and not args.print)):
        raise WumbrError("--nbest is for --print text or nbest; drop it")
    written: dict[str, str] = {}
    outputs = {"--output": args.output, "--json": args.json, "--matrices": args.matrices}
    outputs |= zip(("--corpus SOURCES", "--corpus OUTPUTS"), args.corpus or (), strict=False)
    for flag, path in outputs.items():
        refuse_replacing_input(path, flag, decider.inputs)
        if path and (first := written.setdefault(os.path.realpath(path), flag)) != flag:
            raise WumbrError(f"{flag} and {first} both name {path}; name two files")
    # With --rule, --features may be there only to allow importing the functions that the rule
    # names. It then adds nothing to the output.
    features = args.features and not (
        args.rule and all(map(is_function_name, args.features.split(",")))
    )
    for flag, given in (("--word-confidence", args.word_confidence), ("--features", features)):
        if given and args.output is None:
            raise WumbrError(
                f"{flag} adds to the pool file, so it needs --output; `wumbr explain` shows the "
                "same on the screen"
            )


class _Tally:
    """Keeps the counts and mean confidences for the summary, and shows progress."""

    def __init__(self) -> None:
        self._progress = Progress()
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
        self._progress.show(self._sentences, outcome.sentence.total)

    def summary(self, abstaining: bool) -> str:
        abstentions = (
            f", {self._abstentions:,} abstained" if abstaining or self._abstentions else ""
        )
        skipped = f", {self._skipped:,} skipped" if self._skipped else ""
        return (
            f"{self._sentences:,} sentences{skipped}{abstentions}, {self._comparisons:,} "
            f"comparisons, {self._progress.seconds:.2f} s"
        )

    def as_json(self, signature: str) -> str:
        fields = {
            "version": JSON_VERSION,
            "signature": signature,
            "sentences": self._sentences,
            "abstained": self._abstentions,
            **({"skipped": self._skipped} if self._skipped else {}),
            "comparisons": self._comparisons,
            "seconds": round(self._progress.seconds, 3),
            "confidence": self._confidence,
        }
        return json.dumps(fields, indent=2) + "\n"
