"""Checks `--path` before fairseq loads it, where a fault would end in a traceback."""

from typing import Any

from fairseq import checkpoint_utils, utils

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.dictionaries import dictionary_mismatch
from fairseq_wumbr.plugin.loading import read_once
from fairseq_wumbr.posterior.learned import TABLES


def checkpoint_paths(path: str, suffix: str) -> list[str]:
    """The files that fairseq will load."""
    return [
        checkpoint_utils.get_maybe_sharded_checkpoint_filename(name, suffix, 0, 1)
        for name in utils.split_paths(path)
    ]


def check_dictionaries(path: str, data: str, source: Any, target: Any) -> None:
    state = read_once(path)
    dictionaries = {"source": source, "target": target}
    for side, dictionary in dictionaries.items():
        table = state["model"].get(TABLES[side])
        if table is not None and len(table) != len(dictionary):
            raise WumbrError(
                f"{path} was trained with a {side} dictionary of {len(table)} symbols, but the"
                f" one in {data} has {len(dictionary)}; give the data folder and language pair that"
                " it was trained on"
            )
    if mismatch := dictionary_mismatch(path, state, dictionaries):
        raise WumbrError(
            f"{path} was trained with {mismatch}, unlike the one in {data}; give the data folder"
            " and language pair that it was trained on. If you changed its embeddings to match,"
            " put the new dictionaries beside it, and delete any 'wumbr_dictionaries' in it"
        )
