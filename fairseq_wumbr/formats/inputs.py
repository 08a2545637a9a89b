"""The input files that a command names, and how to open them all."""

import logging
import os
import resource
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import MAX_MEMBERS, check_count
from fairseq_wumbr.formats.feature_file import parse_feature_files, with_feature
from fairseq_wumbr.formats.lines import OPEN_FILES_ADVICE
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.reader import Input, is_live, is_pipe
from fairseq_wumbr.formats.record import Record

logger = logging.getLogger(__name__)

# File descriptors that we keep free for imports, outputs and temporary files.
_SPARE_DESCRIPTORS = 32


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
    # Whether to parse an n-best list's named scores, which only rules and features need.
    named_scores: bool = False

    @property
    def feature_files(self) -> dict[str, list[str]]:
        if not self.feature_file:
            return {}
        return parse_feature_files(self.feature_file, len(self.files))

    @property
    def paths(self) -> list[str]:
        features = [path for paths in self.feature_files.values() for path in paths]
        source = [self.source] if self.source else []
        return [*self.files, *self.pseudo_references, *features, *source]

    @property
    def is_live(self) -> bool:
        return any(is_live(path, self.layout) for path in self.files)


def open_all(options: InputOptions) -> list[Iterator[Record]]:
    """One stream of records for each file: the candidates, then pseudo-references, then source."""
    refuse_reading_stdin_twice(options.paths)
    if max(len(options.files), len(options.pseudo_references)) > MAX_MEMBERS:
        raise WumbrError(
            f"there are more files than the limit of {MAX_MEMBERS:,} members; use fewer"
        )
    _raise_open_file_limit(len(options.paths))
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
    _check_spare_descriptors()
    return streams


def open_beside(path: str | os.PathLike[str], layout: ReadOptions) -> Input:
    """Open a file that goes with the hypotheses, such as their sources or pseudo-references."""
    return Input.open(path, layout.of_other_files)


def source_text(record: Record) -> str:
    """The source in a record of `--source`, which may be plain text, a pool file or a log."""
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
    """Divide the file's lines by the number of sentences. This reads both files an extra time."""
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


def _raise_open_file_limit(files: int) -> None:
    """Raise the soft limit on open files, whose usual 1,024 is too low for 1,024 members.

    Each input may need a temporary file as well.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * files + 2 * _SPARE_DESCRIPTORS
    if soft != resource.RLIM_INFINITY and soft < needed:
        most = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def _check_spare_descriptors() -> None:
    """Stop if the inputs leave too few descriptors, since a later import would fail obscurely."""
    try:
        with ExitStack() as stack:
            for _ in range(_SPARE_DESCRIPTORS):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        raise WumbrError(
            f"cannot read all the inputs: {error.strerror}; {OPEN_FILES_ADVICE}"
        ) from None
