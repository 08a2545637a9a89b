"""`wumbr import`: turn a model from the Hugging Face Hub into a folder that fairseq can load."""

import argparse
import logging
import shlex
from pathlib import Path

import msgspec

from fairseq_wumbr.cli.flags import refuse_empty_values
from fairseq_wumbr.core.errors import spelled
from fairseq_wumbr.core.host_logging import leaving_logging_alone
from fairseq_wumbr.core.new_folder import new_folder
from fairseq_wumbr.published.architecture import SUPPORTED, read_architecture, read_config
from fairseq_wumbr.published.generation_config import read_settings
from fairseq_wumbr.published.imported_model import Settings
from fairseq_wumbr.published.repository import Repository
from fairseq_wumbr.published.vocabulary import read_vocabulary

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="NAME",
        help=f"a model on the Hugging Face Hub, or a folder with a copy of one: {SUPPORTED}",
    )
    add("--output", required=True, metavar="DIR", help="the new folder to write")
    add("--revision", metavar="REV", help="a branch, tag or commit on the Hub (default: main)")
    add(
        "--drop-setting",
        action="append",
        default=[],
        metavar="SETTING",
        help="leave out one of the model's generation settings, such as repetition_penalty; may be "
        "repeated",
    )


def run(args: argparse.Namespace) -> None:
    refuse_empty_values(args)
    with new_folder(args.output, "--output") as folder:
        # The small files come first, so that a model is refused before its weights are fetched.
        repository = Repository(args.model, args.revision)
        config = read_config(repository)
        architecture = read_architecture(repository, config)
        vocabulary = read_vocabulary(repository, config, architecture)
        settings = read_settings(repository, config, architecture, vocabulary, args.drop_setting)

        with leaving_logging_alone():  # importing fairseq would configure the root logger
            from fairseq_wumbr.plugin.importing import write_model
            from fairseq_wumbr.published.weights import read_weights

        weights = read_weights(repository, architecture)
        write_model(folder, architecture, weights, vocabulary, settings)
    _report(Path(args.output), settings)


def _report(folder: Path, settings: Settings) -> None:
    kept = msgspec.to_builtins(settings.generation)
    if kept:
        flags = " ".join(f"{spelled(name)} {value:g}" for name, value in kept.items())
        logger.info("the model's generation settings: %s", flags)
    command = ["wumbr", "translate", str(folder), "FILE"]
    for option in ("source_lang", "target_lang"):
        if settings.language_tags and getattr(settings, option) is None:
            command += [spelled(option), "CODE"]
    logger.info("wrote %s; use it with: %s", folder, shlex.join(command))
