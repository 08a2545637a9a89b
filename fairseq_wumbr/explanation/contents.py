"""What `wumbr explain` shows of each decision and of a whole file, on a terminal or on a page."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from fairseq_wumbr.core.decision import Decision, Span, Word
from fairseq_wumbr.core.scripts import word_spans
from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.core.threshold import required_score
from fairseq_wumbr.formats.record import Record

# A word is doubtful, or unsure, if less than this share of the pseudo-references has it.
DOUBTFUL = 0.5
UNSURE = 0.75


@dataclass(frozen=True, slots=True)
class Candidate:
    """`contributions` has each feature's part of `score`, and is empty without a rule."""

    text: str
    score: float
    contributions: Mapping[str, float]
    copies: int
    members: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Explanation:
    """The part of a decision that is shown. It is small, so a whole file's worth fits in memory."""

    id: int
    source: str | None
    confidence: float
    abstained: bool
    words: tuple[Word, ...]
    spans: tuple[Span, ...]
    #: The best few, winner first.
    candidates: tuple[Candidate, ...]
    #: The number of distinct candidates in the pool.
    distinct: int
    #: For each member, the output's mean utility against that member's pseudo-references.
    support: Mapping[int, float]

    @property
    def output(self) -> str:
        return self.candidates[0].text

    @property
    def omissions(self) -> list[Span]:
        return [span for span in self.spans if span.missing is not None]

    @property
    def doubts(self) -> list[Word]:
        """The words that are doubtful or unsure, in order."""
        return [word for word in self.words if doubt_level(word)]


def explain(decision: Decision, confidence: str, abstained: bool, shown: int) -> Explanation:
    """`confidence` names the confidence score to show, and `shown` is the number of candidates.

    A rule's contributions are measured from the mean candidate, since only differences decide.
    """
    hypotheses, rule = decision.pool.hypotheses, decision.rule
    weights = rule.weights if rule else {}
    means = {name: fmean(decision.features[name][i] for i in decision.ranking) for name in weights}
    members: dict[str, list[int]] = {}
    for each in hypotheses:
        members.setdefault(each.text, []).append(each.member)
    candidates = []
    for place in decision.ranking[:shown]:
        text = hypotheses[place].text
        parts = {
            name: weight * (decision.features[name][place] - means[name])
            for name, weight in weights.items()
        }
        score = sum(parts.values()) if rule else decision.utilities[place]
        own = members[text]
        candidates.append(Candidate(text, score, parts, len(own), tuple(sorted(set(own)))))
    return Explanation(
        decision.pool.id,
        decision.pool.source,
        required_score(decision, confidence),
        abstained,
        decision.words or (),
        decision.spans or (),
        tuple(candidates),
        len(decision.ranking),
        decision.support,
    )


def shown_confidence(value: float) -> str:
    """With one decimal, or with three for a score on a small scale, such as COMET's."""
    return f"{value:.1f}" if abs(value) >= 1 else f"{value:.3f}"


def doubt_level(word: Word | None) -> str | None:
    """Either "doubtful" or "unsure", or None for a word that needs no mark."""
    if word is None or word.confidence >= UNSURE:
        return None
    return "doubtful" if word.confidence < DOUBTFUL else "unsure"


def alternative_of(word: Word) -> str:
    return f"→ {word.alternative}" if word.alternative else "→ (left out)"


def pieces(text: str, words: tuple[Word, ...]) -> Iterator[tuple[str, Word | None]]:
    """`text` cut into words to doubt, each with its `Word`, and what lies between, with None."""
    done = 0
    for (start, end), word in zip(word_spans(text), words, strict=True):
        if doubt_level(word):
            yield text[done:start], None
            yield text[start:end], word
            done = end
    yield text[done:], None


@dataclass(frozen=True)
class Stretch:
    """A part of the output that lies wholly inside one error span, or outside all of them."""

    pieces: list[tuple[str, Word | None]]
    span: Span | None
    #: The omissions, by the number of the piece that each stands before.
    omissions: dict[int, Span]


def stretches(explanation: Explanation) -> Iterator[Stretch]:
    """The output, cut at the ends of its error spans, and within those into `pieces`."""
    text = explanation.output
    omissions = {span.start: span for span in explanation.spans if span.missing is not None}
    spans = {span.start: span for span in explanation.spans if span.missing is None}
    offsets = zip(word_spans(text), explanation.words, strict=True)
    doubts = {bounds: word for bounds, word in offsets if doubt_level(word)}
    span_ends = sorted({0, len(text), *spans, *(span.end for span in spans.values())})
    cuts = sorted({*span_ends, *omissions, *(offset for bounds in doubts for offset in bounds)})
    for start, end in pairwise(span_ends):
        own = list(pairwise(cut for cut in cuts if start <= cut <= end))
        yield Stretch(
            [(text[first:last], doubts.get((first, last))) for first, last in own],
            spans.get(start),
            {
                number: omissions[first]
                for number, (first, _) in enumerate(own)
                if first in omissions
            },
        )
    if len(text) in omissions:
        yield Stretch([("", None)], None, {0: omissions[len(text)]})


@dataclass
class Totals:
    """Counts over every sentence of a file, including those that are not shown."""

    sentences: int = 0
    words: int = 0
    doubtful_words: int = 0
    #: By member, how often it produced the output, and how often it was the only one that did.
    wins: Counter[int] = field(default_factory=Counter)
    wins_alone: Counter[int] = field(default_factory=Counter)

    def add(self, explanation: Explanation) -> None:
        self.sentences += 1
        self.words += len(explanation.words)
        self.doubtful_words += sum(word.confidence < DOUBTFUL for word in explanation.words)
        members = explanation.candidates[0].members
        self.wins.update(members)
        if len(members) == 1:
            self.wins_alone.update(members)


def wins_table(totals: Totals, names: Sequence[str]) -> list[list[str]]:
    """A header, then a row for each member. `names` are the members' names."""
    rows = [["member", "wins", "share", "wins alone"]]
    for member in range(max(len(names), max(totals.wins) + 1)):
        wins, alone = totals.wins[member], totals.wins_alone[member]
        share = wins / totals.sentences
        rows.append([name_of(member, names), f"{wins:,}", f"{share:.0%}", f"{alone:,}"])
    return rows


def support_table(explanation: Explanation, names: Sequence[str]) -> list[list[str]]:
    """A header, then how far each member supports the output."""
    rows = [["references of", "utility of the output"]]
    for member, utility in explanation.support.items():
        rows.append([name_of(member, names), f"{utility:.1f}"])
    return rows


def name_of(member: int, names: Sequence[str]) -> str:
    """The names come from a file's first pool, and a later pool may have more members."""
    return names[member] if member < len(names) else f"member {member}"


def member_names(records: Sequence[Record]) -> list[str]:
    """A name for each member, from one record of each file.

    A file with one member gives it the file's name, with the folder if two files are named alike.
    """
    short = [os.path.basename(record.file) for record in records]
    files = short if len(set(short)) == len(short) else [record.file for record in records]
    names: list[str] = []
    for file, record in zip(files, records, strict=True):
        count = max(each.member for each in record.pool.hypotheses) + 1
        if record.member_names:
            names += record.member_names
        elif count == 1:
            names.append(file)
        else:
            prefix = f"{file}: " if len(records) > 1 else ""
            names += [prefix + name for name in _names_in_pool_file(record, count)]
    return names


def _names_in_pool_file(record: Record, count: int) -> list[str]:
    """Its `count` members are a rule's systems, checkpoints, their draws, or just numbers."""
    if record.rule is not None and len(record.rule.members) == count:
        return list(record.rule.members)
    checkpoints = [each.name for each in record.checkpoints]
    if len(checkpoints) == count:
        return checkpoints
    draws = parse_signature(record.signature or "").get("draws")
    if checkpoints and draws == str(count // len(checkpoints)):
        prefixes = [f"{name}, " for name in checkpoints] if len(checkpoints) > 1 else [""]
        return [f"{prefix}draw {draw}" for prefix in prefixes for draw in range(int(draws))]
    return [f"member {member}" for member in range(count)]
