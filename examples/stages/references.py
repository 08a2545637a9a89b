"""The plain text that outputs are scored against."""

from collections.abc import Iterable
from pathlib import Path

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.report.experiment import MAX_SENTENCES


def check_test_size(sentences: int) -> None:
    if sentences > MAX_SENTENCES:
        raise WumbrError(
            f"the test set has {sentences:,} sentences, and a report takes {MAX_SENTENCES:,} at "
            "most; give a part of it"
        )


def write_lines(name: str, lines: Iterable[str]) -> None:
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
