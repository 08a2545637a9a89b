"""Files that appear under their final name only when they are whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fairseq_wumbr.core.errors import WumbrError

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield an empty temporary file that replaces `path` if the block ends without an error.

    The file is created on entry, so an unwritable `path` is refused before any work is done.
    """
    # Through a symbolic link we replace the file that it points to, as a plain write would.
    final = Path(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise WumbrError(f"cannot write {path}: it is a folder, pipe or device; name a plain file")
    temporary = final.with_name(f".{final.name}.{os.getpid()}.tmp")
    try:
        temporary.write_bytes(b"")
    except OSError as error:
        raise WumbrError(
            f"cannot write {path}: {error.strerror}; name a file in a folder that you can write to"
        ) from None
    try:
        yield temporary
        with temporary.open("rb") as written:
            os.fsync(written.fileno())
        temporary.replace(final)
    finally:
        temporary.unlink(missing_ok=True)
