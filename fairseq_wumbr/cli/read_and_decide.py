"""Reads the input that a command's flags name, and decides each sentence.

The functions at the top read and check the sentences, for `wumbr rerank`, `explain` and `tune`.
`Decider` then runs MBR on them in batches, for `rerank` and `explain`.

If the input is a single pool file, its stored decisions are kept unless a flag asks for new ones.
Settings that no flag names are then taken from the file, unless `--utility` or `--rule` is given,
which starts from the defaults.
"""

import argparse
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any

from fairseq_wumbr.cli.flags import read_options, refuse_empty_values
from fairseq_wumbr.core.alignment import find_lists
from fairseq_wumbr.core.consistency import check_checkpoints, order_of_systems, system_names
from fairseq_wumbr.core.decision import Confidence, Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.core.rule import VARYING, Rule
from fairseq_wumbr.core.scripts import script_of
from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.core.threshold import Threshold
from fairseq_wumbr.formats.fitted_files import load_threshold
from fairseq_wumbr.formats.inputs import InputOptions
from fairseq_wumbr.formats.record import Record, warn_of_skipped
from fairseq_wumbr.formats.sentences import Sentence, read_sentences
from fairseq_wumbr.mbr.builtin_rule import PLAIN_MBR_OPTIONS
from fairseq_wumbr.mbr.feature_catalogue import is_computed
from fairseq_wumbr.mbr.reranker import Reranker, check_choice
from fairseq_wumbr.mbr.settings import OPTIONS, Settings
from fairseq_wumbr.mbr.signature import build_signature
from fairseq_wumbr.mbr.stored_decision import (
    ANOTHER_DECISION,
    stored_decision,
    stored_flags,
    stored_member_weights,
    stored_rule,
    without_stale_values,
)

# The script of a job's text is judged from its first sentences, up to either of these limits.
HEAD_SENTENCES = 1000
HEAD_CHARACTERS = 2_000_000

# A batch stops growing at either limit. That is enough work for many threads, and little memory.
BATCH_HYPOTHESES = 10_000
BATCH_SECONDS = 1.0
# With a rule, the first batch is larger. Some n-best lists come out short, so it takes several to
# show whether the search was as wide as the rule's.
FIRST_BATCH_OF_A_RULE = 32

# Like the settings, these flags ask for something that a pool file's stored decisions cannot give.
_FLAGS_THAT_DECIDE_AGAIN = (
    "samples",
    "members",
    "pseudo_references",
    "remove_bpe",
    "feature_file",
    "matrices",
)


def input_options(
    args: argparse.Namespace, named_scores: bool, one_shard: bool = False
) -> InputOptions:
    """Collect the input flags. With `one_shard`, a single input may be one shard of a job."""
    refuse_empty_values(args)
    # Other files of hypotheses or of features would have to be cut into the same shard.
    one_shard = one_shard and len(args.files) == 1 and not args.feature_file
    others: dict[str, Any] = {
        "layout": replace(read_options(args), one_shard=one_shard),
        "named_scores": named_scores,
    }
    values = {**vars(args), **others}
    options = InputOptions(**{field.name: values[field.name] for field in fields(InputOptions)})
    if options.layout.member_field and len(options.files) > 1:
        raise WumbrError("--member-field is for one file that holds all systems; give only one")
    for name in filter(is_computed, options.feature_files):
        raise WumbrError(f"--feature-file: {name} is a built-in feature; choose another name")
    return options


def _in_order_of_rule(options: InputOptions, rule: Rule) -> InputOptions | None:
    """Put the files in the order of the rule's members. None if their names do not match."""
    order = order_of_systems(rule.members, options.files)
    # A pipe's name, such as /dev/fd/63, does not say which system it is.
    if order is None or not all(map(os.path.isfile, options.files)):
        return None

    def ordered(paths: Sequence[str]) -> list[str]:
        return [paths[place] for place in order] if len(paths) == len(order) else list(paths)

    features = options.feature_files.items()
    return replace(
        options,
        files=ordered(options.files),
        pseudo_references=ordered(options.pseudo_references),
        feature_file=[f"{name}={path}" for name, paths in features for path in ordered(paths)],
    )


def _unknown_systems(options: InputOptions, rule: Rule) -> WumbrError:
    given = system_names(options.files) if len(options.files) > 1 else options.files
    return WumbrError(
        f"{rule.origin} has a weight for each of the systems {', '.join(rule.members)}, but the "
        f"files' names give {', '.join(given)}; name the files as those of the dev set were, or "
        "give them in that order with --force, or give --member-field for one file with them all"
    )


def read_head(
    sentences: Iterator[Sentence], options: InputOptions
) -> tuple[list[Sentence], Iterator[Sentence]]:
    """Look ahead: return the first translated sentences, and an iterator over all sentences."""
    read, head, characters = [], [], 0
    most = 1 if options.is_live else HEAD_SENTENCES
    for sentence in sentences:
        read.append(sentence)
        if not sentence.skipped:
            head.append(sentence)
            every = (*sentence.pool.hypotheses, *(sentence.pool.references or ()))
            characters += sum(len(each.text) + 100 for each in every)
            if len(head) == most or characters > HEAD_CHARACTERS:
                break
    return head, chain(read, sentences)


def settings_for(settings: Settings, head: Sequence[Sentence], options: InputOptions) -> Settings:
    """Complete the settings from the input: its script, and any member weights that it stores."""
    if not head:
        return settings
    lists = [sentence.pool.hypotheses for sentence in head]
    script = script_of(each.text for own in lists for each in (own[0], own[-1]))
    settings = replace(settings, script=script)
    _check_log_base(settings, head[0])
    rule = settings.fitted_rule
    is_set = settings.member_weights is not None or (rule is not None and not rule.built_in)
    if is_set or options.pseudo_references or not settings.reads_references:
        return settings
    weights = stored_member_weights(head[0].records)
    return replace(settings, member_weights=weights[: options.members]) if weights else settings


def checked_sentences(sentences: Iterator[Sentence], settings: Settings) -> Iterator[Sentence]:
    """Check the sentences against the settings. Skipped ones stay, to keep the lines aligned."""
    sentences = _with_skips_counted(_with_weights_checked(sentences, settings))
    return without_stale_values(sentences, settings)


def _with_skips_counted(sentences: Iterator[Sentence]) -> Iterator[Sentence]:
    skipped = []
    for sentence in sentences:
        if sentence.skipped:
            skipped.append(sentence.where)
        yield sentence
    warn_of_skipped(skipped, "each gets an empty line, and takes no part in the rest")


def _check_log_base(settings: Settings, first: Sentence) -> None:
    if settings.weighting == "model" or settings.feature_names:
        for record in first.records:
            if record.lacks_log_base:
                raise WumbrError(
                    f"{record.file} has no D- lines and none of fairseq's messages, so the base of "
                    "its scores is not known; give --log-base e for fairseq 0.9 or older, or else "
                    "--log-base 2"
                )


def _with_weights_checked(sentences: Iterator[Sentence], settings: Settings) -> Iterator[Sentence]:
    weights = settings.member_weights
    for sentence in sentences:
        if weights and not sentence.skipped:
            pool = sentence.pool
            members = max(each.member for each in pool.references or pool.hypotheses) + 1
            if members != len(weights):
                raise WumbrError(
                    f"{sentence.where}: there are {members} member(s), but --member-weights gives "
                    f"{len(weights)}; give one weight for each"
                )
            weights = None  # a later pool may lack a member
        yield sentence


@dataclass(frozen=True)
class Outcome:
    """A sentence and its decision. For a skipped sentence, the decision is an empty output."""

    sentence: Sentence
    decision: Decision
    signature: str
    abstained: bool

    @property
    def is_ranked(self) -> bool:
        """False if a pool file stored a rule's winner, but not how the rule ranked the others."""
        return self.decision.rule is not None or "rule" not in parse_signature(self.signature)

    def require_ranking(self) -> None:
        if not self.is_ranked:
            raise WumbrError(
                f"{self.sentence.where}: a rule decided this, and the file holds only its winner; "
                f"{ANOTHER_DECISION}"
            )


class Decider:
    """Turns a command's flags into decisions: call `sentences`, and pass them to `decide`.

    With `one_shard`, a single input may be one shard of a job. With `only_outputs`, a stored
    decision is accepted even if it lacks its confidence and utilities.
    """

    def __init__(self, args: argparse.Namespace, *, one_shard: bool, only_outputs: bool = False):
        refuse_empty_values(args)
        self._args, self._only_outputs = args, only_outputs
        self._flags = {name: getattr(args, name) for name in OPTIONS if getattr(args, name)}
        of_words = {name: getattr(args, name) for name in ("word_confidence", "span_threshold")}
        self._span_threshold = Settings.from_flags(of_words, "--").span_threshold
        starts_afresh = "utility" in self._flags or "rule" in self._flags
        # None until `sentences` has seen the settings that the input stores. It stays None if the
        # stored decisions are kept.
        self._settings = Settings.from_flags(self._flags, "--") if starts_afresh else None
        self.options = input_options(args, bool(args.rule or args.features), one_shard)
        self.threshold = None if args.abstain is None else load_threshold(args.abstain)
        self._signatures = _Signatures(self.threshold)
        self._keeps_abstentions = False

    @property
    def inputs(self) -> list[str | None]:
        """Every file that is read, so that the command can refuse to overwrite one."""
        return [*self.options.paths, self._args.abstain, self._args.rule]

    @property
    def signature(self) -> str:
        """The signature of the sentences decided so far."""
        return self._signatures.summary(self._settings or Settings())

    @property
    def first_batch(self) -> int:
        """How many sentences are decided together at first."""
        return FIRST_BATCH_OF_A_RULE if self._settings and self._settings.fitted_rule else 1

    def sentences(self) -> Iterator[Sentence]:
        """Open the input, and settle the settings from its first sentences."""
        head, sentences = self._read()
        record = head[0].records[0] if head and len(head[0].records) == 1 else None
        asked = self._flags.keys() - {"word_confidence", "span_threshold"}
        asked |= {name for name in _FLAGS_THAT_DECIDE_AGAIN if getattr(self._args, name, None)}
        is_decided = record is not None and record.output is not None
        # These two flags repeat the computation without changing a decision, so abstentions stay.
        self._keeps_abstentions = is_decided and asked <= {"features", "matrices"}
        if is_decided and not asked:
            return _with_skips_counted(sentences)
        settings = self._settings or self._stored_settings_with_flags(record)
        self._settings = settings = settings_for(settings, head, self.options)
        self._refuse_unused_input(settings)
        if head and not self.options.layout.force and self._chooses:
            self._refuse_forgotten_count(head, settings)
            # Two files of one line each give MBR little to go on. Two members within one pool file
            # are allowed, since that is just a small search, as in the paper's Figure 3.
            if len(files := self.options.files) == 2:
                advice = "--pseudo-references, --member-weights or --force"
                check_choice(head[0].pool, settings, " and ".join(files), advice)
        return checked_sentences(sentences, settings)

    def decide(
        self, sentences: Iterator[Sentence], matrices: bool = False
    ) -> Iterator[list[Outcome]]:
        """Yield the outcomes in batches, in the order of the sentences."""
        settings, args = self._settings, self._args
        reranker = None
        if settings is not None:
            reranker = Reranker(settings, args.threads, args.device, clean=False)
        for batch in _batches(sentences, self.first_batch):
            translated = [sentence for sentence in batch if not sentence.skipped]
            signatures = [self._signatures.of(sentence, settings) for sentence in translated]
            if reranker is None:
                decisions = list(map(self._stored, translated))
            else:
                decisions = reranker.decide((each.pool for each in translated), matrices=matrices)
            rejected = map(self._abstains, translated, decisions)
            outcomes = map(Outcome, translated, decisions, signatures, rejected)
            yield [self._skipped(each) if each.skipped else next(outcomes) for each in batch]

    def _read(self) -> tuple[list[Sentence], Iterator[Sentence]]:
        """Call `read_head`, with the files in the order of the rule's members if it weighs them."""
        rule = None if self._settings is None else self._settings.fitted_rule
        if not (rule and rule.members and rule.weighs_members):
            return read_head(read_sentences(self.options), self.options)
        if self.options.layout.member_field:
            layout = replace(self.options.layout, member_names=rule.members)
            self.options = replace(self.options, layout=layout)
            return read_head(read_sentences(self.options), self.options)
        ordered = _in_order_of_rule(self.options, rule)
        self.options = ordered or self.options
        head, sentences = read_head(read_sentences(self.options), self.options)
        # If the names do not match, pool files can still be identified by their checkpoints.
        if head and not (
            ordered or self.options.layout.force or (rule.checkpoints and head[0].checkpoints)
        ):
            raise _unknown_systems(self.options, rule)
        return head, sentences

    @property
    def _chooses(self) -> bool:
        return getattr(self._args, "print", None) != "hypotheses"

    def _refuse_forgotten_count(self, head: Sequence[Sentence], settings: Settings) -> None:
        """Refuse an input with one hypothesis for each source, where -n was probably forgotten.

        It is allowed if the command scores or converts the lines, and does not just print them
        back.
        """
        kind = head[0].provenance.get("input")
        is_counted = kind in ("text", "columns", "json") and head[0].records[0].output is None
        if self.options.n or not is_counted or any(len(s.pool.hypotheses) > 1 for s in head):
            return
        lists = find_lists([sentence.pool.hypotheses[0].text for sentence in head])
        is_scored = head[0].pool.references or settings.source_readers
        if lists or (kind == "text" and not (is_scored or getattr(self._args, "output", None))):
            seems = f"seems to have {lists[0]} lines" if lists else "would have one line"
            raise WumbrError(
                f"{head[0].records[0].file} {seems} for each source, but without -n there is "
                "nothing to choose from; give -n, the number of lines for each source, or several "
                "files"
            )

    def _stored_settings_with_flags(self, record: Record | None) -> Settings:
        """The settings stored in `record`, the input's first, overridden by the flags."""
        if record is None:
            return Settings.from_flags(self._flags, "--")
        wants_plain_mbr = any(name in self._flags for name in PLAIN_MBR_OPTIONS)
        fields = parse_signature(record.signature or "")
        if wants_plain_mbr and ("rule" in fields or fields.get("utility") == "none"):
            return Settings.from_flags(self._flags, "--")
        rule = None if wants_plain_mbr else stored_rule(record)
        stored = stored_flags(record) if rule is None else {"rule": rule}
        return Settings.from_flags({**stored, **self._flags}, "--")

    def _refuse_unused_input(self, settings: Settings) -> None:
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

    def _stored(self, sentence: Sentence) -> Decision:
        (record,) = sentence.records
        if not self._only_outputs and (record.confidence is None or record.utilities is None):
            raise WumbrError(
                f'{record.where}: the record has no "confidence", or a hypothesis has no '
                f'"utility"; {ANOTHER_DECISION}'
            )
        # `wumbr rerank` keeps the words that the file has. `wumbr explain` needs more than those.
        is_new = record.words is None or self._span_threshold or self._args.command == "explain"
        return stored_decision(
            record,
            sentence.pool,
            explained=bool(self._args.word_confidence and is_new),
            span_threshold=self._span_threshold,
        )

    def _abstains(self, sentence: Sentence, decision: Decision) -> bool:
        if self.threshold is not None:
            return self.threshold.rejects(decision)
        return self._keeps_abstentions and sentence.records[0].abstained

    def _skipped(self, sentence: Sentence) -> Outcome:
        decision = Decision(sentence.pool, (0.0,), (0,), Confidence(0.0, 0.0), 0)
        signature = self._signatures.first(self._settings or Settings())
        return Outcome(sentence, decision, signature, abstained=False)


def _batches(sentences: Iterator[Sentence], first: int) -> Iterator[list[Sentence]]:
    """Yield batches that double in size while they are quick, so a slow utility shows progress.

    Skipped sentences do not count towards the size, so the first batch always has a translated
    sentence if the input has one.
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
    """Builds each pool's signature, and checks it against the rule and the threshold.

    A job has several signatures if its pools differ in size.
    """

    def __init__(self, threshold: Threshold | None):
        self._threshold = threshold
        self._seen: dict[object, str] = {}
        self._checkpoints: tuple[CheckpointId, ...] = ()

    def of(self, sentence: Sentence, settings: Settings | None) -> str:
        """The sentence's signature under `settings`, or its stored one if they are None."""
        references = sentence.pool.references and len(sentence.pool.references)
        stored = sentence.records[0].signature or ""
        sizes = sentence.members, sentence.samples, references
        key = stored if settings is None else (*sizes, *sentence.provenance.items())
        if (checkpoints := sentence.checkpoints) != self._checkpoints:
            rule = None if settings is None else settings.fitted_rule
            check_checkpoints(rule, self._threshold, checkpoints)
            self._checkpoints = checkpoints
        if key in self._seen:
            return self._seen[key]
        signature = stored
        if settings is not None:
            signature = build_signature(
                settings,
                members=sentence.members,
                samples=sentence.samples,
                references=references or None,
                provenance=sentence.provenance,
            )
            if rule := settings.fitted_rule:
                rule.check_search(signature)
        if self._threshold is not None:
            self._threshold.check(signature)
        self._seen[key] = signature
        return signature

    def first(self, settings: Settings) -> str:
        """The first pool's signature. Its sizes are 0 if every source was skipped."""
        if not self._seen:
            return build_signature(settings, members=0, samples=0)
        return next(iter(self._seen.values()))

    def summary(self, settings: Settings) -> str:
        """The signature, with `var` for what varies between pools, as in sacreBLEU's."""
        first, others = self.first(settings), self._seen.values()
        if len(others) <= 1:
            return first
        own, parsed = parse_signature(first), [parse_signature(each) for each in others]
        varying = {key for key in own if any(each.get(key) != own[key] for each in parsed)}
        parts = (field.partition(":") for field in first.split("|"))
        return "|".join(f"{key}:{VARYING if key in varying else value}" for key, _, value in parts)
