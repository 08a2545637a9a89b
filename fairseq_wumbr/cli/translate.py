"""`wumbr translate`: read some lines, give them to a `Translator`, print the results, repeat."""

import argparse
import io
import json
import logging
import os
import select
import shlex
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import Field, asdict, dataclass, fields, replace
from enum import EnumMeta
from itertools import islice
from typing import Any, get_args

from fairseq_wumbr.cli.flags import count, refuse_empty_values
from fairseq_wumbr.cli.progress import Progress
from fairseq_wumbr.core.atomic import refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.host_logging import leaving_logging_alone
from fairseq_wumbr.core.pool import check_count
from fairseq_wumbr.formats.lines import display_name, json_line, read_lines
from fairseq_wumbr.formats.outputs import Layout, print_lines
from fairseq_wumbr.formats.pool_file import MAX_RECORD_CHARACTERS, PoolWriter, pool_writer
from fairseq_wumbr.formats.resume_file import ResumeFile, describe_files
from fairseq_wumbr.mbr.settings import OPTIONS

with leaving_logging_alone():  # importing fairseq would configure the root logger
    from fairseq_wumbr.plugin.generation.flags import MbrFlags, unavailable_in
    from fairseq_wumbr.plugin.generation.translator import SourceError, Translator

logger = logging.getLogger(__name__)

# fairseq's flags that a translation most often needs. --fairseq-flags takes any other.
FAIRSEQ_FLAGS = {
    "lenpen": "the length penalty (default: 1)",
    "temperature": "the softmax temperature (default: 1)",
    "min_len": "the fewest tokens in an output (default: 1)",
    "max_len_a": "A in the length limit of A × source tokens + B (default: 0)",
    "max_len_b": "B in that limit (default: 200)",
    "no_repeat_ngram_size": "forbid repeating any n-gram of this many tokens",
    "seed": "the random seed, for the weights that are drawn and the samples (default: 1)",
    "max_tokens": "the most source tokens in a batch (default: 12000)",
}
FAIRSEQ_SWITCHES = {"cpu": "do not use a GPU", "fp16": "use half precision on a GPU"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a checkpoint, several with : between them, a folder from `wumbr import`, or a folder "
        "with checkpoints, dict.*.txt and a SentencePiece model or BPE codes",
    )
    add("file", nargs="?", default="-", metavar="FILE", help="raw text (default: standard input)")

    add = parser.add_argument_group(
        "model (needed only if these cannot be found from MODEL)"
    ).add_argument
    add("--data", metavar="DIR", help="the folder with the dictionaries")
    add("--subword-model", metavar="FILE", help="the SentencePiece model or the BPE codes")
    add(
        "-s",
        "--source-lang",
        metavar="CODE",
        help="the source language, as in dict.CODE.txt, or in a multilingual model's own codes",
    )
    add("-t", "--target-lang", metavar="CODE", help="the target language")

    add = parser.add_argument_group("output").add_argument
    add(
        "--print-confidence",
        action="store_true",
        help="print each line's id, confidence and output, with tabs between them",
    )
    add("--nbest", type=count, default=1, metavar="K", help="print the K best distinct candidates")
    add("--output", metavar="FILE", help="also write a pool file; .gz is compressed")
    add(
        "--resume",
        action="store_true",
        help="save finished lines beside --output, and continue from those of an interrupted run",
    )
    add(
        "--keep-skipped",
        action="store_true",
        help="if a line is too long to translate, print an empty line instead of stopping",
    )

    add = parser.add_argument_group(
        "search and decision", "An imported model's own generation settings replace these defaults."
    ).add_argument
    add(
        "--beam",
        type=count,
        metavar="N",
        help="the number of hypotheses of each search (default: set by the decision rule; 20 under "
        "plain MBR)",
    )
    add(
        "--sampling",
        action="store_true",
        help="sample instead of beam search, and decide by plain MBR",
    )
    for flag in _decoding_flags():
        name, text = flag.name.removeprefix("mbr_"), flag.metadata["help"]
        kind = next(iter(get_args(flag.type)), flag.type)  # without its `Optional`
        if kind is bool:
            add(spelled(name), action="store_true", help=text)
        elif isinstance(kind, EnumMeta):
            add(spelled(name), choices=list(kind.__members__), help=text)
        else:
            add(
                spelled(name),
                metavar=OPTIONS[name].metavar if name in OPTIONS else "VALUE",
                help=text,
            )
    for name, text in FAIRSEQ_FLAGS.items():
        add(spelled(name), metavar="VALUE", help=text)
    for name, text in FAIRSEQ_SWITCHES.items():
        add(spelled(name), action="store_true", help=text)
    add(
        "--fairseq-flags",
        metavar="FLAGS",
        help='further flags of fairseq-interactive, as in --fairseq-flags="--unkpen 1"',
    )


def run(args: argparse.Namespace) -> None:
    for handler in logging.getLogger("fairseq_wumbr").handlers:
        handler.addFilter(_respell_record)
    try:
        translate_file(args, _translator_flags(args))
    except WumbrError as error:
        raise WumbrError(_respelled(str(error))) from None


def _respelled(message: str) -> str:
    """The decoder's messages say `--mbr-utility`, where this command has `--utility`."""
    return message.replace("--mbr-", "--")


def _respell_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _respelled(record.getMessage()), None
    return True


def _decoding_flags() -> list[Field[Any]]:
    """Our flags of fairseq's commands that this command has too, without their `mbr-`."""
    flags = [flag for flag in fields(MbrFlags) if "help" in flag.metadata]
    return [flag for flag in flags if flag.name not in unavailable_in("translator")]


def _translator_flags(args: argparse.Namespace) -> list[str]:
    names = [flag.name for flag in _decoding_flags()]
    words = []
    for name in (*names, *FAIRSEQ_FLAGS, *FAIRSEQ_SWITCHES, "source_lang", "target_lang"):
        value = getattr(args, name.removeprefix("mbr_"))
        if value is True:
            words.append(spelled(name))
        elif value not in (None, False):
            words.append(f"{spelled(name)}={value}")
    try:
        others = shlex.split(args.fairseq_flags or "")
    except ValueError as error:
        raise WumbrError(f"--fairseq-flags cannot be split into words: {error}") from None
    if any(word.startswith(("--remove-bpe", "--post-process")) for word in others):
        raise WumbrError(
            "--remove-bpe is for input that is split into subwords, and this command reads raw "
            "text; drop it from --fairseq-flags"
        )
    return words + others


# Translating the file, chunk by chunk

# Chunks double from the first size to the last. Small ones show the first lines soon, and large
# ones make batches of sentences that are equally long.
FIRST_CHUNK, LAST_CHUNK = 32, 512
# A model with more weights than this takes seconds for one line, so its first chunk is one line.
LARGE_MODEL = 100_000_000


@dataclass(frozen=True)
class Chunk:
    """The results for `size` input lines, whose `checksum` is kept with them in the resume file."""

    size: int
    checksum: int
    lines: list[str]
    records: list[str]


def translate_file(args: argparse.Namespace, flags: Sequence[str]) -> None:
    _check_flags(args)
    total = _count_lines(args.file)
    with ExitStack() as outputs:
        writer = args.output and outputs.enter_context(pool_writer(args.output))
        translator = Translator(
            args.model,
            args.data,
            beam=args.beam,
            sampling=args.sampling,
            subword_model=args.subword_model,
            flags=flags,
        )
        inputs = [args.file, *translator.files, args.rule, args.abstain]
        refuse_replacing_input(args.output, "--output", inputs)
        job, progress = _Job(args, translator, total), Progress()
        for chunk in job.chunks():
            print_lines(chunk.lines)
            for record in chunk.records:
                writer.write_line(record)
            progress.show(job.done, total)
    if job.resume_file is not None:
        job.resume_file.remove()
    print(f"{job.done:,} sentences in {progress.seconds:.1f} s", file=sys.stderr)


class _Job:
    def __init__(self, args: argparse.Namespace, translator: Translator, total: int | None):
        self._args, self._translator, self._total = args, translator, total
        style = "tsv" if args.print_confidence else "text"
        self._layout = Layout(style, args.nbest, signature=translator.signature)
        self._sources = read_lines(args.file, MAX_RECORD_CHARACTERS)
        self.done = 0
        self.resume_file = None
        if args.resume:
            self.resume_file = ResumeFile(f"{args.output}.resume", self._description())

    def chunks(self) -> Iterator[Chunk]:
        size = 1 if self._translator.model_size > LARGE_MODEL else FIRST_CHUNK
        while chunk := self._recalled() or self._translated(size):
            self.done += chunk.size
            yield chunk
            size = min(max(2 * size, FIRST_CHUNK // 4), LAST_CHUNK)
        if self.resume_file is not None:
            self.resume_file.check_complete()

    def _recalled(self) -> Chunk | None:
        file = self.resume_file
        if file is None or (entry := file.read_next()) is None:
            return None
        chunk = Chunk(**entry)
        sources = list(islice(self._sources, chunk.size))
        if len(sources) < chunk.size:
            raise WumbrError(
                f"{display_name(self._args.file)} ends after {self.done + len(sources)} lines, and "
                f"{file.path} has translations of more; give the whole input from its start, or "
                "delete that file to start again"
            )
        if _checksum(sources) != chunk.checksum:
            raise WumbrError(
                f"{file.path} is from a run on other input, in the {chunk.size} "
                f"lines from line {self.done + 1}; give that input, or delete it to start again"
            )
        if any(chunk.lines):
            file.check_output(f"{max(chunk.lines, key=len)}\n")
        # The total may have changed, if the user has split or removed a later line.
        updated = (json.loads(record) | {"total": self._total} for record in chunk.records)
        records = [json_line({k: v for k, v in each.items() if v is not None}) for each in updated]
        return replace(chunk, records=records)

    def _translated(self, size: int) -> Chunk | None:
        sources = self._next_sources(size)
        if not sources:
            return None
        translator, lines, records = self._translator, [], io.BytesIO()
        writer = PoolWriter(records, self._args.output)
        about: dict[str, Any] = {
            "signature": translator.signature,
            "total": self._total,
            "checkpoints": translator.checkpoints,
        }
        results = translator.translate(sources, return_errors=True, first_id=self.done)
        for id, result in enumerate(results, self.done):
            where = f"{display_name(self._args.file)}, line {id + 1}"
            if isinstance(result, WumbrError):
                self._skip(result, where)
                lines += self._layout.blank_lines(id)
                writer.write_skipped(id, **about)
                continue
            lines += self._layout.lines(result, result.abstained, where)
            if self._args.output:
                writer.write(result, abstained=result.abstained, **about)
        kept = records.getvalue().splitlines() if self._args.output else []
        chunk = Chunk(len(sources), _checksum(sources), lines, [each.decode() for each in kept])
        if self.resume_file is not None:
            self.resume_file.append(asdict(chunk))
        return chunk

    def _next_sources(self, size: int) -> list[str]:
        """Up to `size` lines. We do not wait for a pipe, whose writer may be waiting for us."""
        sources = []
        for source in self._sources:
            sources.append(source)
            if len(sources) == size or (self._total is None and not _has_more(self._args.file)):
                break
        if self.done == 0 and sources and all("\r" in source.strip() for source in sources):
            raise WumbrError(
                f"{display_name(self._args.file)}: lines end in a bare carriage return; save the "
                "file with \\n or \\r\\n"
            )
        return sources

    def _skip(self, error: WumbrError, where: str) -> None:
        message = f"{where} {error.why if isinstance(error, SourceError) else error}"
        if not self._args.keep_skipped:
            raise WumbrError(f"{message}, or give --keep-skipped for an empty line in its place")
        logger.warning("%s (its output is empty)", message)

    def _description(self) -> dict[str, str]:
        """What a resumed run must share with the first, named as error messages name it."""
        args, translator = self._args, self._translator
        threshold = args.abstain and _checksum(list(read_lines(args.abstain)))
        printed = args.nbest, args.print_confidence, args.word_confidence, args.features
        return {
            "the command": "wumbr translate",
            "the signature": translator.signature,
            "the model": " + ".join(each.fingerprint for each in translator.checkpoints),
            **describe_files(translator.files),
            "--source-lang, --target-lang": str((args.source_lang, args.target_lang)),
            "the checksum of --abstain": str(threshold),
            "--nbest, --print-confidence, --word-confidence, --features": str(printed),
            "--fp16, --fairseq-flags": str((args.fp16, args.fairseq_flags)),
        }


def _check_flags(args: argparse.Namespace) -> None:
    refuse_empty_values(args)
    check_count(args.nbest, f"--nbest {args.nbest}")
    if args.nbest > 1 and args.print_confidence:
        raise WumbrError("--print-confidence prints one output for each line; drop --nbest")
    for flag in ("resume", "word_confidence", "features"):
        if getattr(args, flag) and args.output is None:
            raise WumbrError(f"{spelled(flag)} needs a pool file; add --output")


def _count_lines(path: str) -> int | None:
    """None for a pipe. Reading a file through also finds its faults before any work is done."""
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        return None
    return sum(1 for _ in read_lines(path, MAX_RECORD_CHARACTERS))


def _has_more(pipe: str) -> bool:
    """Whether `pipe` can be read without waiting."""
    if pipe == "-":
        return bool(select.select([sys.stdin], [], [], 0)[0])
    descriptor = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return bool(select.select([descriptor], [], [], 0)[0])
    finally:
        os.close(descriptor)


def _checksum(lines: Sequence[str]) -> int:
    return zlib.crc32(json.dumps(lines).encode())
