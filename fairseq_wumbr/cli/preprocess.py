"""`wumbr preprocess`: binarise raw text for an imported model, with its own tokenizer and tags."""

import argparse
import logging
import os
import re

from fairseq_wumbr.cli.flags import refuse_empty_values
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.host_logging import leaving_logging_alone
from fairseq_wumbr.core.new_folder import new_folder
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.published.imported_model import SETTINGS_FILE, find_imported_model

logger = logging.getLogger(__name__)

SPLITS = {"train": "training", "valid": "validation", "test": "test"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder that `wumbr import` wrote")
    add("--output", "--destdir", required=True, metavar="DIR", help="the new folder to write")
    for split, title in SPLITS.items():
        add(
            f"--{split}pref",
            metavar="PREFIX",
            help=f"the {title} set, as raw text in PREFIX.CODE for each of the two languages",
        )
    for letter, side in (("-s", "source"), ("-t", "target")):
        add(
            letter,
            f"--{side}-lang",
            metavar="CODE",
            help=f"the {side} language, in the model's own codes (default for BART: {side})",
        )


def run(args: argparse.Namespace) -> None:
    refuse_empty_values(args)
    model = find_imported_model([args.model])
    if model is None:
        raise WumbrError(
            f"{args.model} is not a folder with a {SETTINGS_FILE}; name one that `wumbr import` "
            "wrote, or use fairseq-preprocess"
        )
    languages = model.languages(args.source_lang, args.target_lang)
    if languages[0] == languages[1] or not all(re.fullmatch(r"\w+", each) for each in languages):
        raise WumbrError(
            f"fairseq names its files after the languages, here {' and '.join(languages)}; give "
            "two different codes, of letters, digits and _"
        )
    prefixes = {split: getattr(args, f"{split}pref") for split in SPLITS}
    texts = {split: _files(split, each, languages) for split, each in prefixes.items() if each}
    if not texts:
        raise WumbrError(
            "there is nothing to binarise; give --trainpref, --validpref or --testpref"
        )

    with new_folder(args.output, "--output") as folder:
        with leaving_logging_alone():  # importing fairseq would configure the root logger
            from fairseq_wumbr.plugin.importing import write_data

        write_data(folder, model, languages, texts)
    logger.info("wrote %s", args.output)


def _files(split: str, prefix: str, languages: tuple[str, str]) -> list[str]:
    """The file of the sources, and that of the targets, which only a test set may lack."""
    files = [f"{prefix}.{language}" for language in languages]
    if split == "test" and not os.path.exists(files[1]):
        logger.info("there is no %s, so the test set has no references", files[1])
        files.pop()
    counts = [sum(1 for _ in read_lines(file)) for file in files]
    if len(set(counts)) > 1:
        raise WumbrError(
            f"{files[0]} has {counts[0]:,} lines, and {files[1]} has {counts[1]:,}; give one "
            "translation for each source"
        )
    if not counts[0]:
        raise WumbrError(f"{files[0]} is empty; check --{split}pref")
    return files
