"""Measures the time of a call, or the time and memory of a job in a process of its own."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

# By default glibc returns large tensors to the kernel at each step. That slows the peers more than
# us, and these variables turn it off.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32 - 1), "MALLOC_TRIM_THRESHOLD_": str(2**32 - 1)}

Result = TypeVar("Result")
AnyJob = TypeVar("AnyJob", bound=Hashable)


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    """The CPU seconds that `work` takes, and its result."""
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float


class JobError(SystemExit):
    """Ends the benchmark, unless it is caught. `errors` is what the job wrote to standard error."""

    def __init__(self, job: object, errors: str) -> None:
        super().__init__(f"{job} failed:\n{errors[-2000:]}")
        self.errors = errors


def measure_in_child(script: str, job: Any, variables: Mapping[str, str]) -> Timing:
    """Run `script` with the dataclass `job` as its argument, in JSON. It must call `report`."""
    command = [sys.executable, script, json.dumps(asdict(job))]
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    if done.returncode:
        raise JobError(job, done.stderr)
    return Timing(*json.loads(done.stdout.splitlines()[-1]))


def report(seconds: float, peak_bytes: int) -> None:
    print(json.dumps([seconds, peak_bytes / 1e6]))


def peak_resident_bytes() -> int:
    """This process's own peak, mapped files included. `getrusage` would start from its parent's."""
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def medians(
    measure: Callable[[AnyJob], Timing], jobs: Sequence[AnyJob], repeats: int
) -> dict[AnyJob, Timing]:
    """Each job's median run. The jobs take turns, so that a busy spell slows them all alike."""
    turns = [[measure(job) for job in jobs] for _ in range(repeats)]
    return {
        job: sorted(timings, key=lambda timing: timing.seconds)[repeats // 2]
        for job, timings in zip(jobs, zip(*turns, strict=True), strict=True)
    }
