"""Binarises a user's raw text with one SentencePiece vocabulary for both languages.

Writes `bin/`, the test set as `source.txt` and `reference.txt`, and `valid-reference.txt`. Text
streams through, so the corpus may be large.
"""

import random
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import sentencepiece
from binarize import learn_subwords, preprocess
from corpora import MAX_LINE_CHARACTERS, SPLITS, check_test_size
from log_warnings import warn

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.formats.lines import read_lines

# A longer training pair is left out. A longer line of the other sets is an error, since fairseq's
# models have 1,024 positions.
MOST_PIECES = {"train": 250, "valid": 1000, "test": 1000}
# The vocabulary is learned on at most so many pairs, taken at random.
VOCABULARY_PAIRS = 1_000_000


def read_pairs(raw: Path, split: str, languages: Sequence[str]) -> Iterator[list[str]]:
    """fairseq splits at every kind of space, so only the plain one may reach SentencePiece."""
    sides = (read_lines(raw / f"{split}.{each}", MAX_LINE_CHARACTERS) for each in languages)
    for pair in zip(*sides, strict=True):
        yield [" ".join(line.split()) for line in pair]


def learn_pieces(raw: Path, languages: Sequence[str], pieces: int) -> None:
    size = sum(1 for _ in read_pairs(raw, "train", languages))
    chosen = set(random.Random(1).sample(range(size), min(size, VOCABULARY_PAIRS)))
    pairs = enumerate(read_pairs(raw, "train", languages))
    lines = [line for number, pair in pairs if number in chosen for line in pair if line]
    # Each character is a piece, and so are SentencePiece's own symbols.
    if pieces < (least := len({character for line in lines for character in line}) + 4):
        raise WumbrError(
            f"the training text has {least - 4:,} different characters, too many for subwords = "
            f"{pieces:,}; set subwords to {least:,} or more"
        )
    # The default rule would turn Chinese punctuation into ASCII, which no reference matches.
    learn_subwords(lines, Path("spm.model"), pieces, normalization_rule_name="identity")


def encode(raw: Path, split: str, languages: Sequence[str]) -> None:
    encoder = sentencepiece.SentencePieceProcessor(model_file="spm.model")
    most, dropped, number = MOST_PIECES[split], [], 0
    paths = [Path(f"{split}.{language}") for language in languages]
    with paths[0].open("w", encoding="utf-8") as one, paths[1].open("w", encoding="utf-8") as other:
        for number, pair in enumerate(read_pairs(raw, split, languages), 1):
            sides = [encoder.encode(line, out_type=str) for line in pair]
            shortest, longest = sorted(map(len, sides))
            if split == "train" and not 0 < shortest <= longest <= most:
                dropped.append(number)
            elif longest > most:
                raise WumbrError(
                    f"{paths[len(sides[1]) == longest]}, line {number}: its {longest:,} pieces are "
                    f"over the limit of {most:,}; split the line, or remove the pair"
                )
            else:
                one.write(" ".join(sides[0]) + "\n")
                other.write(" ".join(sides[1]) + "\n")
    if len(dropped) == number:
        raise WumbrError(f"no training pair has 1 to {most} pieces a side; give a sentence a line")
    if dropped:
        warn(
            f"{len(dropped):,} of {number:,} training pairs are left out, first line "
            f"{dropped[0]:,}, since a side is empty or has over {most} pieces"
        )


@exit_on_error()
def main(folder: str, source: str, target: str, subwords: str) -> None:
    raw, languages = Path(folder), (source, target)
    check_test_size(sum(1 for _ in read_pairs(raw, "test", languages)))
    learn_pieces(raw, languages, int(subwords))
    for split in reversed(SPLITS):
        encode(raw, split, languages)
    preprocess(Path(), languages, SPLITS, "--joined-dictionary")
    shutil.copyfile(raw / f"test.{source}", "source.txt")
    shutil.copyfile(raw / f"test.{target}", "reference.txt")
    shutil.copyfile(raw / f"valid.{target}", "valid-reference.txt")


if __name__ == "__main__":
    main(*sys.argv[1:])
