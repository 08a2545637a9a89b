"""Learn a joint SentencePiece vocabulary and binarise raw parallel text for fairseq.

    python examples/stages/binarize.py RAW OUT --train train --valid val --test test_2016_flickr

RAW holds NAME.de and NAME.en for each split. OUT gets `spm.model`, the pieces and `bin/`.
"""

import argparse
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import sentencepiece
from log_warnings import warn
from parallel_text import Pair, read_pairs, sides, write_pairs

from fairseq_wumbr.core.errors import WumbrError, exit_on_error

# A longer training pair is left out. A longer line of the other sets is an error, since fairseq's
# models have 1,024 positions.
MOST_TRAINING_PIECES, MOST_PIECES = 250, 1000
# The vocabulary is learned on at most so many pairs, taken at random.
VOCABULARY_PAIRS = 1_000_000


def binarize(
    raw: Path,
    out: Path,
    splits: Sequence[str],
    pieces: int,
    languages: Sequence[str] = ("de", "en"),
    normalization: str = "nmt_nfkc",
) -> Path:
    """`splits` names the training, validation and test sets. Returns the binarised folder.

    fairseq calls the test sets `test`, `test1`, `test2` and so on.
    """
    out.mkdir(parents=True, exist_ok=True)
    model = out / "spm.model"
    learn_pieces(sides(raw / splits[0], languages), model, pieces, normalization)
    for split in reversed(splits):  # the small sets first, so that their errors come early
        pairs = encode(sides(raw / split, languages), model, is_training=split == splits[0])
        write_pairs(sides(out / split, languages), pairs)
    return preprocess(out, languages, splits, "--joined-dictionary")


def with_plain_spaces(paths: Sequence[Path]) -> Iterator[Pair]:
    """fairseq splits at every kind of space, so only the plain one may reach SentencePiece."""
    for pair in read_pairs(paths):
        yield [" ".join(line.split()) for line in pair]


def learn_pieces(paths: Sequence[Path], model: Path, pieces: int, normalization: str) -> None:
    size = sum(1 for _ in read_pairs(paths))
    chosen = set(random.Random(1).sample(range(size), min(size, VOCABULARY_PAIRS)))
    pairs = enumerate(with_plain_spaces(paths))
    lines = [line for number, pair in pairs if number in chosen for line in pair if line]
    # Each character is a piece, and so are SentencePiece's own symbols.
    if pieces < (least := len({character for line in lines for character in line}) + 4):
        raise WumbrError(
            f"the training text has {least - 4:,} different characters, too many for subwords = "
            f"{pieces:,}; set subwords to {least:,} or more"
        )
    with model.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=pieces,
            character_coverage=1.0,
            hard_vocab_limit=False,
            normalization_rule_name=normalization,
            minloglevel=2,
        )


def encode(paths: Sequence[Path], model: Path, is_training: bool) -> Iterator[Pair]:
    encoder = sentencepiece.SentencePieceProcessor(model_file=str(model))
    most, dropped, number = MOST_TRAINING_PIECES if is_training else MOST_PIECES, [], 0
    for number, pair in enumerate(with_plain_spaces(paths), 1):
        source, target = (encoder.encode(line, out_type=str) for line in pair)
        shortest, longest = sorted([len(source), len(target)])
        if is_training and (shortest == 0 or longest > most):
            dropped.append(number)
        elif longest > most:
            path = paths[1] if len(target) == longest else paths[0]
            raise WumbrError(
                f"{path.name}, line {number}: its {longest:,} pieces are over the limit of "
                f"{most:,}; split the line, or remove the pair"
            )
        else:
            yield " ".join(source), " ".join(target)
    if is_training and len(dropped) == number:
        raise WumbrError(f"no training pair has 1 to {most} pieces a side; give a sentence a line")
    if dropped:
        warn(
            f"{len(dropped):,} of {number:,} training pairs are left out, first line "
            f"{dropped[0]:,}, since a side is empty or has over {most} pieces"
        )


def preprocess(out: Path, languages: Sequence[str], splits: Sequence[str], *flags: str) -> Path:
    """Run fairseq-preprocess on the subwords in `out`. Returns `out/bin`."""
    partial, final = out / "bin.partial", out / "bin"
    shutil.rmtree(partial, ignore_errors=True)
    command = [sys.executable, "-m", "fairseq_cli.preprocess", *flags]
    command += ["-s", languages[0], "-t", languages[1], "--destdir", partial.name]
    command += ["--trainpref", splits[0], "--validpref", splits[1]]
    command += ["--testpref", ",".join(splits[2:])]
    done = subprocess.run(command, cwd=out, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise WumbrError(f"fairseq-preprocess failed:\n{done.stderr}")
    shutil.rmtree(final, ignore_errors=True)
    return partial.rename(final)


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("raw", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--train", default="train")
    parser.add_argument("--valid", default="val")
    parser.add_argument("--test", nargs="+", default=["test_2016_flickr"])
    parser.add_argument("--pieces", type=int, default=4000)
    args = parser.parse_args()
    print(binarize(args.raw, args.out, [args.train, args.valid, *args.test], args.pieces))


if __name__ == "__main__":
    main()
