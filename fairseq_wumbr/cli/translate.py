"""`wumbr translate`: the flags, most of which it hands on to a `Translator`."""

import argparse
import dataclasses
import logging
import shlex
from enum import EnumMeta
from typing import Any, get_args

from fairseq_wumbr.cli.flags import count
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.host_logging import leaving_logging_alone
from fairseq_wumbr.mbr.settings import OPTIONS

# These say what is printed and written, which here is this command's job and not the decoder's.
OWN_OUTPUT = ("mbr_output", "mbr_resume", "mbr_nbest", "mbr_print_confidence")
# fairseq's flags that a translation most often needs. --fairseq-flags takes any other.
FAIRSEQ_FLAGS = {
    "lenpen": "the length penalty (default: 1)",
    "temperature": "of the softmax (default: 1)",
    "max_len_a": "an output has at most A × the source's tokens + B (default: 0)",
    "max_len_b": "see --max-len-a (default: 200)",
    "no_repeat_ngram_size": "no n-gram of so many tokens comes twice",
    "seed": "fixes the draws and the samples (default: 1)",
    "max_tokens": "in a batch (default: 12000)",
}
FAIRSEQ_SWITCHES = {"cpu": "do not use a GPU", "fp16": "half precision, on a GPU"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a checkpoint, several with : between them, or a folder with checkpoints, dict.*.txt "
        "and a SentencePiece model or BPE codes",
    )
    add("file", nargs="?", default="-", metavar="FILE", help="raw text (default: standard input)")

    add = parser.add_argument_group("model, where its files do not tell").add_argument
    add("--data", metavar="DIR", help="the folder with the dictionaries")
    add("--subword-model", metavar="FILE", help="the SentencePiece model or the BPE codes")
    add("-s", "--source-lang", metavar="CODE", help="as in the name of dict.CODE.txt")
    add("-t", "--target-lang", metavar="CODE", help="likewise")

    add = parser.add_argument_group("output").add_argument
    add(
        "--print-confidence",
        action="store_true",
        help="print each line's id, confidence and output, with tabs between them",
    )
    add("--nbest", type=count, default=1, metavar="K", help="print the K best distinct candidates")
    add("--output", metavar="FILE", help="also write a pool file; .gz is compressed")
    add(
        "--resume",
        action="store_true",
        help="keep finished lines beside --output, and carry on from them if there are any",
    )
    add(
        "--keep-skipped",
        action="store_true",
        help="print an empty line for one that is too long to translate, and do not stop",
    )

    add = parser.add_argument_group("search and decision").add_argument
    add(
        "--beam",
        type=count,
        metavar="N",
        help="hypotheses of each search (default: the rule's, or 20 under plain MBR)",
    )
    add("--sampling", action="store_true", help="sample them, and decide by plain MBR")
    for flag in _decoding_flags():
        name, text = flag.name.removeprefix("mbr_"), flag.metadata["help"]
        kind = next(iter(get_args(flag.type)), flag.type)  # without its `Optional`
        if kind is bool:
            add(spelled(name), action="store_true", help=text)
        elif isinstance(kind, EnumMeta):
            add(spelled(name), choices=list(kind.__members__), help=text)
        else:
            add(
                spelled(name),
                metavar=OPTIONS[name].metavar if name in OPTIONS else "VALUE",
                help=text,
            )
    for name, text in FAIRSEQ_FLAGS.items():
        add(spelled(name), metavar="VALUE", help=text)
    for name, text in FAIRSEQ_SWITCHES.items():
        add(spelled(name), action="store_true", help=text)
    add(
        "--fairseq-flags",
        metavar="FLAGS",
        help="any others of fairseq-interactive, in quotes after an equals sign",
    )


def run(args: argparse.Namespace) -> None:
    from fairseq_wumbr.cli.translate_job import translate_file

    for handler in logging.getLogger("fairseq_wumbr").handlers:
        handler.addFilter(_respell_record)
    try:
        translate_file(args, _translator_flags(args))
    except WumbrError as error:
        raise WumbrError(_respelled(str(error))) from None


def _respelled(message: str) -> str:
    """The decoder's messages spell the flags as fairseq's commands do."""
    return message.replace("--mbr-", "--")


def _respell_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _respelled(record.getMessage()), None
    return True


def _decoding_flags() -> list[dataclasses.Field[Any]]:
    with leaving_logging_alone():
        from fairseq_wumbr.plugin.generation.flags import MbrFlags

    flags = [flag for flag in dataclasses.fields(MbrFlags) if "help" in flag.metadata]
    return [flag for flag in flags if flag.name not in OWN_OUTPUT]


def _translator_flags(args: argparse.Namespace) -> list[str]:
    names = [flag.name for flag in _decoding_flags()]
    words = []
    for name in (*names, *FAIRSEQ_FLAGS, *FAIRSEQ_SWITCHES, "source_lang", "target_lang"):
        value = getattr(args, name.removeprefix("mbr_"))
        if value is True:
            words.append(spelled(name))
        elif value not in (None, False):
            words.append(f"{spelled(name)}={value}")
    try:
        others = shlex.split(args.fairseq_flags or "")
    except ValueError as error:
        raise WumbrError(f"--fairseq-flags cannot be split into words: {error}") from None
    if any(word.startswith(("--remove-bpe", "--post-process")) for word in others):
        raise WumbrError(
            "--remove-bpe is for input that is split into subwords, and this command reads raw "
            "text; drop it from --fairseq-flags"
        )
    return words + others
