"""The limit on open files, which is usually 1,024 and so too low for 1,024 members."""

import errno
import os
import resource
from contextlib import ExitStack, suppress

from fairseq_wumbr.core.errors import WumbrError

# For imports, outputs and temporary files.
_SPARE = 32
_ADVICE = "raise the limit with `ulimit -n`, or join some of the files with `wumbr rerank --output`"


def allow_open(files: int) -> None:
    """Raise the limit as far as is needed and allowed. Each input may use a temporary file too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * files + 2 * _SPARE
    if soft != resource.RLIM_INFINITY and soft < needed:
        most = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def check_spare() -> None:
    """With the inputs open. Otherwise the next import would fail, and say nothing of them."""
    try:
        with ExitStack() as stack:
            for _ in range(_SPARE):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        raise WumbrError(f"cannot read all the inputs: {error.strerror}; {_ADVICE}") from None


def advice_for(error: OSError, otherwise: str) -> str:
    return _ADVICE if error.errno in (errno.EMFILE, errno.ENFILE) else otherwise
