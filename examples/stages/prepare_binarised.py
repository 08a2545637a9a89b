"""Takes a user's binarised data as `bin/`, and writes the same plain text as prepare_text.py.

That text is the user's own, if RAW has it. Otherwise it is restored from the tokens.
"""

import argparse
import unicodedata
from pathlib import Path

from alignment import check_alignment
from corpora import check_test_size
from log_warnings import warn
from parallel_text import write_lines
from read_binarised import Binarised

from fairseq_wumbr.core.alignment import Lines, check_same_form
from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.formats.lines import read_lines

POSITIONS = 1024  # fairseq's default limit


def plain_text(data: Binarised, raw: Path, split: str, language: str, scored: bool) -> list[str]:
    restored, path = data.text(split, language), raw / f"{split}.{language}"
    if not path.exists():
        if scored:
            unknown = sum("<unk>" in line for line in restored)
            warn(
                f"the references are restored from tokens, and {unknown:,} of {len(restored):,} "
                "have an unknown word; for scores that others can compare with, set plain_text"
            )
        return restored

    lines = list(read_lines(path))
    names = f"{data.name(split, language)}.bin", f"{path.name} of plain_text"
    check_alignment(
        names, [[len(line) for line in side] for side in (restored, lines)], split, False
    )
    pairs = [pair for pair in zip(restored, lines, strict=True) if "<unk>" not in pair[0]]
    if 2 * sum(_letters(one) != _letters(other) for one, other in pairs) > len(pairs):
        raise WumbrError(
            f"{names[1]} is other text than {names[0]}, which begins {restored[0][:80]!r}; "
            "correct plain_text or detokenize_flags"
        )
    try:
        # Sources are not scored, so their form does not matter.
        if language == data.target:
            check_same_form(Lines(names[0], restored), Lines(names[1], lines), ignores_case=False)
    except WumbrError:
        raise WumbrError(
            f"{names[0]} comes back from its tokens as {restored[0][:80]!r}, so outputs would not "
            f"match {names[1]} in case or in tokenisation; correct detokenize_flags, or give "
            "plain_text in that case"
        ) from None
    differing = [(one, other) for one, other in pairs if one.split() != other.split()]
    if scored and 2 * len(differing) > len(pairs):
        warn(
            f"most references come back from their tokens changed, as {differing[0][0][:80]!r} for "
            f"{differing[0][1][:80]!r}. Outputs will too, and score lower; see detokenize_flags"
        )
    return lines


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKC", text).lower()))


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--force", action="store_true", help="take the two sides as aligned")
    parser.add_argument("raw", type=Path)
    parser.add_argument("languages", nargs=2)
    parser.add_argument("detokenize", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    source, target = args.languages

    data = Binarised(args.raw, args.languages, args.detokenize)
    for split in sorted({path.name.partition(".")[0] for path in args.raw.glob("*.*.*.idx")}):
        names = [f"{data.name(split, language)}.bin" for language in args.languages]
        sizes = [data.dataset(split, language).sizes for language in args.languages]
        check_alignment(names, sizes, split, args.force)
        for name, side in zip(names, sizes, strict=True):
            if side.max() > POSITIONS:
                warn(
                    f"{name}, line {side.argmax() + 1:,}: {side.max():,} tokens are more than a "
                    "model takes, unless its --max-source-positions and -target- are raised"
                )
    check_test_size(len(data.dataset("test", source)))
    write_lines("source.txt", plain_text(data, args.raw, "test", source, scored=False))
    write_lines("reference.txt", plain_text(data, args.raw, "test", target, scored=True))
    write_lines("valid-reference.txt", plain_text(data, args.raw, "valid", target, scored=False))
    Path("bin").symlink_to(args.raw)


if __name__ == "__main__":
    main()
