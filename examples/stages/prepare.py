"""Prepares a public corpus: `bin/`, and the test set as plain `source.txt` and `reference.txt`.

IWSLT14 and WMT14 are cleaned, split and segmented by the rules of fairseq's translation examples.
Their text streams through, since WMT14 has millions of lines.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, islice
from pathlib import Path

from binarize import binarize, preprocess
from corpora import CORPORA, IWSLT14, MULTI30K_SPLITS, SPLITS, WMT14
from launch import count_cores
from parallel_text import PLAIN_TEST_SET, Pair, read_long_lines, read_pairs, sides, write_pairs
from sacremoses import MosesPunctNormalizer, MosesTokenizer
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.formats.lines import read_lines

_TALK_METADATA = re.compile("<url>|<talkid>|<keywords>")
_TALK_TAGS = re.compile("</?(?:title|description)>")
_SEGMENT_TAGS = re.compile(r'<seg id="\d*">|</seg>')


def iwslt14(raw: Path, merges: int, workers: int) -> None:
    """Lower-cased. Pairs are filtered before BPE, and every 23rd of the rest is for validation."""
    languages = ("de", "en")

    def talks(path: Path) -> Iterator[str]:
        lines = read_long_lines(path)
        return (_TALK_TAGS.sub("", line) for line in lines if not _TALK_METADATA.search(line))

    def lowered(pairs: Iterable[Pair]) -> Iterator[Pair]:
        return ((source.lower(), target.lower()) for source, target in pairs)

    tokenize = functools.partial(tokenize_pair, languages=languages, split_hyphens=False)
    train, *tests = _file_pairs(raw, IWSLT14.members)
    pairs = _in_parallel(tokenize, read_pairs(train, talks), workers)
    _write_splits(lowered(pair for pair in pairs if _fits(pair, 175)), 23, languages)
    write_pairs(sides("tokenised.test", languages), lowered(map(tokenize, _test_set(tests))))
    _segment(languages, merges, None)


def wmt14(raw: Path, merges: int, workers: int) -> None:
    """Every 100th pair is for validation. Pairs are filtered after BPE."""
    languages = ("en", "de")
    names = [name for archive in WMT14 for name in archive.members]
    *train, test = ((english, german) for german, english in _file_pairs(raw, names))
    pairs = chain.from_iterable(map(read_pairs, train))
    tokenize = functools.partial(tokenize_pair, languages=languages, split_hyphens=True)
    normalized = functools.partial(tokenize, normalize=True)
    _write_splits(_in_parallel(normalized, pairs, workers), 100, languages)
    write_pairs(sides("tokenised.test", languages), map(tokenize, _test_set([test])))
    _segment(languages, merges, 250)


def tokenize_pair(
    pair: Pair, languages: Pair, split_hyphens: bool, normalize: bool = False
) -> Pair:
    tokenised = []
    for text, language in zip(pair, languages, strict=True):
        normalizer, tokenizer = _moses(language)
        if normalize:
            text = normalizer.normalize(text)
            text = "".join(character if character.isprintable() else " " for character in text)
        tokenised.append(tokenizer.tokenize(text, split_hyphens, return_str=True))
    return tuple(tokenised)


@functools.cache
def _moses(language: str) -> tuple[MosesPunctNormalizer, MosesTokenizer]:
    return MosesPunctNormalizer(language, perl_parity=True), MosesTokenizer(language)


def _file_pairs(raw: Path, members: Sequence[str]) -> list[tuple[Path, Path]]:
    """The unpacked files of an archive, which lists each German file before its English one."""
    paths = [raw / Path(name).name for name in members]
    return list(zip(paths[::2], paths[1::2], strict=True))


def _test_set(files: Sequence[Sequence[Path]]) -> list[Pair]:
    """Writes the text as published, for scoring. The model's copy gets straight apostrophes."""

    def segments(path: Path) -> Iterator[str]:
        lines = (line for line in read_lines(path) if "<seg id" in line)
        return (_SEGMENT_TAGS.sub("", line).strip() for line in lines)

    pairs = [pair for both in files for pair in read_pairs(both, segments)]
    write_pairs(PLAIN_TEST_SET, pairs)
    return [(source.replace("’", "'"), target.replace("’", "'")) for source, target in pairs]


def _in_parallel(
    function: Callable[[Pair], Pair], pairs: Iterator[Pair], workers: int
) -> Iterator[Pair]:
    # multiprocessing.Pool ends its workers by SIGTERM, and hangs if they inherit a handler for it.
    with ProcessPoolExecutor(workers) as pool:
        # In batches, since map would read the whole corpus ahead of the workers.
        while batch := list(islice(pairs, 100_000)):
            yield from pool.map(function, batch, chunksize=1000)


def _fits(pair: Pair, most: int) -> bool:
    """Both sides have 1 to `most` words, and neither is over 1.5 times as long as the other."""
    shorter, longer = sorted(len(side.split()) for side in pair)
    return shorter >= 1 and longer <= most and longer <= 1.5 * shorter


def _write_splits(pairs: Iterable[Pair], period: int, languages: Pair) -> None:
    """One pair in each `period` goes to the validation set, and the others to the training set."""
    valid = []

    def train() -> Iterator[Pair]:
        for number, pair in enumerate(pairs, 1):
            if number % period:
                yield pair
            else:
                valid.append(pair)

    write_pairs(sides("tokenised.train", languages), train())
    if not valid:
        raise WumbrError(f"the corpus has fewer than {period} usable pairs; check the archives")
    write_pairs(sides("tokenised.valid", languages), valid)


def _segment(languages: Pair, merges: int, most: int | None) -> None:
    """Learn and apply one BPE for both languages. Only the test set keeps pairs over `most`."""
    read = functools.partial(read_lines, limit=10_000_000)  # tokenising makes a line longer
    with open("bpe.codes", "w+", encoding="utf-8") as codes:
        learn_bpe(chain(*map(read, sides("tokenised.train", languages))), codes, merges)
        bpe = BPE(codes)
    for split in SPLITS:
        paths = sides(f"tokenised.{split}", languages)
        pairs = ([bpe.segment(side) for side in pair] for pair in read_pairs(paths, read))
        kept = (pair for pair in pairs if most is None or split == "test" or _fits(pair, most))
        write_pairs(sides(split, languages), kept)
        for path in paths:
            path.unlink()


@exit_on_error()
def main(corpus: str, folder: str, subwords: str) -> None:
    raw, workers = Path(folder), min(count_cores(), 16)
    languages = CORPORA[corpus].source, CORPORA[corpus].target
    if corpus == "multi30k":
        binarize(raw, Path(), MULTI30K_SPLITS, int(subwords))
        write_pairs(PLAIN_TEST_SET, read_pairs(sides(raw / MULTI30K_SPLITS[-1], languages)))
    else:
        {"iwslt14": iwslt14, "wmt14": wmt14}[corpus](raw, int(subwords), workers)
        preprocess(Path(), languages, SPLITS, "--workers", str(workers))


if __name__ == "__main__":
    main(*sys.argv[1:])
