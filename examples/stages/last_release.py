"""Lets a work folder of the last release carry on, with nothing trained again.

Its steps' folders have other hashes in their names, so they are found by the commands in their
logs. They are only read, never changed.
"""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from log_warnings import warn
from settings import Settings
from steps import DONE, LOG, Step, identity

# IVON's defaults in that release, and what its settings.ini files added to them.
OLD_DEFAULTS = (
    "--ess 1e7 --hess-init 0.001 --beta1 0.9 --beta2 0.9995 --weight-decay 1e-5 "
    "--clip-radius 0.01 --hessian-estimator plain"
)
_POST_NORM = "--ess auto:200 --beta1 0.8 --clip-radius 0.04 --weight-decay 1e-4"
OLD_FLAGS = {"iwslt14": f"--lr 0.0035 {_POST_NORM}", "wmt14": f"--lr 0.0049 {_POST_NORM}"}


def is_old(folder: Path) -> bool:
    """Only that release left a lock file in each step's folder."""
    return (folder / ".lock").exists()


def keep_ivon_flags(work: Path, settings: Settings) -> Settings:
    """Where that release has trained, its flags stay the default, so that all runs are alike."""
    if settings.recipe != "default" or not any(map(is_old, work.glob("train/ivon-*.*"))):
        return settings
    warn(f"{work} keeps the IVON flags of the last release; for today's, give another --work")
    own = settings.ivon_flags or OLD_FLAGS.get(settings.corpus, "--lr 0.15").split()
    return replace(settings, recipe="last release", ivon_flags=(*OLD_DEFAULTS.split(), *own))


def old_spelling(command: Sequence[str]) -> list[str]:
    """One of today's commands, without the flags that the last release had no need to give."""
    line = shlex.join(command).replace(f" {OLD_DEFAULTS}", "", 1).replace(" --keep-all", "")
    return shlex.split(line)


def logged_command(folder: Path) -> list[str]:
    """Each log begins with `$ COMMAND`."""
    try:
        with (folder / LOG).open(encoding="utf-8", errors="replace") as log:
            return shlex.split(log.readline())[1:]
    except (OSError, ValueError):
        return []


def finished_folder(work: Path, step: Step, inputs: dict[str, str]) -> str | None:
    """A folder in which that release ran this step's command, on the same `inputs`."""
    for folder in sorted(work.glob(f"{step.name}.*")):
        if (
            is_old(folder)
            and (folder / DONE).exists()
            and logged_command(folder) == old_spelling(step.command)
            and all(identity(folder / "in" / name) == inputs[name] for name in inputs)
            and all(_holds(folder / name, text) for name, text in step.files.items())
        ):
            return str(folder.relative_to(work))
    return None


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_text(encoding="utf-8") == text
