"""Writes decisions as lines on standard output, as a parallel corpus, or as utility matrices."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from typing import TYPE_CHECKING

from fairseq_wumbr.core.atomic import StrPath, atomic_path
from fairseq_wumbr.core.decision import Decision
from fairseq_wumbr.core.errors import WumbrError, printable
from fairseq_wumbr.core.threshold import required_score, shown_score
from fairseq_wumbr.formats.lines import json_line, open_for_writing
from fairseq_wumbr.formats.nbest import format_entry, needs_escape

if TYPE_CHECKING:
    import numpy as np

logger = logging.getLogger(__name__)

STYLES = ("text", "tsv", "nbest", "pairs", "hypotheses")
# In these styles each line has its source's id or text, so the output may cover just one shard.
SELF_CONTAINED = ("tsv", "nbest", "pairs")


def print_lines(lines: Iterable[str], styled: bool = False) -> None:
    """Print lines as UTF-8 with `\\n`, whatever the locale.

    On a terminal, control characters are escaped, unless the lines are `styled` with our own
    colours.
    """
    if sys.stdout.isatty() and not styled:
        lines = (printable(line, keep="\t\n") for line in lines)
    try:
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        # Otherwise Python would try again at exit, and complain a second time.
        sys.stdout = sys.stderr
        raise WumbrError(f"cannot write to standard output: {error.strerror}") from None


class Layout:
    """Formats each decision as lines, in one of the styles of `wumbr rerank --print`.

    For `hypotheses`, `size` is their number for each source. For `tsv`, the `signature` helps to
    choose the confidence score.
    """

    def __init__(self, style: str, nbest: int, size: int = 1, signature: str = ""):
        self._style = style
        self._nbest = nbest
        self._size = size
        self._signature = signature
        #: The name of the score in a `tsv` line, from the first decision on.
        self.score: str | None = None
        self._warned: set[str] = set()

    def lines(self, decision: Decision, abstained: bool, where: str) -> list[str]:
        texts = [each.text for each in decision.pool.hypotheses]
        ranking = decision.ranking[: 1 if abstained else self._nbest]
        best = ["" if abstained else texts[index] for index in ranking]
        if self._style == "hypotheses":
            lines = self._fixed_size(texts, where)
        elif self._style == "pairs":
            lines = [] if abstained else _preference(decision, where)
        elif self._style == "tsv":
            self.score = self.score or shown_score(decision, self._signature)
            if "\t" in best[0] or "\r" in best[0]:
                self._warn(where, "an output holds a tab or a carriage return; printing a space")
            text = best[0].replace("\t", " ").replace("\r", " ")
            lines = [f"{decision.pool.id}\t{required_score(decision, self.score):.2f}\t{text}"]
        elif self._style == "nbest":
            if any(map(needs_escape, best)):
                self._warn(where, "a hypothesis holds ||| or a carriage return; escaping it")
            scores = decision.scores or decision.utilities
            lines = [
                format_entry(decision.pool.id, text, decision.utilities[index], scores[index])
                for text, index in zip(best, ranking, strict=True)
            ]
        else:
            if len(best) < self._nbest and not abstained:
                self._warn(
                    where, f"fewer than {self._nbest} distinct candidates; repeating the last"
                )
            lines = best + best[-1:] * (self._nbest - len(best))
        if any("\n" in line for line in lines):
            self._warn(where, "a hypothesis holds a line break; printing a space for it")
            lines = [line.replace("\r\n", " ").replace("\n", " ") for line in lines]
        return lines

    def blank_lines(self, id: int) -> list[str]:
        """The placeholder lines for a source that was skipped."""
        if self._style == "nbest":
            return [format_entry(id, "", 0, 0)]
        if self._style == "tsv":
            return [f"{id}\t\t"]
        if self._style == "pairs":
            return []
        return [""] * (self._size if self._style == "hypotheses" else self._nbest)

    def _fixed_size(self, texts: list[str], where: str) -> list[str]:
        if len(texts) > self._size:
            raise WumbrError(
                f"{where}: this pool has {len(texts)} hypotheses and the first had {self._size}; "
                "set their number with --samples"
            )
        if len(texts) < self._size:
            self._warn(where, f"fewer than {self._size} hypotheses; repeating them in turn")
        return list(islice(cycle(texts), self._size))

    def _warn(self, where: str, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s: %s, here and wherever else it happens", where, message)


def _preference(decision: Decision, where: str) -> list[str]:
    """The best and worst candidates as a TRL preference pair, or nothing if they tie."""
    prompt = required_source(decision, "--print pairs", where)
    scores, hypotheses = decision.scores or decision.utilities, decision.pool.hypotheses
    best, worst = decision.ranking[0], decision.ranking[-1]
    if scores[best] <= scores[worst] or not prompt.strip() or not decision.output.strip():
        return []
    pair = {"prompt": prompt, "chosen": decision.output, "rejected": hypotheses[worst].text}
    return [json_line(pair)]


def required_source(decision: Decision, flag: str, where: str) -> str:
    if decision.pool.source is None:
        raise WumbrError(f"{where}: {flag} needs the source text; give it with --source")
    return decision.pool.source


@contextmanager
def corpus_writer(sources: StrPath, outputs: StrPath) -> Iterator[Callable[[str, str], None]]:
    """Yield a function that adds a sentence pair to two aligned files, for `fairseq-preprocess`.

    A pair with an empty side teaches a model nothing, and is left out. The files get their names
    only if the block ends without an error.
    """
    with ExitStack() as stack:
        paths = [stack.enter_context(atomic_path(path)) for path in (sources, outputs)]
        files = [
            stack.enter_context(open_for_writing(temporary, name))
            for temporary, name in zip(paths, (sources, outputs), strict=True)
        ]

        def add(source: str, output: str) -> None:
            if source.strip() and output.strip():
                for file, text in zip(files, (source, output), strict=True):
                    # Any kind of line break would shift one side for some reader.
                    file.write(f"{' '.join(text.splitlines())}\n".encode())

        yield add


@contextmanager
def matrix_writer(path: StrPath) -> Iterator[Callable[[int, "np.ndarray"], None]]:
    """Yield a function that adds a sentence's utility matrix to a .npz file, under its id.

    `numpy.savez` would need all the matrices in memory. The file gets its name only if the block
    ends without an error.
    """
    # Imported here, so that `--help` and `wumbr merge` do not wait for them.
    from zipfile import ZipFile, ZipInfo

    import numpy as np

    with atomic_path(path) as temporary, ZipFile(temporary, "w") as archive:

        def add(id: int, matrix: np.ndarray) -> None:
            # A bare ZipInfo has no time in it, so the same run gives the same bytes.
            with archive.open(ZipInfo(f"{id}.npy"), "w") as stream:
                np.save(stream, matrix, allow_pickle=False)

        yield add
