"""The pieces of a report, before it has a format. Every string in them is plain text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2  # 1 to 3


@dataclass(frozen=True)
class Paragraph:
    text: str


class Bold(str):
    """The text of a cell that is shown in bold."""


@dataclass(frozen=True)
class Grid:
    """A table as it is shown."""

    name: str  # for LaTeX's \label
    subject: str  # the start of its caption
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    alignment: str  # a letter for each column: l for labels, r for numbers, p for long text
    cuts: Sequence[int] = ()  # the columns before which a table too wide for a page may be cut
    #: Sentences for the caption, by the title of the column that they explain.
    notes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def caption(self) -> str:
        return self.caption_of(range(len(self.header)))

    def caption_of(self, columns: Iterable[int]) -> str:
        """The caption of a part of the table, which explains only the columns of that part."""
        notes = (note for column in columns for note in self.notes.get(self.header[column], ()))
        return " ".join(filter(None, [self.subject, *dict.fromkeys(notes)]))


@dataclass(frozen=True)
class Picture:
    name: str  # of its files, without the suffix
    description: str
    caption: str
    svg: bytes
    pdf: bytes


Block = Heading | Paragraph | Grid | Picture


def one_line(text: str) -> str:
    """Replace line breaks, which would end a table's row, and control characters."""
    spaced = (" " if character.isspace() else character for character in text)
    return "".join("\ufffd" if each < " " or "\x7f" <= each <= "\x9f" else each for each in spaced)
