"""Starts a run from the epochs of an earlier one that differs only in when it stops.

Other limits make another task, and so another folder, beside the earlier one. Training resumes
exactly, so the epochs that the two share need not be trained again.
"""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from run_files import Run, saved_epochs
from tasks import DONE, LOG

from fairseq_wumbr.core.atomic import atomic_path

# Each has one value. None changes what an epoch does.
LIMITS = ("--max-epoch", "--patience", "--as-long-as")


def inherit_epochs(folder: Path, others: Sequence[Path], max_epoch: int) -> None:
    """Fill `folder` from whichever of `others` got furthest. The files are linked, not copied."""
    own = _recipe(folder)
    offers = {other: _whole_epochs(other, max_epoch) for other in others if _recipe(other) == own}
    offers = {other: epochs for other, epochs in offers.items() if epochs}
    if own is None or not offers:
        return
    earlier = max(offers, key=lambda other: max(offers[other]))
    # Its warnings and validation scores are this run's too.
    print(f"carrying on after epoch {max(offers[earlier])} of {earlier}, whose log follows")
    with (earlier / LOG).open(encoding="utf-8", errors="replace") as log:
        sys.stdout.writelines(log)
    print(f"that was the log of {earlier}", flush=True)
    for path in offers[earlier].values():
        try:
            os.link(path, folder / path.name)
        except OSError:  # a file system without hard links
            with atomic_path(folder / path.name) as temporary:
                shutil.copyfile(path, temporary)


def _recipe(folder: Path) -> tuple[list[str], str] | None:
    """A run's command less its limits, and the hash of its data."""
    try:
        with (folder / LOG).open(encoding="utf-8", errors="replace") as log:
            words = shlex.split(log.readline())
        data = json.loads((folder / "in/data" / DONE).read_bytes())["digest"]
    except (OSError, ValueError):
        return None
    before = ["", *words]
    return [w for w, last in zip(words, before, strict=False) if not {w, last} & set(LIMITS)], data


def _whole_epochs(folder: Path, max_epoch: int) -> dict[int, Path]:
    """Up to the first that was deleted, since the best epoch or a snapshot may be that one."""
    saved = saved_epochs(folder)
    try:
        gone = Run.read(folder).scores.keys() - saved.keys()
    except (OSError, ValueError):  # it has not finished
        gone = set()
    last = min([max_epoch, *(epoch - 1 for epoch in gone)])
    return {epoch: path for epoch, path in saved.items() if epoch <= last}
