"""Binarises a user's raw text with one SentencePiece vocabulary for both languages.

Writes `bin/`, the test set as `source.txt` and `reference.txt`, and `valid-reference.txt`. Text
streams through, so the corpus may be large.
"""

import argparse
import random
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import sentencepiece
from binarize import preprocess
from log_warnings import warn
from own_data import MAX_LINE_CHARACTERS, SPLITS
from references import check_test_size

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.formats.lines import read_lines

# Longer training pairs are left out. No other line is, so it must fit fairseq's 1,024 positions.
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
    with open("spm.model", "wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=pieces,
            character_coverage=1.0,
            hard_vocab_limit=False,
            # The default would turn Chinese punctuation into ASCII, which no reference matches.
            normalization_rule_name="identity",
            minloglevel=2,
        )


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
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("raw", type=Path)
    parser.add_argument("languages", nargs=2)
    parser.add_argument("subwords", type=int)
    args = parser.parse_args()
    source, target = args.languages

    check_test_size(sum(1 for _ in read_pairs(args.raw, "test", args.languages)))
    learn_pieces(args.raw, args.languages, args.subwords)
    for split in reversed(SPLITS):
        encode(args.raw, split, args.languages)
    preprocess(Path(), args.languages, SPLITS)
    shutil.copyfile(args.raw / f"test.{source}", "source.txt")
    shutil.copyfile(args.raw / f"test.{target}", "reference.txt")
    shutil.copyfile(args.raw / f"valid.{target}", "valid-reference.txt")


if __name__ == "__main__":
    main()
