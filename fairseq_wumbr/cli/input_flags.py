"""The flags that `wumbr rerank`, `tune` and `explain` share: what to read, and on what hardware."""

import argparse

from fairseq_wumbr.cli.layout_flags import add_force_argument, add_layout_arguments
from fairseq_wumbr.core.cleaning import SCHEMES


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) <= 1_000_000):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 1000000, not {text!r}")
    return int(text)


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="a pool file, fairseq log, n-best list, plain text, columns or JSON, gzipped or "
        "not; - is standard input. Each file is one member, but a pool file names its own",
    )
    add("-n", type=count, help="lines for each source in plain text (default: 1)")
    add(
        "--source", metavar="FILE", help="the source text, one line each; scorers and COMET need it"
    )
    add(
        "--pseudo-references",
        action="append",
        default=[],
        metavar="FILE",
        help="compare the candidates with these, not with each other; repeat for several members",
    )
    add(
        "--pseudo-n",
        type=count,
        metavar="N",
        help="the same as -n for the pseudo-references (default: counted)",
    )
    add(
        "--remove-bpe",
        nargs="?",
        const="subword_nmt",
        choices=(*SCHEMES, "none"),
        metavar="SCHEME",
        help="subwords are joined wherever their marks show; none keeps them, and subword_nmt or "
        "sentencepiece joins a text that has too few marks to tell",
    )
    add("--members", type=count, metavar="M", help="use only the first M members")
    add("--samples", type=count, metavar="N", help="use only N hypotheses of each member")
    add(
        "--search",
        choices=("beam", "sampling"),
        help="how the input was decoded, where it does not say; --samples needs to know",
    )
    add(
        "--feature-file",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a feature of your own, with one number on each line for each hypothesis; repeat it "
        "for each FILE of hypotheses",
    )
    add_force_argument(add)
    add_layout_arguments(parser)


def add_hardware_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hardware").add_argument
    add(
        "--threads",
        type=count,
        help="for lexical utilities (default: OMP_NUM_THREADS, or all cores)",
    )
    add(
        "--device", help="for neural models, such as cpu or cuda:1 (default: a GPU if there is one)"
    )
