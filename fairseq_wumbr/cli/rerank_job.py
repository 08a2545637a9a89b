"""`wumbr rerank`: read, decide, print."""

import argparse
import json
import os
import sys
from contextlib import ExitStack
from typing import Any

from fairseq_wumbr.cli.progress import Progress
from fairseq_wumbr.cli.read_and_decide import Decider, Outcome
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import check_count
from fairseq_wumbr.formats.outputs import (
    SELF_CONTAINED,
    Layout,
    corpus_writer,
    matrix_writer,
    print_lines,
    required_source,
)
from fairseq_wumbr.formats.pool_file import PoolWriter, pool_writer
from fairseq_wumbr.mbr.stored_decision import ANOTHER_DECISION
from fairseq_wumbr.utilities.catalogue import is_function_name

JSON_VERSION = 1


def rerank_files(args: argparse.Namespace) -> None:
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
        matrices = args.matrices and outputs.enter_context(matrix_writer(args.matrices))
        add_pair = args.corpus and outputs.enter_context(corpus_writer(*args.corpus))
        for batch in decider.decide(decider.sentences(), matrices=bool(matrices)):
            if layout is None and style is not None:
                size = _pool_size(batch, args.samples)
                layout = Layout(style, args.nbest, size, batch[0].signature)
            lines = []
            for outcome in batch:
                sentence, decision = outcome.sentence, outcome.decision
                if (add_pair or style == "pairs") and args.source is None:
                    _refuse_restored_source(outcome)
                if layout is not None:
                    lines += _lines(outcome, layout, ranked=args.nbest > 1 or style == "pairs")
                if add_pair and not (sentence.skipped or outcome.abstained):
                    add_pair(required_source(decision, "--corpus", sentence.where), decision.output)
                if writer:
                    _write(outcome, writer)
                if decision.matrix is not None:
                    matrices.write(sentence.pool.id, decision.matrix)
                tally.add(outcome)
            print_lines(lines)
        if summary:
            summary.write_text(tally.as_json(decider.signature), encoding="utf-8")
    if layout is not None and layout.score is not None:
        print(f"columns: id, {layout.score}, output", file=sys.stderr)
    print(f"signature: {decider.signature}", file=sys.stderr)
    print(tally.summary(abstaining=decider.threshold is not None), file=sys.stderr)


def _lines(outcome: Outcome, layout: Layout, ranked: bool) -> list[str]:
    """`ranked` says that they show more of the ranking than its winner."""
    sentence = outcome.sentence
    if sentence.skipped:
        return layout.blank_lines(sentence.pool.id)
    if ranked and not outcome.is_ranked:
        raise WumbrError(
            f"{sentence.where}: a rule decided this, and the file holds only its winner; "
            f"{ANOTHER_DECISION}"
        )
    return layout.lines(outcome.decision, outcome.abstained, sentence.where)


def _refuse_restored_source(outcome: Outcome) -> None:
    """fairseq's commands have only the tokens, and a model must not be trained on their gaps."""
    if "<unk>" in (outcome.sentence.pool.source or "") and not outcome.abstained:
        raise WumbrError(
            f"{outcome.sentence.where}: the source has <unk> for a word that the model lacks; give "
            "the raw text with --source"
        )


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
    if args.nbest > 1 and (args.print in ("tsv", "pairs") or (args.corpus and not args.print)):
        raise WumbrError("--nbest is for --print text or nbest; drop it")
    written: dict[str, str] = {}
    outputs = {"--output": args.output, "--json": args.json, "--matrices": args.matrices}
    outputs |= zip(("--corpus SOURCES", "--corpus OUTPUTS"), args.corpus or (), strict=False)
    for flag, path in outputs.items():
        refuse_replacing_input(path, flag, decider.inputs)
        if path and (first := written.setdefault(os.path.realpath(path), flag)) != flag:
            raise WumbrError(f"{flag} and {first} both name {path}; name two files")
    # Beside a rule, --features may only vouch for its functions.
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
    """Counts, with progress on standard error."""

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
