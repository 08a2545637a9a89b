"""Learn a joint SentencePiece vocabulary and binarise raw parallel text for fairseq.

    python examples/stages/binarize.py RAW OUT --train train --valid val --test test_2016_flickr

RAW holds NAME.de and NAME.en for each split. OUT gets `spm.model`, the pieces and `bin/`.
"""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.formats.lines import read_lines

LANGUAGES = ("de", "en")


def read_split(raw: Path, name: str) -> dict[str, list[str]]:
    sides = {language: list(read_lines(str(raw / f"{name}.{language}"))) for language in LANGUAGES}
    if len({len(lines) for lines in sides.values()}) > 1:
        counts = " and ".join(f"{raw / name}.{k} has {len(v)} lines" for k, v in sides.items())
        raise WumbrError(f"{counts}; the two sides must be aligned line by line")
    return sides


def learn_subwords(lines: Sequence[str], path: Path, pieces: int, **options: Any) -> None:
    with path.open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=pieces,
            character_coverage=1.0,
            hard_vocab_limit=False,
            minloglevel=2,
            **options,
        )


def binarize(raw: Path, out: Path, splits: Sequence[str], pieces: int) -> Path:
    """`splits` names the training, validation and test sets. Returns the binarised folder.

    fairseq calls the test sets `test`, `test1`, `test2` and so on.
    """
    texts = {name: read_split(raw, name) for name in splits}
    out.mkdir(parents=True, exist_ok=True)
    training = [line for side in texts[splits[0]].values() for line in side]
    learn_subwords(training, out / "spm.model", pieces)
    encoder = sentencepiece.SentencePieceProcessor(model_file=str(out / "spm.model"))
    for name, sides in texts.items():
        for language, lines in sides.items():
            encoded = "".join(" ".join(line) + "\n" for line in encoder.encode(lines, out_type=str))
            (out / f"{name}.{language}").write_text(encoded, encoding="utf-8")
    return preprocess(out, LANGUAGES, splits, "--joined-dictionary")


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
