"""Accounts as text for a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

from fairseq_wumbr.core.decision import Word
from fairseq_wumbr.core.errors import printable
from fairseq_wumbr.evaluation.table import format_table
from fairseq_wumbr.explanation.account import (
    DOUBTFUL,
    UNSURE,
    Account,
    Totals,
    alternative_of,
    pieces,
)
from fairseq_wumbr.explanation.members import name_of, wins_table

_RED, _YELLOW, _PLAIN = "\x1b[1;31m", "\x1b[33m", "\x1b[0m"


def marked(text: str, words: tuple[Word, ...], colour: bool) -> str:
    """Doubtful words are red, or without colour in [[brackets]]; unsure ones yellow or [so]."""
    parts = []
    for piece, word in pieces(text, words):
        opening = closing = ""
        if word is not None and word.confidence < DOUBTFUL:
            opening, closing = (_RED, _PLAIN) if colour else ("[[", "]]")
        elif word is not None and word.confidence < UNSURE:
            opening, closing = (_YELLOW, _PLAIN) if colour else ("[", "]")
        parts.append(opening + printable(piece) + closing)
    return "".join(parts)


@dataclass(frozen=True)
class Terminal:
    """`names` are the members'. `meaning` says what an account's confidence is."""

    names: Sequence[str]
    meaning: str
    colour: bool

    def sentence(self, account: Account) -> str:
        parts = [self._outline(account), self._candidates(account)]
        if len(account.support) > 1:
            rows = [
                [self._name(member), f"{value:.1f}"] for member, value in account.support.items()
            ]
            parts.append(format_table([["references of", "utility of the output"], *rows]))
        return "\n\n".join(parts)

    def overview(self, totals: Totals, least_confident: Sequence[Account]) -> str:
        return "\n\n".join(
            [
                format_table(wins_table(totals, self.names)),
                f"{totals.sentences:,} sentences; {totals.doubtful_words:,} of their "
                f"{totals.words:,} words are doubtful. The least confident:",
                *map(self._outline, least_confident),
            ]
        )

    def _outline(self, account: Account) -> str:
        abstained = ", abstained" if account.abstained else ""
        lines = [f"id {account.id}: {self.meaning} {account.confidence:.1f}{abstained}"]
        if account.source is not None:
            lines.append(f"  source  {printable(account.source)}")
        lines.append(f"  output  {marked(account.output, account.words, self.colour)}")
        if doubts := [f"{w.text} {w.confidence:.2f} {alternative_of(w)}" for w in account.doubts]:
            lines.append(f"  doubts  {printable('; '.join(doubts))}")
        return "\n".join(lines)

    def _candidates(self, account: Account) -> str:
        features = list(account.candidates[0].contributions)
        header = ["", "total" if features else "utility", *features, "copies"]
        rows, texts = [], []
        for rank, each in enumerate(account.candidates, 1):
            parts = [f"{value:+.2f}" for value in each.contributions.values()]
            rows.append([str(rank), f"{each.score:.2f}", *parts, str(each.copies)])
            members = ", ".join(map(self._name, each.members))
            texts.append(f"{rank}  {printable(each.text)}  ({members})")
        title = f"The best {len(rows)} of {account.distinct} distinct candidates"
        note = ["Each feature's part is its weight times its distance from the mean candidate."]
        table = format_table([header, *rows])
        return "\n".join([f"{title}:", *texts, "", table, *(note if features else [])])

    def _name(self, member: int) -> str:
        return printable(name_of(member, self.names))
