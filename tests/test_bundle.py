"""The bundle, on a machine that has only Python 3.12 and torch."""

import os
import shutil
import sys

import pytest
from harness import ROOT, run

BUILD = ROOT / "support" / "bundle" / "build.py"


def test_a_mistake_in_building_leaves_nothing_and_replaces_nothing(tmp_path):
    done = run(sys.executable, BUILD, "--data", tmp_path, "--out", tmp_path / "out", check=False)
    assert done.returncode and "multi30k/train.de; correct WUMBR_DATA" in done.stderr
    assert not list(tmp_path.iterdir())
    done = run(sys.executable, BUILD, "--out", tmp_path, check=False)
    assert done.returncode and "exists and is no bundle" in done.stderr


@pytest.mark.slow
def test_it_installs_and_rehearses_without_an_index(tmp_path):
    base = shutil.which("python3.12")
    if base is None or run(base, "--version", check=False).returncode:
        pytest.skip("needs python3.12 on PATH")
    bundle, interpreter = tmp_path / "bundle", tmp_path / "venv" / "bin" / "python"
    run(sys.executable, BUILD, "--data", os.environ.get("WUMBR_DATA", ""), "--out", bundle)
    assert sum(path.stat().st_size for path in bundle.rglob("*")) < 50e6
    run(base, "-m", "venv", tmp_path / "venv")
    run(interpreter, "-m", "pip", "install", "--no-compile", "torch==2.11.0")

    # run.py gives pip --no-index. Where the system allows it, there is no network either.
    offline = ["unshare", "--net"]
    if not shutil.which("unshare") or run(*offline, "true", check=False).returncode:
        offline = []
    printed = run(*offline, interpreter, bundle / "run.py", "--rehearse").stdout
    assert printed.count("| done |") == 4
    assert "| `tok` beam |" in printed and "| whole update, small" in printed
    shutil.rmtree(tmp_path / "venv")  # several GB
