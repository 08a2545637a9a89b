"""A task is one command in a folder of its own. This file decides whether it needs to run.

The folder is named after a hash of the command and of the content of its inputs. So other settings
lead to another folder, nothing is overwritten, and going back to old settings costs nothing.
`WORK/STAGE/NAME` is a link to the current folder. Inputs are links under `in/`, so commands hold
short relative paths, whatever characters the work folder's own path has.
"""

import fcntl
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from log_warnings import read_warnings

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import WumbrError

VERSION = 1
HERE = Path(__file__).resolve().parent
DONE, LOG, STDOUT = "done.json", "log.txt", "stdout.txt"


@dataclass(frozen=True)
class Task:
    name: str  # STAGE or STAGE/NAME
    command: Sequence[str]  # a first word that ends in .py is a script beside this file
    outputs: Sequence[str]  # glob patterns; each must match something
    inputs: Mapping[str, str] = field(default_factory=dict)  # a link's name in in/ -> a task
    files: Mapping[str, str] = field(default_factory=dict)  # written before the command starts
    resumes: bool = False  # the command can use what a killed attempt left behind
    editable: bool = False  # users write its outputs again by hand, and theirs count as done
    keeps: Sequence[str] = ()  # without `resumes`, the files that outlast a killed attempt
    gpu: bool = False  # under Slurm, it asks for one

    @property
    def stage(self) -> str:
        return self.name.partition("/")[0]


@dataclass(frozen=True)
class Attempt:
    """A task whose command is running."""

    task: Task
    folder: Path
    process: subprocess.Popen[bytes]
    lock: IO[bytes]
    started: float
    resumed: bool  # from files that it `keeps`; its times then leave out the earlier attempts


class Workspace:
    """The work folder, and the tasks of one plan. Each task comes after its inputs."""

    def __init__(self, root: Path, tasks: Sequence[Task]) -> None:
        self.root = root
        self.tasks = {task.name: task for task in tasks}
        self._finished: dict[str, tuple[Path, str]] = {}  # folder, and a hash of its outputs

    def folder(self, task: Task) -> Path | None:
        """None until all its inputs are done."""
        if not all(self.is_done(self.tasks[name]) for name in task.inputs.values()):
            return None
        inputs = {link: self._finished[name][1] for link, name in task.inputs.items()}
        key = _hash([VERSION, task.command, task.outputs, task.files, inputs])
        return self.root / f"{task.name}.{key[:10]}"

    def is_done(self, task: Task) -> bool:
        """The record is written last. An output that has gone or changed its size voids it."""
        if task.name not in self._finished and (folder := self.folder(task)):
            try:
                record = json.loads((folder / DONE).read_bytes())
                sizes = record["sizes"]
                found = {name: (folder / name).stat().st_size for name in sizes}
                if task.editable or found == sizes:
                    self._finished[task.name] = folder, record["digest"]
            except (OSError, ValueError):
                pass
        return task.name in self._finished

    def warnings(self, task: Task) -> list[str]:
        """Those in the log of a task that is done."""
        return read_warnings(self._finished[task.name][0] / LOG) if self.is_done(task) else []

    def point_at_results(self) -> None:
        """Make each task's link name its finished folder, and remove a link to a stale one."""
        for task in self.tasks.values():
            if self.is_done(task):
                _link(self.root / task.name, self._finished[task.name][0])
            elif (self.root / task.name).is_symlink():
                (self.root / task.name).unlink()

    def start(self, task: Task, environment: Mapping[str, str]) -> Attempt | None:
        """None if it turns out to be done."""
        folder = self.folder(task)
        if folder is None:
            raise WumbrError(f"{task.name} cannot start before its inputs; run the pipeline again")
        folder.mkdir(parents=True, exist_ok=True)
        _link(self.root / task.name, folder)
        lock = _lock(folder)
        if self.is_done(task):
            lock.close()
            return None
        self._furnish(task, folder)
        resumed = any((folder / name).exists() for name in task.keeps)
        words = list(task.command)
        if words[0].endswith(".py"):
            words[:1] = sys.executable, str(HERE / words[0])
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        with (folder / LOG).open("ab") as log, (folder / STDOUT).open("wb") as stdout:
            log.write(f"$ {shlex.join(task.command)}\n".encode())
            log.flush()
            process = subprocess.Popen(
                words,
                cwd=folder,
                env={**os.environ, "PATH": path, "PYTHONUTF8": "1", **environment},
                stdin=subprocess.DEVNULL,
                stdout=stdout if STDOUT in task.outputs else log,
                stderr=log,
                # The command holds the lock too, in case it outlives this process.
                pass_fds=[lock.fileno()],
            )
        return Attempt(task, folder, process, lock, time.monotonic(), resumed)

    def finish(self, attempt: Attempt, cpu_seconds: float) -> float:
        """Record an attempt whose command has ended. Returns its wall time."""
        seconds, folder = time.monotonic() - attempt.started, attempt.folder
        with attempt.lock:
            found = [sorted(folder.glob(pattern)) for pattern in attempt.task.outputs]
            if (status := attempt.process.returncode) or not all(found):
                how = f"failed with status {status}" if status else "left an output unwritten"
                last = (folder / LOG).read_text("utf-8", "replace").strip().rpartition("\n")[2]
                raise WumbrError(f"{attempt.task.name} {how}; see {folder / LOG}\n  {last[:1000]}")
            paths = {str(path.relative_to(folder)): path for paths in found for path in paths}
            record = {
                "version": VERSION,
                "digest": _hash({name: _hash_and_sync(path) for name, path in paths.items()}),
                "sizes": {name: path.stat().st_size for name, path in paths.items()},
                "seconds": seconds,
                "cpu_seconds": cpu_seconds,
                "resumed": attempt.resumed,
            }
            with atomic_path(folder / DONE) as temporary:
                temporary.write_text(json.dumps(record, indent=1))
        return seconds

    def _furnish(self, task: Task, folder: Path) -> None:
        if task.resumes:
            (folder / DONE).unlink(missing_ok=True)
        elif (folder / DONE).exists():
            _set_aside(folder)
        else:
            _empty(folder, task.keeps)
        for link, name in task.inputs.items():
            _link(folder / "in" / link, self._finished[name][0])
        for name, text in task.files.items():
            (folder / name).write_text(text, encoding="utf-8")


def _set_aside(folder: Path) -> None:
    """Someone has changed a finished task's folder, so it may hold work of theirs."""
    aside = Path(tempfile.mkdtemp(prefix=f"{folder.name}.old-", dir=folder.parent))
    aside.chmod(folder.stat().st_mode)
    print(f"moving what was in {folder} to {aside}", flush=True)
    # The record goes last, or after a kill the rest would be taken for a failed attempt's.
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == DONE):
        if entry.name != ".lock":
            entry.rename(aside / entry.name)


def _empty(folder: Path, keep: Sequence[str]) -> None:
    for entry in list(folder.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name not in (".lock", *keep):
            entry.unlink()


def _lock(folder: Path) -> IO[bytes]:
    lock = (folder / ".lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print(f"waiting for another process that works in {folder}", flush=True)
        fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError as error:
        # Some clusters mount their file system without locks.
        print(f"cannot lock {folder} ({error.strerror}); run one pipeline at a time", flush=True)
    return lock


def _link(link: Path, target: Path) -> None:
    """Relative, so that the work folder can be moved."""
    if link.exists() and not link.is_symlink():
        raise WumbrError(f"{link} is in the way; move it, or choose another --work folder")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(target, link.parent))


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _hash_and_sync(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
        # After a power cut, a record must not vouch for data that never reached the disk.
        os.fsync(stream.fileno())
    return digest.hexdigest()
