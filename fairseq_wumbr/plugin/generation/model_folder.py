"""Finds what belongs to a model: its checkpoints, its dictionaries and its two languages."""

import logging
import os
import re
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

from fairseq.data import Dictionary

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.plugin.dictionaries import has_dictionaries, training_folder
from fairseq_wumbr.plugin.generation.checkpoints import TAG_SETTINGS, check_dictionaries
from fairseq_wumbr.plugin.loading import read_once, stored_task
from fairseq_wumbr.posterior.checkpoint import blaming

logger = logging.getLogger(__name__)

# A folder's model is the first of these that it has. Published ensembles number their files.
CHECKPOINT_NAMES = ("model.pt", r"model\d+.pt", "checkpoint_best.pt", "checkpoint_last.pt")
# What fairseq-preprocess writes, such as train.de-en.de.bin.
_DATA_FILE = re.compile(r"[^.]+\.([^.-]+)-([^.-]+)\.")
MULTILINGUAL_TASK = "translation_multi_simple_epoch"

Languages = tuple[str, str]


def find_checkpoints(model: StrPath | Sequence[StrPath]) -> list[str]:
    """The checkpoints that `model` names: files and folders, in a list or separated by `:`."""
    parts = [model] if isinstance(model, str | os.PathLike) else model
    paths = []
    for name in (name for part in parts for name in os.fspath(part).split(os.pathsep)):
        paths += _checkpoints_in(Path(name)) if os.path.isdir(name) else [name]
    if not paths or "" in paths:
        raise WumbrError("the name of a checkpoint is empty; check the variable that has it")
    return paths


def find_dictionaries(checkpoint: str) -> Path:
    """The checkpoint's own folder if it has any, and otherwise the folder that it trained on."""
    beside = Path(checkpoint).parent
    folder = beside if has_dictionaries(beside) else _training_folder(checkpoint)
    if folder is None:
        raise WumbrError(
            f"there is no dict.*.txt beside {checkpoint}, and the data that it was trained on is "
            "not here; copy the dictionaries there, or name their folder with --data"
        )
    logger.info("using the dictionaries in %s", folder)
    return folder


def find_languages(checkpoint: str, data: Path) -> Languages | None:
    """The source and target language: from the checkpoint, the data's names or the dictionaries."""
    task = _task_settings(checkpoint)
    if task.get("source_lang") and task.get("target_lang"):
        return str(task["source_lang"]), str(task["target_lang"])
    for folder in filter(None, (data, _training_folder(checkpoint))):
        matches = filter(None, (_DATA_FILE.match(path.name) for path in folder.glob("*.*-*.*")))
        pairs = {(match[1], match[2]) for match in matches}
        if len(pairs) == 1 and set(pair := pairs.pop()) <= set(languages_in(data)):
            return pair
    fitting = [
        (source, target)
        for source, target in permutations(languages_in(data)[:3], 2)
        if _fits(checkpoint, data, source, target)
    ]
    return fitting[0] if len(fitting) == 1 else None


def multilingual_flags(checkpoint: str) -> list[str]:
    """The task and tags of a model that was trained as fairseq's multilingual releases were."""
    if not os.path.isfile(checkpoint):  # reported later, after any mistake in the flags
        return []
    task = _task_settings(checkpoint)
    if task["task"] != MULTILINGUAL_TASK:
        return []
    words = [f"--task={MULTILINGUAL_TASK}"]
    for name in TAG_SETTINGS:
        if value := task.get(name):
            words.append(spelled(name) if value is True else f"{spelled(name)}={value}")
    return words


def shared_dictionary(data: Path) -> Languages | None:
    """The two languages, if their dictionaries are the same, so that their order is irrelevant."""
    languages = languages_in(data)
    contents = {(data / f"dict.{language}.txt").read_bytes() for language in languages[:3]}
    return (languages[0], languages[1]) if len(languages) == 2 and len(contents) == 1 else None


def languages_in(folder: Path) -> list[str]:
    return sorted(path.name[len("dict.") : -len(".txt")] for path in folder.glob("dict.*.txt"))


def _checkpoints_in(folder: Path) -> list[str]:
    names = sorted(path.name for path in folder.glob("*.pt"))
    found = names if len(names) == 1 else []
    for pattern in CHECKPOINT_NAMES:
        found = found or [name for name in names if re.fullmatch(pattern, name)]
    if not names:
        raise WumbrError(f"{folder} holds no checkpoint (*.pt); name a model's folder or file")
    if not found:
        raise WumbrError(
            f"{folder} holds {len(names)} checkpoints ({', '.join(names[:3])}), and none is called "
            "model.pt or checkpoint_best.pt; name one, or several with : between them"
        )
    logger.info("using %s in %s", " and ".join(found), folder)
    return [str(folder / name) for name in found]


def _task_settings(checkpoint: str) -> dict[str, object]:
    state = read_once(checkpoint)
    with blaming(checkpoint):
        return stored_task(state)


def _training_folder(checkpoint: str) -> Path | None:
    state = read_once(checkpoint)
    with blaming(checkpoint):
        return training_folder(checkpoint, state)


def _fits(checkpoint: str, data: Path, *languages: str) -> bool:
    try:
        sides = [Dictionary.load(str(data / f"dict.{language}.txt")) for language in languages]
        check_dictionaries(checkpoint, str(data), *sides)
    except Exception:  # fairseq raises a bare one for a file that is no dictionary
        return False
    return True
