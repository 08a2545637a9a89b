"""`wumbr rerank`: read, decide, print."""

import argparse
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import fields

from fairseq_wumbr.cli.settings_flags import read_settings
from fairseq_wumbr.core.decision import Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import check_count
from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.core.subwords import find_subword_marker
from fairseq_wumbr.core.threshold import Threshold
from fairseq_wumbr.formats.combine import InputOptions, Sentence, read_sentences
from fairseq_wumbr.formats.pool_file import pool_writer
from fairseq_wumbr.formats.printing import Layout, print_lines
from fairseq_wumbr.formats.threshold_file import load_threshold
from fairseq_wumbr.mbr.reranker import Reranker
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.signature import build_signature

logger = logging.getLogger(__name__)

# A batch stops growing at either: enough for many threads, and little to keep in memory.
BATCH_HYPOTHESES = 10_000
BATCH_SECONDS = 1.0


def rerank_files(args: argparse.Namespace) -> None:
    options = InputOptions(
        **{field.name: getattr(args, field.name) for field in fields(InputOptions)}
    )
    settings = read_settings(args)
    _check_flags(args, options, settings)
    threshold = load_threshold(args.abstain) if args.abstain else None
    signatures = _Signatures(settings, threshold)
    progress = _Progress()
    layout = None
    with pool_writer(args.output) if args.output else nullcontext() as writer:
        reranker = Reranker(settings, args.threads, args.device)
        for batch in _batches(_checked(read_sentences(options), settings)):
            size = args.samples and args.samples * batch[0].members
            layout = layout or Layout(args.print, args.nbest, size)
            signed = [signatures.of(sentence) for sentence in batch]
            decisions = reranker.decide(sentence.pool for sentence in batch)
            lines = []
            for sentence, signature, decision in zip(batch, signed, decisions, strict=True):
                abstained = threshold is not None and threshold.rejects(decision.confidence)
                lines += layout.lines(decision, abstained, sentence.where)
                if writer:
                    total = sentence.total
                    writer.write(decision, signature=signature, total=total, abstained=abstained)
                progress.add(decision, abstained, sentence.total)
            print_lines(lines)
    print(f"signature: {signatures.summary()}", file=sys.stderr)
    print(progress.summary(abstaining=threshold is not None), file=sys.stderr)


def _check_flags(args: argparse.Namespace, options: InputOptions, settings: Settings) -> None:
    check_count(args.nbest, f"--nbest {args.nbest}")
    if args.print == "hypotheses" and (args.abstain or args.nbest > 1):
        raise WumbrError("--print hypotheses prints them all; drop --abstain and --nbest")
    if options.pseudo_references and not settings.terms:
        raise WumbrError("--pseudo-references has no effect with --utility none; drop one of them")
    if args.output and os.path.exists(args.output):
        for path in [*options.paths, *([args.abstain] if args.abstain else [])]:
            if os.path.exists(path) and os.path.samefile(path, args.output):
                raise WumbrError(
                    f"--output {args.output} would replace an input; name another file"
                )


def _checked(sentences: Iterator[Sentence], settings: Settings) -> Iterator[Sentence]:
    """Passes the sentences on, with the checks that only a command makes."""
    marker, reads_source = None, bool(settings.source_readers)
    for sentence in sentences:
        pool, weights = sentence.pool, settings.member_weights
        if pool.id == 0 and weights:
            members = max(each.member for each in pool.references or pool.hypotheses) + 1
            if members != len(weights):
                raise WumbrError(
                    f"{sentence.where}: there are {members} member(s), but --member-weights gives "
                    f"{len(weights)}; give one weight for each"
                )
        # The ends of the lists stand for the rest, which would take as long to scan as to score.
        ends = [pool.hypotheses[0], pool.hypotheses[-1], *(pool.references or ())[:1]]
        texts = [each.text for each in ends]
        if reads_source:
            texts.append(pool.source or "")
        if marker is None and (marker := find_subword_marker(texts)):
            logger.warning(
                "%s: the text has the subword marker %s, so the utility compares pieces and not "
                "words; see --remove-bpe",
                sentence.where,
                marker,
            )
        yield sentence


def _batches(sentences: Iterator[Sentence]) -> Iterator[list[Sentence]]:
    """Batches that double while they are quick, so a slow utility still shows progress."""
    batch: list[Sentence] = []
    size, wanted = 0, 1
    for sentence in sentences:
        batch.append(sentence)
        size += len(sentence.pool.hypotheses) + len(sentence.pool.references or ())
        if len(batch) == wanted or size >= BATCH_HYPOTHESES:
            start = time.monotonic()
            yield batch
            if time.monotonic() - start < BATCH_SECONDS:
                wanted = min(2 * len(batch), 256)
            batch, size = [], 0
    if batch:
        yield batch


class _Signatures:
    """Each pool's signature, checked against the threshold. Ragged pools have several."""

    def __init__(self, settings: Settings, threshold: Threshold | None):
        self._settings = settings
        self._threshold = threshold
        self._seen: dict[tuple[object, ...], str] = {}

    def of(self, sentence: Sentence) -> str:
        references = sentence.pool.references and len(sentence.pool.references)
        key = (sentence.members, sentence.samples, references, *sentence.provenance.items())
        if key not in self._seen:
            self._seen[key] = build_signature(
                self._settings,
                members=sentence.members,
                samples=sentence.samples,
                references=references or None,
                provenance=sentence.provenance,
            )
            if self._threshold is not None:
                self._threshold.check(self._seen[key])
        return self._seen[key]

    def summary(self) -> str:
        """The signature, with `var` for what varies between pools, as in sacreBLEU's."""
        first, *others = self._seen.values()
        own, parsed = parse_signature(first), [parse_signature(each) for each in others]
        varying = {key for key in own if any(each.get(key) != own[key] for each in parsed)}
        parts = (field.partition(":") for field in first.split("|"))
        return "|".join(f"{key}:{'var' if key in varying else value}" for key, _, value in parts)


class _Progress:
    """Lines on standard error, at growing intervals: they suit a terminal and a job's log."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._due = 1.0
        self._sentences = self._comparisons = self._abstentions = 0

    def add(self, decision: Decision, abstained: bool, total: int | None) -> None:
        self._sentences += 1
        self._comparisons += decision.comparisons
        self._abstentions += abstained
        if (seconds := time.monotonic() - self._start) >= self._due:
            self._due = seconds + min(seconds, 30)
            whole = f" of {total:,}" if total else ""
            print(f"{self._sentences:,}{whole} sentences in {seconds:.0f} s", file=sys.stderr)

    def summary(self, abstaining: bool) -> str:
        abstentions = f", {self._abstentions:,} abstained" if abstaining else ""
        return (
            f"{self._sentences:,} sentences{abstentions}, {self._comparisons:,} comparisons, "
            f"{time.monotonic() - self._start:.2f} s"
        )
