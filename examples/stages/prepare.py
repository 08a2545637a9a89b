"""Turns raw files into `bin/`, and the test set into plain `source.txt` and `reference.txt`."""

import argparse
import subprocess
import sys
from pathlib import Path

from corpora import CORPORA, MULTI30K_SPLITS
from local import count_cores

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.formats.lines import read_lines


def prepare_multi30k(raw: Path, pieces: int) -> None:
    from binarize import binarize

    binarize(raw, Path(), MULTI30K_SPLITS, pieces)
    for name, language in (("source.txt", "de"), ("reference.txt", "en")):
        lines = read_lines(raw / f"{MULTI30K_SPLITS[-1]}.{language}")
        Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def prepare_with_moses(corpus: str, raw: Path, merges: int) -> None:
    import recipes

    workers = min(count_cores(), 16)
    {"iwslt14": recipes.iwslt14, "wmt14": recipes.wmt14}[corpus](raw, merges, workers)
    command = [sys.executable, "-m", "fairseq_cli.preprocess", "--destdir", "bin"]
    command += ["-s", CORPORA[corpus].source, "-t", CORPORA[corpus].target]
    command += ["--trainpref", "train", "--validpref", "valid", "--testpref", "test"]
    if subprocess.run([*command, "--workers", str(workers)]).returncode:
        raise WumbrError("fairseq-preprocess failed; its message is above")


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=CORPORA)
    parser.add_argument("raw", type=Path)
    parser.add_argument("subwords", type=int)
    args = parser.parse_args()
    if args.corpus == "multi30k":
        prepare_multi30k(args.raw, args.subwords)
    else:
        prepare_with_moses(args.corpus, args.raw, args.subwords)


if __name__ == "__main__":
    main()
