"""Notices a dictionary of the right size and the wrong symbols, which gives fluent nonsense."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fairseq_wumbr.posterior.slim import DICTIONARIES_KEY


def task_dictionaries(task: Any) -> dict[str, Any]:
    """Those of "source" and "target" that this task has."""
    found = {}
    for side in ("source", "target"):
        with suppress(NotImplementedError):
            found[side] = getattr(task, f"{side}_dictionary")
    return {side: each for side, each in found.items() if hasattr(each, "symbols")}


def checksums(dictionaries: Mapping[str, Any]) -> dict[str, int]:
    """Of the symbols in their order. The counts in a dictionary file do not matter to a model."""
    return {
        side: zlib.crc32("\n".join(dictionary.symbols).encode())
        for side, dictionary in dictionaries.items()
    }


def changed_side(state: Mapping[str, Any], dictionaries: Mapping[str, Any]) -> str | None:
    """The first of `dictionaries` that the checkpoint `state` is known not to be trained with."""
    saved = state.get(DICTIONARIES_KEY, {})
    found = checksums(dictionaries)
    return next((side for side in found if saved.get(side, found[side]) != found[side]), None)
