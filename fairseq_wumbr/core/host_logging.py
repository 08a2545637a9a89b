"""Keeps the libraries that we import from configuring the logging of the program that uses us."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def leaving_logging_alone() -> Iterator[None]:
    """fairseq and COMET call `logging.basicConfig`, which does nothing once there is a handler."""
    root = logging.getLogger()
    # Where a program has no handlers, this one prints its warnings anyway.
    stand_in = logging.lastResort or logging.NullHandler()
    needed = not root.handlers
    if needed:
        root.addHandler(stand_in)
    try:
        yield
    finally:
        if needed:
            root.removeHandler(stand_in)
