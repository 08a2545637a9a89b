"""Prepares a public corpus: `bin/`, and the test set as plain `source.txt` and `reference.txt`.

IWSLT14 and WMT14 are cleaned, split and segmented by the rules of fairseq's translation examples.
Their text streams through, since WMT14 has millions of lines.
"""

import functools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import chain, islice, zip_longest
from pathlib import Path

from binarize import binarize, preprocess
from corpora import (
    CORPORA,
    IWSLT14,
    MAX_LINE_CHARACTERS,
    MULTI30K_SPLITS,
    SPLITS,
    WMT14,
    write_lines,
)
from launch import count_cores
from sacremoses import MosesPunctNormalizer, MosesTokenizer
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.formats.lines import read_lines

Pair = tuple[str, str]  # source, target

_TALK_METADATA = re.compile("<url>|<talkid>|<keywords>")
_TALK_TAGS = re.compile("</?(?:title|description)>")
_SEGMENT_TAGS = re.compile(r'<seg id="\d*">|</seg>')


def iwslt14(raw: Path, merges: int, workers: int) -> None:
    """Lower-cased. Pairs are filtered before BPE, and every 23rd of the rest is for validation."""
    languages = ("de", "en")

    def talks(path: Path) -> Iterator[str]:
        lines = read_lines(path, MAX_LINE_CHARACTERS)
        return (_TALK_TAGS.sub("", line) for line in lines if not _TALK_METADATA.search(line))

    def lowered(pairs: Iterable[Pair]) -> Iterator[Pair]:
        return ((source.lower(), target.lower()) for source, target in pairs)

    tokenize = functools.partial(tokenize_pair, languages=languages, split_hyphens=False)
    train, *tests = _file_pairs(raw, IWSLT14.members)
    pairs = _aligned(train, talks)
    kept = (pair for pair in _in_parallel(tokenize, pairs, workers) if _fits(pair, 175))
    _write_splits(lowered(kept), 23, languages)

    test = lowered(map(tokenize, _test_set(tests)))
    _write(test, [f"tokenised.test.{each}" for each in languages])
    _segment(languages, merges, None)


def wmt14(raw: Path, merges: int, workers: int) -> None:
    """Every 100th pair is for validation. Pairs are filtered after BPE."""
    languages = ("en", "de")
    read = functools.partial(read_lines, limit=MAX_LINE_CHARACTERS)
    names = [name for archive in WMT14 for name in archive.members]
    *train, test = ((english, german) for german, english in _file_pairs(raw, names))
    pairs = chain.from_iterable(_aligned(files, read) for files in train)
    tokenize = functools.partial(tokenize_pair, languages=languages, split_hyphens=True)
    normalized = functools.partial(tokenize, normalize=True)
    _write_splits(_in_parallel(normalized, pairs, workers), 100, languages)

    _write(map(tokenize, _test_set([test])), [f"tokenised.test.{each}" for each in languages])
    _segment(languages, merges, 250)


def tokenize_pair(
    pair: Pair, languages: Pair, split_hyphens: bool, normalize: bool = False
) -> Pair:
    sides = []
    for text, language in zip(pair, languages, strict=True):
        normalizer, tokenizer = _moses(language)
        if normalize:
            text = normalizer.normalize(text)
            text = "".join(character if character.isprintable() else " " for character in text)
        sides.append(tokenizer.tokenize(text, split_hyphens, return_str=True))
    return sides[0], sides[1]


@functools.cache
def _moses(language: str) -> tuple[MosesPunctNormalizer, MosesTokenizer]:
    return MosesPunctNormalizer(language, perl_parity=True), MosesTokenizer(language)


def _file_pairs(raw: Path, members: Sequence[str]) -> list[tuple[Path, Path]]:
    """The unpacked files of an archive, which lists each German file before its English one."""
    paths = [raw / Path(name).name for name in members]
    return list(zip(paths[::2], paths[1::2], strict=True))


def _aligned(paths: Sequence[Path], read: Callable[[Path], Iterable[str]]) -> Iterator[Pair]:
    for count, (source, target) in enumerate(zip_longest(*map(read, paths))):
        if source is None or target is None:
            short, long = paths if source is None else paths[::-1]
            raise WumbrError(
                f"{short.name} ends after {count:,} sentences, but {long.name} goes on; "
                "fetch the archive again"
            )
        yield source, target


def _test_set(files: Sequence[Sequence[Path]]) -> list[Pair]:
    """Writes the text as published, for scoring. The model's copy gets straight apostrophes."""

    def segments(path: Path) -> Iterator[str]:
        lines = (line for line in read_lines(path) if "<seg id" in line)
        return (_SEGMENT_TAGS.sub("", line).strip() for line in lines)

    pairs = [pair for both in files for pair in _aligned(both, segments)]
    _write(pairs, ["source.txt", "reference.txt"])
    return [(source.replace("’", "'"), target.replace("’", "'")) for source, target in pairs]


def _in_parallel(
    function: Callable[[Pair], Pair], pairs: Iterator[Pair], workers: int
) -> Iterator[Pair]:
    # multiprocessing.Pool ends its workers by SIGTERM, and hangs if they inherit a handler for it.
    with ProcessPoolExecutor(workers) as pool:
        # In batches, since map would read the whole corpus ahead of the workers.
        while batch := list(islice(pairs, 100_000)):
            yield from pool.map(function, batch, chunksize=1000)


def _fits(pair: Sequence[str], most: int) -> bool:
    """Both sides have 1 to `most` words, and neither is over 1.5 times as long as the other."""
    shorter, longer = sorted(len(side.split()) for side in pair)
    return shorter >= 1 and longer <= most and longer <= 1.5 * shorter


def _write(rows: Iterable[Sequence[str]], names: Sequence[str]) -> None:
    """Column i goes to file i."""
    with ExitStack() as stack:
        files = [stack.enter_context(open(name, "w", encoding="utf-8")) for name in names]
        for row in rows:
            for file, text in zip(files, row, strict=True):
                file.write(f"{text}\n")


def _write_splits(pairs: Iterable[Pair], period: int, languages: Pair) -> None:
    valid = []

    def train() -> Iterator[Pair]:
        for number, pair in enumerate(pairs, 1):
            if number % period:
                yield pair
            else:
                valid.append(pair)

    _write(train(), [f"tokenised.train.{each}" for each in languages])
    if not valid:
        raise WumbrError(f"the corpus has fewer than {period} usable pairs; check the archives")
    _write(valid, [f"tokenised.valid.{each}" for each in languages])


def _segment(languages: Pair, merges: int, most: int | None) -> None:
    """Learn and apply one BPE for both languages. Only the test set keeps pairs over `most`."""
    read = functools.partial(read_lines, limit=10 * MAX_LINE_CHARACTERS)
    lines = chain.from_iterable(read(f"tokenised.train.{each}") for each in languages)
    counts = Counter(word for line in lines for word in line.split())
    with open("bpe.codes", "w+", encoding="utf-8") as codes:
        learn_bpe(
            (f"{word} {count}" for word, count in counts.items()), codes, merges, is_dict=True
        )
        bpe = BPE(codes)
    for split in SPLITS:
        paths = [Path(f"tokenised.{split}.{each}") for each in languages]
        rows = ([bpe.segment(side) for side in pair] for pair in _aligned(paths, read))
        kept = (row for row in rows if most is None or split == "test" or _fits(row, most))
        _write(kept, [f"{split}.{each}" for each in languages])
        for path in paths:
            path.unlink()


@exit_on_error()
def main(corpus: str, folder: str, subwords: str) -> None:
    raw, workers = Path(folder), min(count_cores(), 16)
    if corpus == "multi30k":
        binarize(raw, Path(), MULTI30K_SPLITS, int(subwords))
        write_lines("source.txt", read_lines(raw / f"{MULTI30K_SPLITS[-1]}.de"))
        write_lines("reference.txt", read_lines(raw / f"{MULTI30K_SPLITS[-1]}.en"))
    else:
        {"iwslt14": iwslt14, "wmt14": wmt14}[corpus](raw, int(subwords), workers)
        languages = CORPORA[corpus].source, CORPORA[corpus].target
        preprocess(Path(), languages, SPLITS, "--workers", str(workers))


if __name__ == "__main__":
    main(*sys.argv[1:])
