"""A report before it has a format. Every string is plain text, which each format escapes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2  # 1 to 3


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Strong:
    """A cell in bold."""

    text: str

    def __str__(self) -> str:
        return self.text


Cell = str | Strong


@dataclass(frozen=True)
class Grid:
    """`alignment` has a letter for each column: l for labels, r for numbers, p for long text."""

    name: str  # for LaTeX's \label
    subject: str  # the start of its caption
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    alignment: str
    cuts: Sequence[int] = ()  # the columns at which a table too wide for a page may be cut
    notes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by a column's title

    @property
    def caption(self) -> str:
        return self.caption_of(range(len(self.header)))

    def caption_of(self, columns: Iterable[int]) -> str:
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
    """Line breaks would end a table's row, and no format shows control characters."""
    spaced = (" " if character.isspace() else character for character in text)
    return "".join("\ufffd" if each < " " or "\x7f" <= each <= "\x9f" else each for each in spaced)
