"""`wumbr rerank`: the flags. The work is imported only when it runs, so `--help` is quick."""

import argparse

from fairseq_wumbr.cli.settings_flags import add_settings_arguments
from fairseq_wumbr.core.subwords import SCHEMES


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) <= 1_000_000):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 1000000, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="a pool file, fairseq log, n-best list or plain text, gzipped or not; - is standard "
        "input. Each file is one member, but a pool file names its own",
    )
    add(
        "--format",
        choices=("pool", "fairseq", "nbest", "text"),
        help="the format of each FILE (default: told from its content)",
    )
    add("-n", type=_count, help="lines for each source in plain text (default: 1)")
    add("--source", metavar="FILE", help="the source text, one line each; COMET needs it")
    add(
        "--pseudo-references",
        action="append",
        default=[],
        metavar="FILE",
        help="compare the candidates with these, not with each other; repeat for several members",
    )
    add("-r", type=_count, help="the same as -n for the pseudo-references (default: counted)")
    add(
        "--remove-bpe",
        nargs="?",
        const="subword_nmt",
        choices=SCHEMES,
        metavar="SCHEME",
        help="join subwords first: subword_nmt (the default, for @@) or sentencepiece",
    )
    add("--members", type=_count, metavar="M", help="use only the first M members")
    add("--samples", type=_count, metavar="N", help="use only N hypotheses of each member")
    add(
        "--search",
        choices=("beam", "sampling"),
        help="how the input was decoded, where it does not say; --samples needs to know",
    )

    selection = parser.add_argument_group("selection")
    add_settings_arguments(selection)
    add = selection.add_argument
    add("--abstain", metavar="FILE", help="apply a threshold from `wumbr abstain fit`")

    add = parser.add_argument_group("output").add_argument
    add("--nbest", type=_count, default=1, metavar="K", help="print the K best distinct candidates")
    add(
        "--print",
        choices=("text", "nbest", "hypotheses"),
        default="text",
        help="K lines for each source (text, the default), a Moses n-best list with utilities, "
        "or all hypotheses, the same number for each source",
    )
    add("--output", metavar="FILE", help="also write a pool file; .gz is compressed")

    add = parser.add_argument_group("hardware").add_argument
    add("--threads", type=_count, help="for BLEU and chrF (default: OMP_NUM_THREADS, or all cores)")
    add("--device", help="for COMET, such as cpu or cuda:1 (default: a GPU if there is one)")


def run(args: argparse.Namespace) -> None:
    from fairseq_wumbr.cli.rerank_job import rerank_files

    rerank_files(args)
