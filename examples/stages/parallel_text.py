"""Reads and writes a corpus one pair of lines at a time, so that it need not fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import read_lines

Pair = Sequence[str]  # a source and its target

# Crawled text has very long lines. They are read, and dropped later for their length.
MAX_LINE_CHARACTERS = 1_000_000
# Where each way to prepare a corpus leaves the test set as plain text.
PLAIN_TEST_SET = (Path("source.txt"), Path("reference.txt"))


def sides(stem: str | Path, languages: Sequence[str]) -> list[Path]:
    """The two files of a split, such as train.de and train.en."""
    return [Path(f"{stem}.{language}") for language in languages]


def read_long_lines(path: Path) -> Iterator[str]:
    return read_lines(path, MAX_LINE_CHARACTERS)


def read_pairs(
    paths: Sequence[Path], read: Callable[[Path], Iterable[str]] = read_long_lines
) -> Iterator[Pair]:
    for count, (source, target) in enumerate(zip_longest(*map(read, paths))):
        if source is None or target is None:
            short, long = paths if source is None else paths[::-1]
            raise WumbrError(
                f"{short} ends after {count:,} sentences, but {long} goes on; the two sides must "
                "be aligned line by line"
            )
        yield source, target


def write_pairs(paths: Sequence[Path], pairs: Iterable[Pair]) -> None:
    with paths[0].open("w", encoding="utf-8") as one, paths[1].open("w", encoding="utf-8") as other:
        for source, target in pairs:
            one.write(f"{source}\n")
            other.write(f"{target}\n")


def write_lines(name: str, lines: Iterable[str]) -> None:
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
