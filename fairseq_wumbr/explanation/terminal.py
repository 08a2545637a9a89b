"""Explanations as text for a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

from fairseq_wumbr.core.decision import Word
from fairseq_wumbr.core.errors import printable
from fairseq_wumbr.core.table import format_table
from fairseq_wumbr.explanation.contents import (
    Explanation,
    Totals,
    alternative_of,
    doubt_level,
    name_of,
    pieces,
    shown_confidence,
    support_table,
    wins_table,
)

# What goes before and after a word at each level of doubt: red and yellow, or brackets.
_COLOURS = {"doubtful": ("\x1b[1;31m", "\x1b[0m"), "unsure": ("\x1b[33m", "\x1b[0m")}
_BRACKETS = {"doubtful": ("[[", "]]"), "unsure": ("[", "]")}


def marked(text: str, words: tuple[Word, ...], colour: bool) -> str:
    """`text` with its doubtful and unsure words marked, in colour or with brackets."""
    marks, parts = _COLOURS if colour else _BRACKETS, []
    for piece, word in pieces(text, words):
        level = doubt_level(word)
        opening, closing = marks[level] if level else ("", "")
        parts.append(opening + printable(piece) + closing)
    return "".join(parts)


@dataclass(frozen=True)
class Terminal:
    member_names: Sequence[str]
    #: What the confidence score is called, such as "predicted chrF".
    confidence_name: str
    colour: bool

    def sentence(self, explanation: Explanation) -> str:
        """One sentence in full."""
        parts = [self._outline(explanation), self._candidates(explanation)]
        if len(explanation.support) > 1:
            parts.append(format_table(support_table(explanation, self.member_names)))
        return "\n\n".join(parts)

    def overview(self, totals: Totals, least_confident: Sequence[Explanation]) -> str:
        """A whole file in brief."""
        counts = (
            f"{totals.sentences:,} sentences; {totals.doubtful_words:,} of their "
            f"{totals.words:,} words are doubtful. The least confident:"
        )
        wins = format_table(wins_table(totals, self.member_names))
        return "\n\n".join([wins, counts, *map(self._outline, least_confident)])

    def _outline(self, explanation: Explanation) -> str:
        confidence = shown_confidence(explanation.confidence)
        title = f"id {explanation.id}: {self.confidence_name} {confidence}"
        lines = [f"{title}, abstained" if explanation.abstained else title]
        if explanation.source is not None:
            lines.append(f"  source  {printable(explanation.source)}")
        lines.append(f"  output  {marked(explanation.output, explanation.words, self.colour)}")
        doubts = [f"{w.text} {w.confidence:.2f} {alternative_of(w)}" for w in explanation.doubts]
        if doubts:
            lines.append(f"  doubts  {printable('; '.join(doubts))}")
        for span in explanation.omissions:
            lines.append(f"  lacks   {printable(span.missing or '')} (at character {span.start})")
        return "\n".join(lines)

    def _candidates(self, explanation: Explanation) -> str:
        candidates = explanation.candidates
        features = list(candidates[0].contributions)
        lines = [f"The best {len(candidates)} of {explanation.distinct} distinct candidates:"]
        rows = [["", "total" if features else "utility", *features, "copies"]]
        for rank, each in enumerate(candidates, 1):
            members = ", ".join(name_of(member, self.member_names) for member in each.members)
            lines.append(printable(f"{rank}  {each.text}  ({members})"))
            parts = [f"{value:+.2f}" for value in each.contributions.values()]
            rows.append([str(rank), f"{each.score:.2f}", *parts, str(each.copies)])
        lines += ["", format_table(rows)]
        if features:
            lines.append(
                "Each feature's part is its weight times its distance from the mean candidate."
            )
        return "\n".join(lines)
