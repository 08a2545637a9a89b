"""The file in which `--mbr-resume` keeps finished batches.

Its first line names the format, its version and the run. Each later line is one batch: a CRC-32 and
the JSON that it covers. Lines are only appended, so killing a run can damage only the last.
"""

import errno
import fcntl
import json
import os
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.formats.pool_file import MAX_RECORD_CHARACTERS

VERSION = 1
_OPENING = b'{"format": "wumbr-resume"'


class _Header(msgspec.Struct):
    """The first line. `run` maps each flag and input file of the run to its value or checksum."""

    version: int
    run: dict[str, Any]


class ResumeFile:
    """Opens or creates `path` for the run that `run` describes, and locks it.

    `stored` is the number of finished batches that an earlier run left in it.
    """

    def __init__(self, path: str, run: Mapping[str, str]) -> None:
        self.path = path
        with self._reporting_errors():
            self._file = open(path, "a+b")  # noqa: SIM115 (it holds the lock)
        try:
            with self._reporting_errors():
                self._lock()
                self._prepare(run)
        except BaseException:
            self._file.close()
            raise
        self._position, self._end = 0, self._size()
        self._output_is_checked = False

    def read_next(self) -> dict[str, Any] | None:
        """The next stored batch, if one is left."""
        if self._position >= self.stored:
            return None
        self._position += 1
        return self._read_entry()

    def append(self, entry: Mapping[str, Any]) -> None:
        body = json.dumps(entry, ensure_ascii=False).encode()
        line = b"%08x %s\n" % (zlib.crc32(body), body)
        self._check_alone()
        self._write(line)
        self._position, self._end = self._position + 1, self._end + len(line)

    def check_complete(self) -> None:
        """Refuse an input that ended too early. Call this before writing the final output."""
        if self._position < self.stored:
            raise WumbrError(
                f"the input ended early: {self.path} has {self.stored} finished batches, and it"
                f" reached {self._position}; give the whole input from its start, or delete the"
                " file to start again"
            )
        pool = self.path.removesuffix(".resume")
        if (
            self._position == 0
            and os.path.isfile(pool)
            and any(read_lines(pool, MAX_RECORD_CHARACTERS))
        ):
            raise WumbrError(
                f"the input has nothing to translate, and {pool} would be emptied; give the whole"
                " input, or delete that file"
            )
        self._check_alone()

    def check_output(self, start: str) -> None:
        """Refuse to print stored lines to a file that has them already, as after `>>`.

        `start` is the beginning of one of those lines.
        """
        if not self._output_is_checked and _has_printed(start):
            raise WumbrError(
                f"the file that this command prints to has the lines in {self.path} already, and"
                " would get them twice; redirect with > and not >>"
            )
        self._output_is_checked = True

    def entries_so_far(self) -> Iterator[dict[str, Any]]:
        """The batches that this run has read or appended."""
        self._file.seek(self._first_entry)
        for _ in range(self._position):
            yield self._read_entry()

    def remove(self) -> None:
        with self._reporting_errors():
            os.unlink(self.path)
            self._file.close()

    def _lock(self) -> None:
        # Not flock, which fairseq's data workers would inherit and hold after a SIGKILL.
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error is from a file system without locks, as some clusters have.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise self._in_use() from None

    def _check_alone(self) -> None:
        """Notice a second run by the file's growth, for file systems that have no locks."""
        if self._size() != self._end:
            raise self._in_use()

    def _size(self) -> int:
        with self._reporting_errors():
            return os.fstat(self._file.fileno()).st_size

    def _in_use(self) -> WumbrError:
        return WumbrError(
            f"another run is writing {self.path}; wait for it, or change --mbr-output"
        )

    def _prepare(self, run: Mapping[str, str]) -> None:
        self._file.seek(0)
        opening = self._file.read(len(_OPENING))
        if not _OPENING.startswith(opening):
            raise WumbrError(f"{self.path} is no resume file; move it, or change --mbr-output")
        header = opening + self._file.readline()
        earlier = self._parse_header(header) if header.endswith(b"\n") else {}
        self.stored, end = 0, self._file.tell()
        while _is_whole(self._file.readline()):
            self.stored, end = self.stored + 1, self._file.tell()
        if self.stored:
            self._refuse_other_run(earlier, run)
            self._file.truncate(end)
        else:
            fields = {"format": "wumbr-resume", "version": VERSION, "run": run}
            header = f"{json.dumps(fields)}\n".encode()
            self._file.truncate(0)
            self._write(header)
        self._first_entry = self._file.seek(len(header))

    def _parse_header(self, line: bytes) -> dict[str, Any]:
        try:
            # Not msgspec's parser, which refuses the escapes in a file name that is not UTF-8.
            header = msgspec.convert(json.loads(line), _Header)
        except (msgspec.ValidationError, RecursionError, ValueError):
            raise self._damaged() from None
        if header.version != VERSION:
            raise WumbrError(
                f"{self.path} has version {header.version}, and this release reads {VERSION};"
                " finish with the release that began it, or delete the file to start again"
            )
        return header.run

    def _refuse_other_run(self, earlier: Mapping[str, Any], run: Mapping[str, str]) -> None:
        # Compare only the flags that both runs have. A program that calls fairseq has fewer flags
        # than the command does, and the ones that it lacks do not affect the result.
        for name in filter(earlier.__contains__, run):
            if earlier[name] != run[name]:
                raise WumbrError(
                    f"{self.path} is from another run: {name} was {earlier[name]} and is now"
                    f" {run[name]}; repeat that run, or delete the file to start again"
                )

    def _read_entry(self) -> dict[str, Any]:
        with self._reporting_errors():
            line = self._file.readline()
        if not _is_whole(line):
            raise self._damaged()
        return dict(json.loads(line[9:]))

    def _write(self, line: bytes) -> None:
        # Bypass Python's buffer, which after a failed write would try again when the file is
        # closed.
        with self._reporting_errors():
            while line:
                line = line[os.write(self._file.fileno(), line) :]
            os.fsync(self._file.fileno())

    def _damaged(self) -> WumbrError:
        return WumbrError(f"{self.path} is damaged; delete it to start again")

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WumbrError(
                f"cannot use {self.path}: {error.strerror}; check its folder, and run again"
            ) from None


def file_checksum(path: StrPath) -> int:
    """The CRC-32 of a file, or of all the files in a folder."""
    files = sorted(filter(Path.is_file, Path(path).rglob("*"))) if os.path.isdir(path) else [path]
    checksum = 0
    for each in files:
        with open(each, "rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    return checksum


def describe_files(paths: Iterable[StrPath]) -> dict[str, str]:
    """The files' checksums, for a run's description. They go by base name, since files may move."""
    checksums: dict[str, list[str]] = {}
    for path in paths:
        checksums.setdefault(Path(path).name, []).append(f"{file_checksum(path):08x}")
    return {f"the checksum of {name}": ":".join(each) for name, each in checksums.items()}


def _has_printed(start: str) -> bool:
    """Whether standard output is a file in which a line begins with `start`."""
    with suppress(OSError):
        descriptor, wanted = sys.stdout.fileno(), start.encode()
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            with open(f"/dev/fd/{descriptor}", "rb") as printed:
                return any(line.startswith(wanted) for line in printed)
    return False


def _is_whole(line: bytes) -> bool:
    return line.endswith(b"\n") and line[:9] == b"%08x " % zlib.crc32(line[9:-1])
