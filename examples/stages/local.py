"""Runs tasks on this machine, several at once."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from log_warnings import warn
from tasks import Attempt, Task, Workspace

from fairseq_wumbr.core.errors import WumbrError

# The environment variables of one task at a time.
Slot = Mapping[str, str]


def count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def find_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Asks the driver, since torch is slow to import."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.replace(",", " ").split() if name != "-1"]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True)
    return [] if listed.returncode else listed.stdout.split()


def make_slots(jobs: int | None, threads: int | None) -> list[Slot]:
    """By default one for each GPU, or without any, one for each core."""
    gpus, cores = find_gpus(), count_cores()
    jobs = jobs or len(gpus) or cores
    usual = os.environ.get("OMP_NUM_THREADS") or max(1, cores // jobs)
    shared = {"OMP_NUM_THREADS": str(threads or usual)}
    if not gpus:
        return [shared] * jobs
    return [{**shared, "CUDA_VISIBLE_DEVICES": gpus[job % len(gpus)]} for job in range(jobs)]


def run_tasks(workspace: Workspace, tasks: Sequence[Task], slots: Sequence[Slot]) -> None:
    """After a failure, what is running may finish, but nothing new starts."""
    waiting, free = list(tasks), list(slots)
    running: dict[int, tuple[Attempt, Slot]] = {}
    failures: list[str] = []
    warned: set[str] = set()
    try:
        while running or (waiting and not failures):
            ready = next((task for task in waiting if workspace.folder(task)), None)
            if waiting and free and not failures and (ready or not running):
                # With nothing ready and nothing running, `start` says what is wrong.
                task = ready or waiting[0]
                waiting.remove(task)
                if attempt := workspace.start(task, free[0]):
                    print(f"started  {task.name}", flush=True)
                    running[attempt.process.pid] = attempt, free.pop(0)
                continue
            # Unlike Popen.wait, this takes whichever ends first, and gives its CPU time.
            pid, status, usage = os.wait4(-1, 0)
            if pid not in running:
                continue
            attempt, slot = running.pop(pid)
            attempt.process.returncode = os.waitstatus_to_exitcode(status)
            free.append(slot)
            try:
                seconds = workspace.finish(attempt, usage.ru_utime + usage.ru_stime)
            except WumbrError as error:
                failures.append(str(error))
                print(f"FAILED   {attempt.task.name}", flush=True)
            else:
                left = len(waiting) + len(running)
                print(f"finished {attempt.task.name} in {seconds:.0f} s; {left} to go", flush=True)
                for message in workspace.warnings(attempt.task):
                    if message not in warned:
                        warned.add(message)
                        warn(f"{attempt.task.name}: {message}")
    finally:
        for attempt, _ in running.values():
            attempt.process.terminate()
        for attempt, _ in running.values():
            attempt.process.wait()
    if failures:
        raise WumbrError("\n".join(failures))
