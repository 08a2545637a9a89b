"""Checks `--path` before fairseq loads it, where a fault would end in a traceback."""

from typing import Any

from fairseq import checkpoint_utils, utils

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.dictionaries import changed_side
from fairseq_wumbr.plugin.read_once import read_once


def checkpoint_paths(path: str, suffix: str) -> list[str]:
    """The files that fairseq will load."""
    return [
        checkpoint_utils.get_maybe_sharded_checkpoint_filename(name, suffix, 0, 1)
        for name in utils.split_paths(path)
    ]


def check_dictionaries(path: str, data: str, source: Any, target: Any) -> None:
    state = read_once(path)
    weights = state["model"]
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
    if changed := changed_side(state, {"source": source, "target": target}):
        raise WumbrError(
            f"{path} was trained with a {changed} dictionary of other symbols, or another order,"
            f" than the one in {data}; give the data folder and language pair that it was"
            " trained on"
        )
