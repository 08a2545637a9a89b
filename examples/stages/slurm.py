"""Submits tasks to Slurm: a job array for each stage, which waits for the array before it.

Run as a script, this is one element of an array: `slurm.py PLAN STAGE INDEX`, in the work folder.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from local import run_tasks
from tasks import Task, Workspace

from fairseq_wumbr.core.errors import WumbrError, exit_on_error

JOBS = Path("slurm/jobs.txt")


def refuse_while_queued(root: Path) -> None:
    """A second submission would repeat the tasks that the first has yet to start."""
    if not ((root / JOBS).exists() and shutil.which("squeue")):
        return
    # squeue fails for an id that it has forgotten, so we list ours and compare.
    queued = _ask(["squeue", "--noheader", "--format=%F", f"--user={os.getuid()}"]).split()
    if ours := [job for job in (root / JOBS).read_text().split() if job in queued]:
        raise WumbrError(f"{root} has jobs in the queue; wait, or run: scancel {' '.join(ours)}")


def submit(
    workspace: Workspace, tasks: Sequence[Task], flags: Mapping[str, Sequence[str]]
) -> list[str]:
    """`flags` has sbatch's flags for each stage. Returns the jobs' ids."""
    stages: dict[str, list[str]] = {}
    for task in tasks:
        stages.setdefault(task.stage, []).append(task.name)
    # Jobs read this copy, so the settings file may be edited while they wait.
    plan = Path(f"slurm/plan-{uuid.uuid4().hex[:10]}.json")
    (workspace.root / plan).parent.mkdir(parents=True, exist_ok=True)
    content = {"tasks": [asdict(task) for task in workspace.tasks.values()], "stages": stages}
    (workspace.root / plan).write_text(json.dumps(content))

    jobs: list[str] = []
    try:
        for stage, names in stages.items():
            words = shlex.join([sys.executable, str(Path(__file__).resolve()), str(plan), stage])
            command = ["sbatch", "--parsable", f"--job-name=wumbr-{stage}", *flags[stage]]
            command += [f"--array=0-{len(names) - 1}", f"--output=slurm/{stage}-%A_%a.out"]
            if jobs:
                command += [f"--dependency=afterok:{jobs[-1]}", "--kill-on-invalid-dep=yes"]
            script = f'#!/bin/sh\nexec {words} "$SLURM_ARRAY_TASK_ID"\n'
            jobs.append(_ask(command, script, workspace.root).strip().partition(";")[0])
            (workspace.root / JOBS).write_text("\n".join(jobs) + "\n")
            print(f"submitted {stage} as job {jobs[-1]}, with {len(names)} task(s)", flush=True)
    except WumbrError:
        # Half a chain would block the next submission.
        if jobs:
            _ask(["scancel", *jobs])
        raise
    return jobs


def _ask(command: Sequence[str], script: str = "", folder: Path | None = None) -> str:
    done = subprocess.run(command, input=script, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise WumbrError(f"{shlex.join(command)} failed: {done.stderr.strip()}")
    return done.stdout


@exit_on_error()
def main(path: str, stage: str, index: str) -> None:
    plan = json.loads(Path(path).read_text())
    workspace = Workspace(Path.cwd(), [Task(**task) for task in plan["tasks"]])
    task = workspace.tasks[plan["stages"][stage][int(index)]]
    run_tasks(workspace, [task], [{"OMP_NUM_THREADS": os.environ.get("SLURM_CPUS_PER_TASK", "1")}])


if __name__ == "__main__":
    main(*sys.argv[1:])
