"""How any `wumbr` command ends when its surroundings fail."""

import os
import signal
import subprocess
import time

import pytest
from harness import BIN, run


@pytest.mark.parametrize(
    ("prefix", "status", "left"), [([], 128 + signal.SIGHUP, []), (["nohup"], 0, ["out"])]
)
def test_a_closed_terminal_leaves_no_temporary_file(tmp_path, prefix, status, left):
    words = [*prefix, BIN / "wumbr", "rerank", "-", "-n", "2", "--output", tmp_path / "out"]
    with subprocess.Popen(
        words,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        # The tests themselves may run under nohup.
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        process.stdin.write(b"a house\nthe house\n" * 100)
        process.stdin.flush()
        deadline = time.monotonic() + 60
        while not os.listdir(tmp_path):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        process.send_signal(signal.SIGHUP)
    assert (process.returncode, os.listdir(tmp_path)) == (status, left)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_under_standard_output():
    result = run("sh", "-c", "wumbr user-dir > /dev/full", check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot write the output: No space left")
    assert result.stderr.count("\n") == 1


@pytest.mark.skipif(not os.path.exists("/proc"), reason="needs Linux's limit on memory")
def test_running_out_of_memory():
    result = run("sh", "-c", "ulimit -v 100000; wumbr inspect unread.pt", check=False, timeout=60)
    assert result.returncode == 1
    assert result.stderr == (
        "error: wumbr inspect ran out of memory; give it more, or smaller inputs\n"
    )


def test_messages_stay_out_of_the_output_when_standard_error_is_closed():
    assert run("sh", "-c", "echo a | wumbr rerank - -n 1 2>&-").stdout == "a\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("F >> F", "F is both an input and standard output"),
        ("- < F >> F", "standard input is both an input and standard output"),
        ("F >&-", "standard output is closed"),
        ("- <&-", "cannot read standard input, which is closed"),
    ],
)
def test_a_bad_redirection_gets_one_line_and_leaves_the_input(tmp_path, words, message):
    (tmp_path / "F").write_text("a\n")
    result = run("sh", "-c", f"wumbr rerank {words}", check=False, cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.startswith(f"error: {message}")
    assert result.stderr.count("\n") == 1 and (tmp_path / "F").read_text() == "a\n"
