"""Binarises a user's raw text as `bin/`, and copies the plain text that is scored or tuned on."""

import shutil
import sys
from pathlib import Path

from binarize import binarize
from corpora import SPLITS, check_test_size
from parallel_text import PLAIN_TEST_SET, read_pairs, sides, write_pairs

from fairseq_wumbr.core.errors import exit_on_error


@exit_on_error()
def main(raw: str, source: str, target: str, subwords: str) -> None:
    test = list(read_pairs(sides(f"{raw}/test", (source, target))))
    check_test_size(len(test))
    write_pairs(PLAIN_TEST_SET, test)
    shutil.copyfile(f"{raw}/valid.{target}", "valid-reference.txt")
    # The default would turn Chinese punctuation into ASCII, which no reference matches.
    binarize(Path(raw), Path(), SPLITS, int(subwords), (source, target), normalization="identity")


if __name__ == "__main__":
    main(*sys.argv[1:])
