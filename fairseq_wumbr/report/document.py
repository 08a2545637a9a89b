"""A report before it has a format. Every string is plain text, which each format escapes."""

from collections.abc import Sequence
from dataclasses import dataclass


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
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    alignment: str
    cuts: Sequence[int] = ()  # the columns at which a table too wide for a page may be cut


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
