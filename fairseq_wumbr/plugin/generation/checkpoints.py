"""Checks `--path` before fairseq loads it, where a fault would end in a traceback."""

from typing import Any

from fairseq import checkpoint_utils, utils

from fairseq_wumbr.errors import WumbrError
from fairseq_wumbr.posterior.checkpoint import read_checkpoint


def checkpoint_paths(path: str, suffix: str) -> list[str]:
    """The files that fairseq will load."""
    return [
        checkpoint_utils.get_maybe_sharded_checkpoint_filename(name, suffix, 0, 1)
        for name in utils.split_paths(path)
    ]


def check_dictionaries(path: str, data: str, source: Any, target: Any) -> None:
    weights = read_checkpoint(path)["model"]
    for side, language, dictionary in (
        ("encoder", "source", source),
        ("decoder", "target", target),
    ):
        table = weights.get(f"{side}.embed_tokens.weight")
        if table is not None and len(table) != len(dictionary):
            raise WumbrError(
                f"{path} was trained with a {language} dictionary of {len(table)} symbols, but the"
                f" one in {data} has {len(dictionary)}; give the data folder and language pair that"
                " it was trained on"
            )
