"""A step is one command in a folder of its own. Snakemake runs each as `steps.py NAME`.

The folder's name holds a hash of the command and of its inputs. Other settings therefore lead to
other folders, and no result is ever overwritten. The command works in `FOLDER.partial`, where its
inputs are links under `in/`. Only when it has succeeded does the folder get its name, and the link
`WORK/STAGE/NAME` point to it.
"""

import fcntl
import hashlib
import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from log_warnings import read_warnings

HERE = Path(__file__).resolve().parent
PLAN = "plan.json"  # in the work folder
DONE, LOG, STDOUT = "done.json", "log.txt", "stdout.txt"
#: A step leaves this file if it has no result to give. The steps that need it are then skipped too.
SKIPPED = "skipped.txt"


@dataclass
class Step:
    name: str  # STAGE or STAGE/NAME
    command: Sequence[str]  # a first word that ends in .py is a script beside this file
    inputs: dict[str, str] = field(default_factory=dict)  # from a link in in/ to a step's name
    files: dict[str, str] = field(default_factory=dict)  # written before the command starts
    unhashed: Sequence[str] = ()  # further flags, which do not change the result
    resumes_from: str = ""  # a pattern for the files that the command can use after a kill
    gpu: bool = False
    bytes_per_sentence: int = 0  # what a decoding writes, roughly
    folder: str = ""  # relative to the work folder

    @property
    def stage(self) -> str:
        return self.name.partition("/")[0]

    @property
    def command_line(self) -> str:
        return shlex.join([*self.command, *self.unhashed])


def hash_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def identity(folder: Path) -> str:
    """What stands for a folder in the hashes of later steps: its content's digest, or its name.

    The raw data has a digest, so that moving or touching a corpus trains nothing again.
    """
    with suppress(FileNotFoundError, KeyError):
        return str(json.loads((folder / DONE).read_bytes())["digest"])
    return folder.resolve().name


def link(path: Path, target: Path) -> None:
    """Make or replace a link. It is relative, so that the work folder can be moved."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def run_step(work: Path, step: Step, steps: dict[str, Step]) -> bool:
    """Run a step, unless it is done already. Returns whether it succeeded."""
    final, folder = work / step.folder, work / f"{step.folder}.partial"
    if (final / DONE).exists():
        return True
    if (final / LOG).exists():  # Snakemake deletes done.json when it gives up on a job
        final.rename(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOG).open("a", encoding="utf-8") as log:
        # The command inherits this lock with its log, so one that outlived its pipeline holds it.
        with suppress(OSError):  # some clusters have no locks
            fcntl.flock(log, fcntl.LOCK_EX)
        if (final / DONE).exists():  # that other process has finished it
            return True
        resumed = _clear(folder, step.resumes_from)
        for name, source in step.inputs.items():
            link(folder / "in" / name, work / steps[source].folder)
        for name, text in step.files.items():
            (folder / name).write_text(text, encoding="utf-8")
        print(f"$ {step.command_line}", file=log, flush=True)

        started, cpu_before = time.monotonic(), _cpu_seconds()
        skipped = [name for name in step.inputs if (folder / "in" / name / SKIPPED).exists()]
        if skipped and step.stage != "experiment":
            (folder / SKIPPED).touch()
        elif status := _execute(work, folder, step, log.fileno()):
            if status < 0:
                print(f"it was killed by signal {-status}", file=log)
            return False
        record: dict[str, object] = {
            "seconds": time.monotonic() - started,
            "cpu_seconds": _cpu_seconds() - cpu_before,
            "resumed": resumed,
        }
        if step.stage == "fetch":
            from pooch import file_hash  # only now, since it is slow to import

            raw = {f"raw/{path.name}": file_hash(path) for path in (folder / "raw").iterdir()}
            record["digest"] = hash_of(raw)
        (folder / DONE).write_text(json.dumps(record, indent=1))
        folder.replace(final)
    link(work / step.name, final)
    return True


def _clear(folder: Path, resumes_from: str) -> bool:
    """Delete what a failed attempt left. Returns whether it left something to resume from."""
    kept = set(folder.glob(resumes_from)) if resumes_from else set()
    for path in set(folder.iterdir()) - kept - {folder / LOG}:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    return bool(kept)


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _execute(work: Path, folder: Path, step: Step, log: int) -> int:
    words = [*step.command, *step.unhashed]
    if words[0].endswith(".py"):
        words[:1] = sys.executable, str(HERE / words[0])
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    environment = {**os.environ, "PATH": path, "PYTHONUTF8": "1"}
    with ExitStack() as stack:
        # Snakemake limits the number of jobs, but does not say which GPU each is to use.
        for slot, gpu in enumerate(os.environ.get("WUMBR_GPU_SLOTS", "").split()):
            with suppress(BlockingIOError):
                lock = stack.enter_context((work / f".snakemake/gpu-slot{slot}").open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                environment["CUDA_VISIBLE_DEVICES"] = gpu
                break
        has_output = step.stage in ("decode", "rerank")
        stdout = stack.enter_context((folder / STDOUT).open("wb")) if has_output else log
        process = subprocess.Popen(
            words, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=stdout, stderr=log
        )
        stack.callback(process.terminate)
        # Snakemake leaves local jobs running when it is stopped, so each watches run.sh itself.
        while process.poll() is None and _pipeline_is_alive():
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
    return process.wait()


def _pipeline_is_alive() -> bool:
    try:
        os.kill(int(os.environ.get("WUMBR_PIPELINE_PID", os.getpid())), 0)
    except ProcessLookupError:
        return False
    return True


def main(name: str) -> None:
    """Snakemake starts this in the work folder, once for each step."""
    plan = json.loads(Path(PLAN).read_bytes())
    steps = {each["name"]: Step(**each) for each in plan["steps"]}
    print(f"started  {name}", flush=True)
    if not run_step(Path(), steps[name], steps):
        print(f"FAILED   {name}", flush=True)
        sys.exit(1)
    print(f"finished {name}", flush=True)
    if steps[name].stage in ("prepare", "train"):  # the user may want to stop before decoding
        for message in read_warnings(Path(name, LOG)):
            print(f"WARNING: {name}: {message}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
