"""Writes the sentences that a rule is tuned on: `bin/` with a validation set, and `reference.txt`.

They are the whole validation set or, where that is large, evenly spaced lines of it.
"""

import argparse
from pathlib import Path

from parallel_text import write_lines

from fairseq_wumbr.core.errors import exit_on_error
from fairseq_wumbr.formats.lines import read_lines


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--reference", help="plain text; without it, the tokens are restored")
    parser.add_argument("bin", type=Path)
    parser.add_argument("languages", nargs=2)
    parser.add_argument("most", type=int)
    parser.add_argument("detokenize", nargs=argparse.REMAINDER)
    args = parser.parse_args()

    references = list(read_lines(args.reference)) if args.reference else []
    if 0 < len(references) <= args.most:
        Path("bin").symlink_to(args.bin)
        write_lines("reference.txt", references)
        return

    from read_binarised import Binarised  # only now, since fairseq is slow to import

    data, target = Binarised(args.bin, args.languages, args.detokenize), args.languages[1]
    size = len(data.dataset("valid", target))
    count = min(size, args.most)
    lines = [index * size // count for index in range(count)]
    Path("bin").mkdir()
    data.write_part("valid", lines, Path("bin"))
    if references:
        write_lines("reference.txt", (references[line] for line in lines))
    else:
        write_lines("reference.txt", data.text("valid", target, lines))


if __name__ == "__main__":
    main()
