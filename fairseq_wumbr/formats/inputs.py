"""Opens all the files that a command names, and reads them in step."""

import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import MAX_MEMBERS, check_count
from fairseq_wumbr.formats.ids import matched_by_name
from fairseq_wumbr.formats.lines import allow_open, check_spare, display_name, read_lines
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.reader import Input, is_live, is_pipe
from fairseq_wumbr.formats.record import Record

# `--feature-file NAME=FILE`: a user's own number for each hypothesis, one on each line.


_SPECIFICATION = re.compile(r"([^\W\d][\w.-]*)=(.+)")


def parse_feature_files(specifications: Sequence[str], inputs: int) -> dict[str, list[str]]:
    """Each feature's files: one for each of the `inputs`, in their order."""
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


logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputOptions:
    """What to read. The first fields are the flags of `wumbr rerank`, which errors name."""

    files: Sequence[str]
    n: int | None = None
    pseudo_references: Sequence[str] = ()
    pseudo_n: int | None = None
    source: str | None = None
    samples: int | None = None
    members: int | None = None
    search: str | None = None
    feature_file: Sequence[str] = ()
    layout: ReadOptions = field(default_factory=ReadOptions)
    # Set where a rule or features are in play, so that other runs do not parse them.
    named_scores: bool = False

    @property
    def feature_files(self) -> dict[str, list[str]]:
        return parse_feature_files(self.feature_file, len(self.files))

    @property
    def paths(self) -> list[str]:
        features = [path for paths in self.feature_files.values() for path in paths]
        source = [self.source] if self.source else []
        return [*self.files, *self.pseudo_references, *features, *source]

    @property
    def is_live(self) -> bool:
        return any(is_live(path, self.layout) for path in self.files)


def side_by_side(options: InputOptions) -> Iterator[Sequence[Record]]:
    """For each source: a record of each file of candidates, then of references and sources."""
    previous: Sequence[Record] = ()
    done = 0
    for row in matched_by_name(_open_all(options)):
        if not all(row):
            if done and all(record.is_blank_line for record in row if record):
                continue  # empty lines at the end of some of the files
            shorter = previous[next(i for i, record in enumerate(row) if record is None)]
            raise _uneven(next(filter(None, row)), shorter, done)
        previous, done = cast(list[Record], row), done + 1
        if not previous[0].in_other_shard:
            yield previous


def open_beside(path: str | os.PathLike[str], layout: ReadOptions) -> Input:
    """A file that goes with the hypotheses, such as their source: plain text or a known format."""
    return Input.open(path, layout.of_other_files)


def source_text(record: Record) -> str:
    """Of a file of sources. A pool file or a log may hold them beside its own hypotheses."""
    if record.pool.source is not None:
        return record.pool.source
    if len(record.pool.hypotheses) > 1:
        raise WumbrError(
            f"{record.where}: this holds hypotheses and no source; give --source a file with one "
            "source on each line"
        )
    return record.pool.hypotheses[0].text


def refuse_reading_stdin_twice(paths: Sequence[str | None]) -> None:
    if paths.count("-") > 1:
        raise WumbrError("standard input (-) can be read only once; name files for the others")


def _open_all(options: InputOptions) -> list[Iterator[Record]]:
    refuse_reading_stdin_twice(options.paths)
    if max(len(options.files), len(options.pseudo_references)) > MAX_MEMBERS:
        raise WumbrError(
            f"there are more files than the limit of {MAX_MEMBERS:,} members; use fewer"
        )
    allow_open(len(options.paths))
    files = [Input.open(path, options.layout) for path in options.files]
    pseudo = [open_beside(path, options.layout) for path in options.pseudo_references]
    _check_use(options, files, pseudo)
    streams = [each.records(options.n or 1, "-n", options.named_scores) for each in files]
    for name, paths in options.feature_files.items():
        streams = [
            with_feature(each, name, path) for each, path in zip(streams, paths, strict=True)
        ]
    for path, each in zip(options.pseudo_references, pseudo, strict=True):
        size = options.pseudo_n
        if size is None:
            size = _references_per_source(path, options) if each.format == "text" else 1
        streams.append(each.records(size, "--pseudo-n"))
    if options.source:
        streams.append(open_beside(options.source, options.layout).records())
    check_spare()
    return streams


def _check_use(options: InputOptions, files: Sequence[Input], pseudo: Sequence[Input]) -> None:
    """Refuse the flags that none of the files has a use for."""
    for flag, size, inputs in (("-n", options.n, files), ("--pseudo-n", options.pseudo_n, pseudo)):
        if size is not None:
            check_count(size, f"{flag} {size}")
            if not any(each.is_counted for each in inputs):
                advice = "drop it"
                if flag == "-n" and options.layout.format is None:
                    advice += f", or give --format text if {files[0].name} only looks like the "
                    advice += f"{files[0].format} format"
                raise WumbrError(f"{flag} is for plain text, and no such file was given; {advice}")
    layout = options.layout
    if layout.better_scores and not layout.score_field and all(f.format != "nbest" for f in files):
        raise WumbrError("--better-scores is for an n-best list or a --score-field; drop it")
    if layout.log_base and all(each.format != "fairseq" for each in (*files, *pseudo)):
        raise WumbrError("--log-base is for a fairseq log, and none was given; drop it")


def _references_per_source(path: str, options: InputOptions) -> int:
    """Lines divided by sentences. Counting reads both files twice, which a pipe does not allow."""
    first = options.files[0]
    if is_pipe(first) or is_pipe(path):
        raise WumbrError("with a pipe, give --pseudo-n, the pseudo-references for each source")
    sentences = sum(1 for _ in Input.open(first, options.layout).records(options.n or 1))
    lines = last_with_text = 0
    for lines, line in enumerate(Input.open(path, ReadOptions("text")).lines, 1):
        if line.strip():
            last_with_text = lines
    if lines - lines % sentences >= last_with_text:
        lines -= lines % sentences  # empty lines at the end
    if lines == 0 or lines % sentences:
        raise WumbrError(
            f"{path}, line {lines}: the file ends here, and its lines cannot be shared evenly "
            f"among the {sentences} sentences of {first}; check that both are whole"
        )
    check_count(lines // sentences, path)
    logger.info("%s has %d pseudo-references for each source", path, lines // sentences)
    return lines // sentences


def _uneven(longer: Record, shorter: Record, done: int) -> WumbrError:
    how = "" if longer.original_id is None else f" with the id {longer.original_id}"
    return WumbrError(
        f"{longer.where}: the file goes on{how}, but {shorter.file} ends after {done} "
        f"sentences, the last from line {shorter.line}; all files need the same sentences"
    )
