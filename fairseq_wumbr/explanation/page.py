"""Explanations as one self-contained HTML page, on which the outputs can be corrected and saved.

The page's markup, style and script are in page.html.jinja.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from fairseq_wumbr.core.decision import Word
from fairseq_wumbr.explanation import contents
from fairseq_wumbr.explanation.contents import Explanation, Totals, name_of


@dataclass(frozen=True)
class Page:
    member_names: Sequence[str]
    #: What the confidence score is called, such as "predicted chrF".
    confidence_name: str
    signature: str
    totals: Totals
    #: The number of sources, if the page shows them all and so can save a whole file.
    #: If it is None, the page saves its own lines with their ids.
    lines: int | None

    def render(self, explanations: Sequence[Explanation]) -> Iterator[str]:
        """The page's text, piece by piece, with `explanations` in their order."""
        environment = Environment(
            loader=PackageLoader("fairseq_wumbr.explanation", "."),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters.update(
            percent="{:.0%}".format,
            thousands="{:,}".format,
            hint=_hint,
            confidence=contents.shown_confidence,
        )
        return environment.get_template("page.html.jinja").generate(
            page=self,
            explanations=explanations,
            DOUBTFUL=contents.DOUBTFUL,
            UNSURE=contents.UNSURE,
            stretches=contents.stretches,
            doubt_level=contents.doubt_level,
            wins_table=contents.wins_table,
            support_table=contents.support_table,
            candidates_table=_candidates_table,
        )


def _hint(word: Word) -> str:
    return f"{word.confidence:.0%} {contents.alternative_of(word)}"


def _candidates_table(explanation: Explanation, names: Sequence[str]) -> list[list[str]]:
    """A header, then a row for each candidate."""
    features = list(explanation.candidates[0].contributions)
    rows = [["candidate", "total" if features else "utility", *features, "copies", "from"]]
    for each in explanation.candidates:
        parts = [f"{value:+.2f}" for value in each.contributions.values()]
        members = ", ".join(name_of(member, names) for member in each.members)
        rows.append([each.text, f"{each.score:.2f}", *parts, str(each.copies), members])
    return rows
