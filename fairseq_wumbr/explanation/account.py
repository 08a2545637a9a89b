"""What is shown of one decision. It is small, so that a whole file's fit in memory."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from fairseq_wumbr.core.decision import Decision, Word
from fairseq_wumbr.core.scripts import word_spans
from fairseq_wumbr.core.threshold import required_score

# A word is doubtful, or unsure, if less than this share of the references supports it.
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
class Account:
    """`candidates` are the best few, winner first. `support` is `Decision.support`."""

    id: int
    source: str | None
    confidence: float
    abstained: bool
    words: tuple[Word, ...]
    candidates: tuple[Candidate, ...]
    distinct: int
    support: Mapping[int, float]

    @property
    def output(self) -> str:
        return self.candidates[0].text

    @property
    def doubts(self) -> list[Word]:
        """The words below `UNSURE`, in order."""
        return [word for word in self.words if word.confidence < UNSURE]


@dataclass
class Totals:
    """Counts over all accounts, of which only the least confident may be kept.

    A win is shared by all the members that produced the output.
    """

    sentences: int = 0
    words: int = 0
    doubtful_words: int = 0
    wins: Counter[int] = field(default_factory=Counter)
    wins_alone: Counter[int] = field(default_factory=Counter)

    def add(self, account: Account) -> None:
        self.sentences += 1
        self.words += len(account.words)
        self.doubtful_words += sum(word.confidence < DOUBTFUL for word in account.words)
        members = account.candidates[0].members
        self.wins.update(members)
        if len(members) == 1:
            self.wins_alone.update(members)


def account_of(decision: Decision, confidence: str, abstained: bool, shown: int) -> Account:
    """`confidence` names the score to show.

    A rule's contributions are measured from the mean candidate, since only differences count.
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
    return Account(
        decision.pool.id,
        decision.pool.source,
        required_score(decision, confidence),
        abstained,
        decision.words or (),
        tuple(candidates),
        len(decision.ranking),
        decision.support,
    )


def pieces(text: str, words: tuple[Word, ...]) -> Iterator[tuple[str, Word | None]]:
    """`text` in order: each of its `words`, and with None what lies between them."""
    done = 0
    for (start, end), word in zip(word_spans(text), words, strict=True):
        yield text[done:start], None
        yield text[start:end], word
        done = end
    yield text[done:], None


def alternative_of(word: Word) -> str:
    return f"→ {word.alternative}" if word.alternative else "→ (left out)"
