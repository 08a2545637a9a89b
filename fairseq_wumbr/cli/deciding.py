"""Decides a stream of sentences, for `wumbr rerank` and `wumbr explain`."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass

from fairseq_wumbr.cli.command_line import refuse_empty_values
from fairseq_wumbr.cli.reading import checked_sentences, input_options
from fairseq_wumbr.cli.settings_flags import read_settings
from fairseq_wumbr.core.checkpoint_id import warn_if_others
from fairseq_wumbr.core.decision import Confidence, Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.rule import VARYING
from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.core.threshold import Threshold
from fairseq_wumbr.formats.combine import Sentence
from fairseq_wumbr.formats.threshold_file import load_threshold
from fairseq_wumbr.mbr.reranker import Reranker
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.signature import build_signature

# A batch stops growing at either: enough for many threads, and little to keep in memory.
BATCH_HYPOTHESES = 10_000
BATCH_SECONDS = 1.0
# So many lists show whether a search was as wide as a rule's, even if some are short.
FIRST_BATCH_OF_A_RULE = 32


@dataclass(frozen=True)
class Outcome:
    """For a skipped sentence, `decision` only holds its empty output."""

    sentence: Sentence
    decision: Decision
    signature: str
    abstained: bool


class Decider:
    """Reads the flags, the rule and the threshold. The input is opened by `sentences`."""

    def __init__(self, args: argparse.Namespace):
        refuse_empty_values(args)
        self._args = args
        self.settings = settings = read_settings(args)
        self.options = input_options(args, named_scores=bool(settings.feature_names))
        if self.options.pseudo_references and not settings.reads_references:
            raise WumbrError(
                f"--pseudo-references has no effect with --utility {settings.utility}; drop one "
                "of them"
            )
        for name in self.options.feature_files:
            if name not in settings.feature_names:
                raise WumbrError(
                    f"--feature-file gives {name}, which no rule uses; give a --rule that was "
                    f"tuned with it, or --features {name} to keep it in the pool file"
                )
        self.threshold = None if args.abstain is None else load_threshold(args.abstain)
        self._signatures = _Signatures(settings, self.threshold)

    @property
    def inputs(self) -> list[str | None]:
        """Every file that is read, for an output not to replace."""
        return [*self.options.paths, self._args.abstain, self._args.rule]

    @property
    def signature(self) -> str:
        """Of the sentences decided so far."""
        return self._signatures.summary()

    def sentences(self) -> Iterator[Sentence]:
        return checked_sentences(self.options, self.settings)

    def decide(
        self, sentences: Iterator[Sentence], matrices: bool = False
    ) -> Iterator[list[Outcome]]:
        """In batches, in order."""
        reranker = Reranker(self.settings, self._args.threads, self._args.device)
        rule, threshold = self.settings.fitted_rule, self.threshold
        for number, batch in enumerate(_batches(sentences, FIRST_BATCH_OF_A_RULE if rule else 1)):
            translated = [sentence for sentence in batch if not sentence.skipped]
            signatures = [self._signatures.of(sentence) for sentence in translated]
            if number == 0 and translated:
                warn_if_others(rule, translated[0].checkpoints)
                warn_if_others(threshold, translated[0].checkpoints)
            decisions = reranker.decide((each.pool for each in translated), matrices=matrices)
            rejected = [bool(threshold and threshold.rejects(d.confidence)) for d in decisions]
            outcomes = map(Outcome, translated, decisions, signatures, rejected)
            yield [self._skipped(each) if each.skipped else next(outcomes) for each in batch]

    def _skipped(self, sentence: Sentence) -> Outcome:
        decision = Decision(sentence.pool, (0.0,), (0,), Confidence(0.0, 0.0), 0)
        return Outcome(sentence, decision, self._signatures.first(), abstained=False)


def _batches(sentences: Iterator[Sentence], first: int) -> Iterator[list[Sentence]]:
    """Batches that double while they are quick, so a slow utility still shows progress.

    Skipped sentences ride along uncounted, so the first batch shows the search if any does.
    """
    batch: list[Sentence] = []
    count, size, wanted = 0, 0, first
    for sentence in sentences:
        batch.append(sentence)
        if sentence.skipped:
            continue
        count += 1
        size += len(sentence.pool.hypotheses) + len(sentence.pool.references or ())
        if count == wanted or size >= BATCH_HYPOTHESES:
            start = time.monotonic()
            yield batch
            if time.monotonic() - start < BATCH_SECONDS:
                wanted = min(2 * count, 256)
            batch, count, size = [], 0, 0
    if batch:
        yield batch


class _Signatures:
    """Each pool's signature, checked against the rule and threshold. Ragged pools have several."""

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
            if rule := self._settings.fitted_rule:
                rule.check_search(self._seen[key])
            if self._threshold is not None:
                self._threshold.check(self._seen[key])
        return self._seen[key]

    def first(self) -> str:
        """Of the first pool; with sizes of 0 if every source was skipped."""
        return next(iter(self._seen.values()), "") or build_signature(
            self._settings, members=0, samples=0
        )

    def summary(self) -> str:
        """The signature, with `var` for what varies between pools, as in sacreBLEU's."""
        first, others = self.first(), self._seen.values()
        own, parsed = parse_signature(first), [parse_signature(each) for each in others]
        varying = {key for key in own if any(each.get(key) != own[key] for each in parsed)}
        parts = (field.partition(":") for field in first.split("|"))
        return "|".join(f"{key}:{VARYING if key in varying else value}" for key, _, value in parts)
