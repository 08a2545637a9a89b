"""Notices a dictionary of the right size and the wrong symbols, which gives fluent nonsense."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.plugin.loading import stored_task
from fairseq_wumbr.posterior.checkpoint import blaming
from fairseq_wumbr.posterior.learned import checksum, read_record

# fairseq puts these before the symbols of a dictionary file.
SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
# Renaming symbols, as by lower-casing them, can put this share of them in other places by chance.
MOST_MOVED = 0.01


def task_dictionaries(task: Any) -> dict[str, Any]:
    """The task's "source" and "target" dictionaries, as far as it has them."""
    found = {}
    for side in ("source", "target"):
        with suppress(NotImplementedError):
            found[side] = getattr(task, f"{side}_dictionary")
    return {side: each for side, each in found.items() if hasattr(each, "symbols")}


def checksums(dictionaries: Mapping[str, Any]) -> dict[str, int]:
    return {side: checksum(dictionary.symbols) for side, dictionary in dictionaries.items()}


def dictionary_mismatch(
    path: StrPath, state: Mapping[str, Any], dictionaries: Mapping[str, Any]
) -> str | None:
    """What shows that the checkpoint `state` was not trained with `dictionaries`, if anything.

    A dictionary of another size than in training is not judged by its checksum. It fits the model
    only if the embeddings were trimmed or extended with it.
    """
    with blaming(path):
        record = read_record(state)
        ours = checksums(dictionaries)
        unproven = [side for side in ours if record.get(side) != ours[side]]
        files = dict(_dictionary_files(path, state)) if unproven else {}
        for side in unproven:
            symbols = dictionaries[side].symbols
            trained_size = record.get(f"{side}_size")
            if side in record and trained_size is None:  # an export of an earlier release
                sizes = (len(each) for each in files.values() if checksum(each) == record[side])
                trained_size = next(sizes, len(symbols))
            if trained_size == len(symbols):
                return f"a {side} dictionary of other symbols, or another order"
            if file := _reordered_file(symbols, files):
                return f"a {side} dictionary in another order (that of {file})"
    return None


def has_dictionaries(folder: Path) -> bool:
    return os.path.isdir(folder) and any(folder.glob("dict*.txt"))


def training_folder(path: StrPath, state: Mapping[str, Any]) -> Path | None:
    """The data folder that the checkpoint was trained on, if it is still there.

    A relative path starts where training ran, which is most often above the checkpoint.
    """
    stored = str(stored_task(state).get("data") or "").split(os.pathsep)[0]
    starts = [*Path(path).resolve().parents, Path()] if stored else []
    return next((start / stored for start in starts if has_dictionaries(start / stored)), None)


def _dictionary_files(path: StrPath, state: Mapping[str, Any]) -> Iterator[tuple[Path, list[str]]]:
    """The dictionaries beside the checkpoint and in its training data, with their symbols."""
    if stored_task(state)["task"] != "translation":  # other tasks add symbols of their own
        return
    for folder in filter(None, (Path(path).parent, training_folder(path, state))):
        for file in sorted(filter(os.path.isfile, folder.glob("dict.*.txt"))):
            with suppress(OSError, UnicodeError), open(file, encoding="utf-8") as lines:
                yield file, [*SPECIALS, *(line.partition(" ")[0] for line in lines)]


def _reordered_file(symbols: Sequence[str], files: Mapping[Path, Sequence[str]]) -> Path | None:
    """The file of equal size that is most like `symbols`, if it has them in another order."""
    places = {symbol: place for place, symbol in enumerate(symbols)}
    likeness = {}
    for file, theirs in files.items():
        if len(theirs) == len(symbols):
            shared = sum(symbol in places for symbol in theirs)
            in_place = sum(places.get(symbol) == place for place, symbol in enumerate(theirs))
            likeness[file] = shared, in_place
    if not likeness:
        return None
    closest = max(likeness, key=likeness.__getitem__)
    shared, in_place = likeness[closest]
    return closest if shared - in_place > MOST_MOVED * len(symbols) else None
