"""Runs `wumbr` in this process, which is many times quicker than starting it."""

import io
import json
import logging
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from fairseq_wumbr.cli.main import main


@dataclass(frozen=True)
class Result:
    """`error` is the message that the command exited with, or empty if it succeeded."""

    stdout: str
    stderr: str
    error: str

    @property
    def lines(self):
        assert not self.error, self.error
        return self.stdout.split("\n")[:-1]

    @property
    def warnings(self):
        return [line for line in self.stderr.splitlines() if line.startswith("WARNING")]


def wumbr(*args):
    logger = logging.getLogger("fairseq_wumbr")
    before = logger.handlers, logger.propagate, logger.level
    stdout, stderr, error = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO(), ""
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            main(list(map(str, args)))
    except SystemExit as stop:
        assert isinstance(stop.code, str), stderr.getvalue()
        error = stop.code
    finally:
        logger.handlers, logger.propagate, logger.level = before
    stdout.flush()
    return Result(stdout.buffer.getvalue().decode(), stderr.getvalue(), error)


def write(name, lines):
    """Lines that are no strings are written as JSON."""
    texts = (each if isinstance(each, str) else json.dumps(each) for each in lines)
    Path(name).write_bytes("".join(f"{text}\n" for text in texts).encode())
    return name


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
