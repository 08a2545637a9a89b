"""Runs the real commands, as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def run(command, *args, check=True, env=None, **kwargs):
    """Run a command of this environment with one thread; return the CompletedProcess, as text."""
    environment = {
        **os.environ,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        **(env or {}),
    }
    result = subprocess.run(
        [str(command), *map(str, args)],
        env=environment,
        capture_output=True,
        encoding="utf-8",
        **kwargs,
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result
