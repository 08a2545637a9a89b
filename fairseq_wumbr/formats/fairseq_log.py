"""What `fairseq-generate` and `fairseq-interactive` print, with or without their log lines."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool, check_count, check_length
from fairseq_wumbr.formats.record import Record

_TAG = r"([SHDP])-([0-9]{1,18})(?:\t|$)"
_ENTRY = re.compile(_TAG)
# With 2>&1, a progress bar leaves its unfinished line in front of the next one.
_ENTRY_AFTER_BAR = re.compile(r"[\r\]]" + _TAG)
_UNUSED_ENTRY = re.compile(r"[A-Z]-\d+\t")

_OPENING = re.compile(r"fairseq_cli\.(generate|interactive) \| loading model")
_CLOSING = re.compile(r"fairseq_cli\.(generate \| Translated|interactive \| Total time)")
_TOTAL = re.compile(r".{0,200} \| fairseq\.tasks\.translation \| .* ([0-9]{1,18}) examples$")
# The settings are a Namespace up to fairseq 0.10, and a dict since.
_SETTINGS_LINE = re.compile(r"fairseq_cli\.(generate|interactive) \| (Namespace\(|\{)")
_SETTING = re.compile(
    r"\b(sampling|sampling_topk|sampling_topp|temperature|lenpen)(?:=|': )([\w.-]+)"
)

# After this many sentences of one size, a smaller last one is taken for a cut, not for chance.
_EVEN_SENTENCES = 5


@dataclass
class _Sentence:
    """The lines of one id. Scores are in base 2, as fairseq prints them."""

    id: int
    line: int
    source: str | None = None
    scored: dict[str, list[tuple[float, str]]] = field(default_factory=lambda: {"H": [], "D": []})
    logprobs: list[float] = field(default_factory=list)

    def add(self, tag: str, rest: str, where: str) -> None:
        try:
            if tag == "S":
                check_length(len(rest), where)
                self.source = rest
            elif tag == "P":
                # The H- score is divided by the length, so only the P- line gives the probability.
                self.logprobs.append(sum(map(float, rest.split())))
                check_count(len(self.logprobs), where)
            else:
                score, _, text = rest.partition("\t")
                check_length(len(text), where)
                self.scored[tag].append((float(score), text))
                check_count(len(self.scored[tag]), where)
        except ValueError:
            raise WumbrError(
                f"{where}: this {tag}- line has no readable score; the log is cut short or mixed "
                "with other output, so decode again"
            ) from None

    def counts(self) -> dict[str, int]:
        counts = {tag: len(lines) for tag, lines in self.scored.items()} | {"P": len(self.logprobs)}
        return {tag: count for tag, count in counts.items() if count}

    def pool(self) -> Pool:
        scored = self.scored["D"] or self.scored["H"]
        logprobs = [bits * math.log(2) for bits in self.logprobs]
        hypotheses = [
            Hypothesis(text, 0, logprob, score * math.log(2))
            for (score, text), logprob in zip_longest(scored, logprobs)
        ]
        return Pool(self.id, tuple(hypotheses), self.source)


@dataclass
class _Run:
    """What fairseq's own messages say. Several shards' logs may follow one another."""

    signature: str = "input:fairseq"
    total: int | None = None
    opened: int = 0
    closed: int = 0

    def read(self, line: str) -> None:
        self.opened += bool(_OPENING.search(line))
        self.closed += bool(_CLOSING.search(line))
        if total := _TOTAL.match(line):
            self.total = int(total[1])
        if _SETTINGS_LINE.search(line):
            found = dict(_SETTING.findall(line))
            if sampling := found.pop("sampling", None):
                found = {"search": "sampling" if sampling == "True" else "beam", **found}
            provenance = [
                f"{key}:{value}" for key, value in found.items() if not value.startswith("-1")
            ]
            self.signature = "|".join(["input:fairseq", *provenance])


def parse_fairseq_log(lines: Iterable[str], file: str) -> Iterator[Record]:
    """One record for each sentence, in the log's order, with the `D-` text if there is any."""
    tags: set[str] = set()  # the kinds of line that each hypothesis has
    sizes: set[int] = set()
    run = _Run()
    for done, (sentence, is_last) in enumerate(_sentences(lines, file, run)):
        counts = sentence.counts()
        tags = tags or set(counts)
        size = max(counts.values(), default=0)
        whole = tags - {"P"} and counts == dict.fromkeys(tags, size)
        if is_last and not run.closed and done >= _EVEN_SENTENCES and len(sizes) == 1:
            whole = whole and size >= min(sizes)
        if not whole:
            raise WumbrError(
                f"{file}, line {sentence.line}: sentence {sentence.id} lacks some of its H-, D- "
                "or P- lines; the log is cut short, so decode again"
            )
        sizes.add(size)
        yield Record(sentence.pool(), file, sentence.line, run.total, run.signature)


def _sentences(lines: Iterable[str], file: str, run: _Run) -> Iterator[tuple[_Sentence, bool]]:
    """Each sentence, and whether it is the last. Other lines go to `run`."""
    sentence = None
    for number, line in enumerate(lines, 1):
        entry = _ENTRY.match(line)
        if entry is None and not _UNUSED_ENTRY.match(line):
            entry = _ENTRY_AFTER_BAR.search(line)
            run.read(line)
        if entry is None:
            continue
        tag, identifier = entry[1], int(entry[2])
        if sentence is None or identifier != sentence.id or tag == "S":
            if sentence is not None:
                yield sentence, False
            sentence = _Sentence(identifier, number)
        sentence.add(tag, line[entry.end() :], f"{file}, line {number}")
    if run.opened > run.closed:
        raise WumbrError(
            f"{file}, line {number}: the log is cut short, since fairseq started but never "
            "reported that it finished; decode again"
        )
    if sentence is not None:
        yield sentence, True
