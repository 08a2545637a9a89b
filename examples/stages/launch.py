"""Sets Snakemake up, and hands it the unfinished steps to run here or on Slurm."""

import argparse
import fcntl
import functools
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from settings import Settings
from steps import HERE, PLAN, Step, hash_of

from fairseq_wumbr.core.errors import WumbrError

# Snakemake needs Python 3.11, and versions of packages that fairseq cannot use.
ENVIRONMENT = HERE.parents[1] / ".venv-snakemake"
SNAKEMAKE_LOG = "snakemake.log"  # in the work folder
# Snakemake sets these options of sbatch itself, from a job's resources of these names.
SLURM_RESOURCES = {
    "slurm_account": ("--account", "-A"),
    "slurm_partition": ("--partition", "-p"),
    "clusters": ("--clusters", "-M"),
    "constraint": ("--constraint", "-C"),
    "qos": ("--qos", "-q"),
    "gres": ("--gres",),
    "gpu": ("--gpus", "-G"),
    "nodes": ("--nodes", "-N"),
    "tasks": ("--ntasks", "-n"),
    "cpus_per_task": ("--cpus-per-task", "-c"),
    "cpus_per_gpu": ("--cpus-per-gpu",),
    "mem_mb": ("--mem",),
    "mem_mb_per_cpu": ("--mem-per-cpu",),
    "runtime": ("--time", "-t"),
}


def find_snakemake() -> str:
    """The command that $SNAKEMAKE names, or else our own, which is installed on first use."""
    if named := os.environ.get("SNAKEMAKE"):
        return named
    pins, installed = HERE / "snakemake.txt", ENVIRONMENT / "installed.txt"
    with pins.open() as lock:
        with suppress(OSError):  # two pipelines may start at once, but some disks have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not (installed.is_file() and installed.read_bytes() == pins.read_bytes()):
            print(f"installing Snakemake in {ENVIRONMENT}", flush=True)
            python = sys.executable
            if sys.version_info < (3, 11):
                python = shutil.which("python3.12") or "python3.11"
            pip = [ENVIRONMENT / "bin/pip", "install", "--no-deps", "--no-compile", "-r", pins]
            for command in ([python, "-m", "venv", "--clear", ENVIRONMENT], pip):
                if (done := _ask(*map(str, command))).returncode:
                    raise WumbrError(
                        f"cannot install Snakemake ({done.stderr.strip()[-300:]}); install {pins} "
                        "with Python 3.11 or later, and set SNAKEMAKE to its snakemake command"
                    )
            shutil.copyfile(pins, installed)
    return str(ENVIRONMENT / "bin/snakemake")


def run_snakemake(
    work: Path, steps: Sequence[Step], todo: Sequence[Step], args: Any, settings: Settings
) -> None:
    """Run `todo`, as run.sh's `args` say. A failed step stops only the steps that need it."""
    command = [find_snakemake(), "--snakefile", str(HERE / "Snakefile"), "--scheduler", "greedy"]
    # run.sh holds a lock that a kill releases, and a step's output appears only when it is whole.
    command += ["--keep-going", "--nolock", "--ignore-incomplete", "--drop-metadata"]
    plan: dict[str, Any] = {
        "steps": [asdict(step) for step in steps],
        "todo": [step.name for step in todo],
        "run_step": [sys.executable, str(HERE / "steps.py")],
        "resources": {},
        "gpu_resources": {},
    }
    environment = dict(os.environ)
    if args.slurm:
        plan["resources"] = slurm_resources(settings.slurm_flags)
        plan["gpu_resources"] = slurm_resources(settings.slurm_flags + settings.slurm_gpu_flags)
        plan["threads"] = plan["gpu_resources"].get("cpus_per_task", 1)
        command += _slurm_options(work)
        if "SLURM_CONF" in environment:
            environment["PATH"] = f"{_srun_with_configuration(work)}:{environment['PATH']}"
    else:
        gpus, cores = _find_gpus(), count_cores()
        jobs = args.jobs or len(gpus) or cores
        usual = int(os.environ.get("OMP_NUM_THREADS") or max(1, cores // jobs))
        plan["threads"] = args.threads or usual
        command += ["--cores", str(jobs * plan["threads"])]
        environment["WUMBR_GPU_SLOTS"] = " ".join((gpus * jobs)[:jobs])
        environment["WUMBR_PIPELINE_PID"] = str(os.getpid())
    (work / PLAN).write_text(json.dumps(plan, indent=1))

    with (work / SNAKEMAKE_LOG).open("w") as log:
        # A script's background jobs ignore SIGINT, which is what makes Snakemake cancel its jobs.
        obey = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        snakemake = subprocess.Popen(
            command, cwd=work, env=environment, stderr=log, preexec_fn=obey
        )
    try:
        snakemake.wait()
    except SystemExit:  # run.sh was told to stop. Ctrl-C reaches Snakemake without our help.
        snakemake.send_signal(signal.SIGINT)
        raise


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _find_gpus() -> list[str]:
    """The GPUs, as CUDA_VISIBLE_DEVICES names them. torch would be too slow to import for this."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.replace(",", " ").split() if name != "-1"]
    listed = _ask("nvidia-smi", "--query-gpu=index", "--format=csv,noheader")
    return [] if listed.returncode else listed.stdout.split()


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    if not shutil.which(command[0]):
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]} is not on the PATH")
    return subprocess.run(command, capture_output=True, text=True)


# Slurm


def check_slurm(work: Path, settings: Settings) -> None:
    """Refuse flags that sbatch would refuse, and a work folder that still has jobs."""
    for flags in (settings.slurm_flags, settings.slurm_flags + settings.slurm_gpu_flags):
        tried = _ask("sbatch", "--test-only", *flags, "--wrap", "true")
        if tried.returncode:
            raise WumbrError(f"--slurm, slurm_flags or slurm_gpu_flags: {tried.stderr.strip()}")
    # Jobs stay in the queue if Snakemake is killed, and would be submitted a second time.
    queued = _ask("squeue", "--noheader", "--format=%i %j", f"--user={os.getuid()}").stdout
    if jobs := re.findall(rf"^(\d+) {_job_prefix(work)}", queued, re.MULTILINE):
        raise WumbrError(f"{work} has jobs in the queue; wait, or run: scancel {' '.join(jobs)}")


def _job_prefix(work: Path) -> str:
    return f"wumbr-{hash_of(str(work.resolve()))[:8]}"


def _slurm_options(work: Path) -> list[str]:
    has_accounting = _ask("sacct", "--noheader").returncode == 0
    return [
        *("--executor", "slurm", "--jobs", "100", "--cores", "all", "--latency-wait", "60"),
        *("--default-resources", "mem_mb=0", "disk_mb=0"),  # leaves them to the cluster
        *("--slurm-jobname-prefix", _job_prefix(work), "--slurm-logdir", "slurm"),
        *("--slurm-status-command", "sacct" if has_accounting else "squeue"),
        *("--slurm-init-seconds-before-status-checks", "10"),
    ]


def _srun_with_configuration(work: Path) -> Path:
    """Snakemake's jobs call srun without SLURM_CONF. Returns a folder whose srun restores it."""
    script = work.resolve() / ".snakemake/bin/srun"
    script.parent.mkdir(parents=True, exist_ok=True)
    words = ["env", f"SLURM_CONF={os.environ['SLURM_CONF']}", str(shutil.which("srun"))]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    script.chmod(0o755)
    return script.parent


def slurm_resources(flags: Sequence[str]) -> dict[str, str | int]:
    """Turn sbatch's flags into Snakemake's resources."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    kinds: dict[str, Any] = {"runtime": minutes, "mem_mb": megabytes, "mem_mb_per_cpu": megabytes}
    kinds |= dict.fromkeys(("gpu", "nodes", "tasks", "cpus_per_task", "cpus_per_gpu"), int)
    for name, spellings in SLURM_RESOURCES.items():
        parser.add_argument(*spellings, dest=name, type=kinds.get(name, str))
    try:
        known, others = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise WumbrError(f"slurm_flags or slurm_gpu_flags: {error}") from None
    resources = {**vars(known), "slurm_extra": shlex.join(others)}
    return {name: value for name, value in resources.items() if value}


def minutes(time: str) -> int:
    """Slurm writes a time as M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    days, _, clock = time.rpartition("-")
    numbers = [int(number) for number in clock.split(":")]
    units = (60, 1, 1 / 60) if days or len(numbers) == 3 else (1, 1 / 60)
    in_minutes = (number * unit for number, unit in zip(numbers, units, strict=False))
    return 24 * 60 * int(days or 0) + math.ceil(sum(in_minutes))


def megabytes(size: str) -> int:
    number = size.rstrip("MGTmgt")
    return int(number) * 1024 ** "MGT".index(size[len(number) :].upper() or "M")
