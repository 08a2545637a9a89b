"""Safe output files: each gets its name only once it is complete, and none replaces an input."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fairseq_wumbr.core.errors import WumbrError

StrPath = str | os.PathLike[str]

_STDIN, _STDOUT, _STDERR = 0, 1, 2
_DESCRIPTOR = re.compile(r"/(dev|proc/[^/]+)/fd/\d+")


@contextmanager
def atomic_path(path: StrPath, owner: str | None = None) -> Iterator[Path]:
    """Yield an empty temporary file that replaces `path` if the block ends without an error.

    The file is created on entry, so an unwritable `path` is refused before any work is done.
    Its name is new, so other writers of `path` are not disturbed. A caller that holds a lock may
    name itself as the `owner` instead, and so takes over the file that a killed run has left.
    """
    check_output_name(path)
    earlier = _status(path)
    if os.fspath(path).endswith(os.sep) or (earlier and not stat.S_ISREG(earlier.st_mode)):
        raise WumbrError(f"cannot write {path}: it is a folder, pipe or device; name a plain file")
    # /dev/stdout leads to the file that the shell opened, which may be a log to append to.
    is_stream = _same_file(path, _STDOUT) or _same_file(path, _STDERR)
    if is_stream or _DESCRIPTOR.fullmatch(os.path.abspath(path)):
        raise WumbrError(
            f"cannot write {path}: it would replace a file that this command is redirected to;"
            " name a file of its own"
        )

    # Through a symbolic link we replace the file that it points to, as a plain write would.
    final = Path(os.path.realpath(path))
    # A random suffix, because jobs on two machines or in two containers may share a process id.
    temporary = final.with_name(f".{final.name}.{owner or os.urandom(4).hex()}.tmp")
    try:
        with _reporting_errors(path, "name a file in a folder that you can write to"):
            temporary.unlink(missing_ok=True)
            # The file that we replace may be private, so keep the new one private until it is done.
            temporary.touch(0o600 if earlier else 0o666)
        yield temporary
        with _reporting_errors(path, "check that its disk has room and that you may replace it"):
            with temporary.open("rb") as written:
                os.fsync(written.fileno())
            if earlier:
                _copy_permissions(earlier, temporary)
            temporary.replace(final)
    finally:
        with suppress(OSError):
            temporary.unlink()


def check_output_name(path: StrPath, flag: str = "an output") -> None:
    """Refuse an empty name and `-`, neither of which a user means as a file or folder."""
    if os.fspath(path) == "":
        raise WumbrError(
            f"the name of {flag} is empty; give one, or check the variable that has it"
        )
    if os.fspath(path) == "-":
        raise WumbrError(f"{flag} cannot be standard output (-); give it a name")


def refuse_replacing_input(
    output: StrPath | None, flag: str, inputs: Iterable[StrPath | None]
) -> None:
    """Refuse an `output` that is one of `inputs` under any name, links included.

    An input of `-` is standard input, and None stands for a flag that was not given.
    """
    if output is None:
        return
    check_output_name(output, flag)
    for path in inputs:
        if path is None:
            continue
        if os.fspath(path) == "-":
            replaced, name = _same_file(output, _STDIN), "standard input"
        else:
            replaced, name = _same_file(output, path), os.fspath(path)
        if replaced:
            raise WumbrError(f"{flag} {output} would replace an input ({name}); name another file")


def refuse_printing_to(path: StrPath) -> None:
    """Refuse an input that standard output goes to, as after `>> FILE`. `-` is standard input."""
    file, name = (_STDIN, "standard input") if path == "-" else (path, os.fspath(path))
    printed = _status(_STDOUT)
    # Only a regular file is a problem: a terminal is normally both input and output.
    if printed and stat.S_ISREG(printed.st_mode) and _same_file(file, _STDOUT):
        raise WumbrError(f"{name} is both an input and standard output; print to another file")


def _status(file: StrPath | int) -> os.stat_result | None:
    try:
        return os.stat(file)
    except OSError:
        return None


def _same_file(path: StrPath | int, other: StrPath | int) -> bool:
    first, second = _status(path), _status(other)
    return first is not None and second is not None and os.path.samestat(first, second)


def _copy_permissions(earlier: os.stat_result, path: Path) -> None:
    # Only root may give a file away, and some file systems have neither owners nor modes.
    with suppress(OSError):
        os.chown(path, -1, earlier.st_gid)
        os.chown(path, earlier.st_uid, -1)
    with suppress(OSError):
        path.chmod(earlier.st_mode & 0o777)


@contextmanager
def _reporting_errors(path: StrPath, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WumbrError(f"cannot write {path}: {error.strerror}; {advice}") from None
