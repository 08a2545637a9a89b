"""`--feature-file NAME=FILE`: the user's own feature, with one line for each hypothesis."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import display_name, read_lines
from fairseq_wumbr.formats.record import Record

_SPECIFICATION = re.compile(r"([^\W\d][\w.-]*)=(.+)")


def parse_feature_files(specifications: Sequence[str], inputs: int) -> dict[str, list[str]]:
    """Map each feature's name to its files, which must be one for each of the `inputs`."""
    files: dict[str, list[str]] = {}
    for specification in specifications:
        match = _SPECIFICATION.fullmatch(specification)
        if match is None:
            raise WumbrError(
                f"--feature-file takes NAME=FILE, such as lm=scores.txt, not {specification!r}"
            )
        files.setdefault(match[1], []).append(match[2])
    for name, paths in files.items():
        if len(paths) != inputs:
            raise WumbrError(
                f"--feature-file names {len(paths)} file(s) for {name}, and there are {inputs} of "
                "hypotheses; repeat the flag once for each, in their order"
            )
    return files


def with_feature(records: Iterator[Record], name: str, path: str) -> Iterator[Record]:
    """The `records` of one file, in id order, with the feature `name` added from `path`."""
    file = display_name(path)
    lines = enumerate(read_lines(path), 1)
    done, previous_line = 0, 0
    for record in records:
        if record.skipped:
            yield record
            continue
        if record.line < previous_line:
            # The numbers might follow either the ids or the file, and nothing would show which.
            raise WumbrError(
                f"{record.where}: the sentences are not in the order of their ids, so {file} "
                "cannot be matched with them; sort them first with `wumbr rerank --output`"
            )
        previous_line, hypotheses = record.line, []
        for hypothesis, (done, line) in zip(record.pool.hypotheses, lines, strict=False):
            features = {**hypothesis.features, name: _number(line, f"{file}, line {done}")}
            hypotheses.append(replace(hypothesis, features=features))
        if len(hypotheses) < len(record.pool.hypotheses):
            raise WumbrError(
                f"{file} ends after {done} line(s), but the hypotheses go on in {record.where}; "
                "give one number for each hypothesis, duplicates included"
            )
        yield replace(record, pool=replace(record.pool, hypotheses=tuple(hypotheses)))
    for number, line in lines:
        if line.strip():
            raise WumbrError(
                f"{file}, line {number}: the file goes on, but there are only {done} hypotheses; "
                "give one number for each"
            )


def _number(line: str, where: str) -> float:
    try:
        value = float(line)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise WumbrError(f"{where}: expected one finite number, not {line[:40]!r}")
    return value
