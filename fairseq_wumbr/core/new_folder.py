"""A safe output folder: it gets its name only once it is complete, and replaces nothing."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fairseq_wumbr.core.atomic import StrPath, check_output_name
from fairseq_wumbr.core.errors import WumbrError


@contextmanager
def new_folder(path: StrPath, flag: str) -> Iterator[Path]:
    """Yield a temporary folder that is renamed to `path` if the block ends without an error.

    `path`, which is the value of `flag`, must be an empty folder or not exist.
    """
    check_output_name(path, flag)
    final = Path(os.path.realpath(path))
    taken = WumbrError(f"{flag} {path} exists already; name a new folder, or remove that one")
    try:
        if final.exists() and (not final.is_dir() or any(final.iterdir())):
            raise taken
        if final == Path.cwd():  # the shell would be left in the folder that ours replaced
            raise WumbrError(f"{flag} {path} is the working directory; name a new folder in it")
        temporary = final.with_name(f".{final.name}.{os.urandom(4).hex()}.tmp")
        temporary.mkdir(parents=True)
    except OSError as error:
        raise _unwritable(path, flag, error) from None
    try:
        yield temporary
        try:
            for file in temporary.iterdir():
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            temporary.rename(final)  # fails if something has appeared there meanwhile
        except OSError as error:
            is_taken = error.errno in (errno.ENOTEMPTY, errno.EEXIST)
            raise (taken if is_taken else _unwritable(path, flag, error)) from None
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _unwritable(path: StrPath, flag: str, error: OSError) -> WumbrError:
    return WumbrError(
        f"cannot write {flag} {path}: {error.strerror}; name a new folder where you can write"
    )
