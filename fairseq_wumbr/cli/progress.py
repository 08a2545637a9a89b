"""Prints progress lines at growing intervals, which suits both a terminal and a job's log."""

import sys
import time


class Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._due = 1.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def show(self, sentences: int, total: int | None) -> None:
        """Prints a line to standard error, if one is due."""
        if (seconds := self.seconds) >= self._due:
            self._due = seconds + min(seconds, 30)
            whole = f" of {total:,}" if total else ""
            print(f"{sentences:,}{whole} sentences in {seconds:.0f} s", file=sys.stderr)
