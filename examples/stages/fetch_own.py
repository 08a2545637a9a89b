"""Copies a user's corpus into `raw/`, and refuses text that is not aligned line by line.

`files.json` has each file's name in `raw/` and its path, each source before its target.
"""

import json
import shutil
import sys
from array import array
from collections.abc import Sequence
from pathlib import Path

from alignment import check_alignment
from log_warnings import warn
from parallel_text import MAX_LINE_CHARACTERS

from fairseq_wumbr.core.cleaning import scheme_of_lines
from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.core.pool import MAX_TEXT_CHARACTERS
from fairseq_wumbr.formats.lines import read_lines

RAW = Path("raw")


def copy_text(path: str, name: str) -> Sequence[int]:
    """Copy a file with plain line ends. Returns the lengths of its lines."""
    is_train = name.startswith("train.")
    lengths, head, has_carriage_return = array("I"), [], False
    with (RAW / name).open("w", encoding="utf-8", newline="\n") as copy:
        lines = read_lines(path, MAX_LINE_CHARACTERS if is_train else MAX_TEXT_CHARACTERS)
        for number, line in enumerate(lines, 1):
            has_carriage_return |= "\r" in line.rstrip()
            if number <= 1000 and line.strip():
                head.append(line)
            # Line breaks of other kinds would be taken for line ends later.
            text = " ".join(line.splitlines()).strip()
            lengths.append(len(text))
            copy.write(f"{text}\n")
    if has_carriage_return and len(lengths) == 1:
        raise WumbrError(f"{path} ends its lines with CR alone; save it with LF or CRLF")
    if scheme := scheme_of_lines(head):
        raise WumbrError(
            f"{path} has the subword marks of {scheme}; give "
            "plain text, or as --data the folder that fairseq-preprocess made of it"
        )
    if not is_train and 0 in lengths and any(lengths):
        warn(
            f"{path} has {lengths.count(0):,} empty line(s), first line {lengths.index(0) + 1:,}; "
            "each counts as a sentence"
        )
    return lengths


@exit_on_error()
def main() -> None:
    files = json.loads(Path("files.json").read_text(encoding="utf-8"))
    RAW.mkdir()
    texts = []
    for name, path in files.items():
        if name.startswith("dict.") or name.count(".") > 1:
            shutil.copyfile(path, RAW / name)
        else:
            texts.append(name)
    for pair in zip(texts[::2], texts[1::2], strict=True):
        paths = [files[name] for name in pair]
        lengths = [copy_text(files[name], name) for name in pair]
        check_alignment(paths, lengths, pair[0].partition(".")[0], "--force" in sys.argv)


if __name__ == "__main__":
    main()
