"""Reads what `fairseq-generate` and `fairseq-interactive` print, with or without their messages."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import regex

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool, check_count, check_length
from fairseq_wumbr.core.scripts import UNSPACED
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import Record, skipped_record

# The lines of a sentence: S- has the source, H- and D- a hypothesis before and after detokenising,
# and P- the log-probability of each token.
_TAG = r"([SHDP])-([0-9]{1,18})(?:\t|$)"
_ENTRY = re.compile(_TAG)
# With 2>&1, a progress bar leaves its unfinished line in front of the next one.
_ENTRY_AFTER_BAR = re.compile(r"[\r\]]" + _TAG)
_UNUSED_ENTRY = re.compile(r"[A-Z]-\d+\t")

_MARK = re.compile(r"[SHD]-\d+\t|.{0,80} \| INFO \| fairseq")
# An H- or D- line that has gained a prefix, or has spaces for its tabs. Its score is never above 0.
_DAMAGED = re.compile(r"[HD]-(?<![\w-]..)[0-9]+(\t| +|\\t)(-[0-9]+\.|-?0\.0+\s)")
_TWO_WORDS = regex.compile(rf"[^\W{UNSPACED}]{{2}}[,.]? \w|\w [^\W{UNSPACED}]{{2}}")

MISSING_ID_ADVICE = (
    "finish the run, or join the logs of all its shards with `cat`; if it ran with "
    "--skip-invalid-size-inputs-valid-test, give --keep-skipped for an empty line in each gap"
)
# If a log does not say how many inputs were skipped, it may lack this many sentences, or as many as
# it has if that is more.
_MOST_UNANNOUNCED = 1000
_MOST_SKIPPED = 1_000_000

# If at least this many sentences all have the same number of hypotheses and the last has fewer, we
# take the log to be cut short.
_EVEN_SENTENCES = 5

# fairseq's own messages, which describe the run.
_OPENING = re.compile(r"fairseq_cli\.(generate|interactive) \| loading model")
_CLOSING = re.compile(r"fairseq_cli\.(generate \| Translated|interactive \| Total time)")
_TOTAL = re.compile(r"(?:.{0,200} \| fairseq\.tasks\.translation )?\| .* ([0-9]{1,18}) examples$")
_SKIPPED = re.compile(r"(?<![0-9,])([0-9][0-9,]{0,17}) samples (?:from \S+ )?have invalid sizes")
# The settings are a Namespace up to fairseq 0.10, and a dict since.
_SETTINGS_LINE = re.compile(r"^Namespace\(|fairseq_cli\.(generate|interactive) \| (Namespace\(|\{)")
_SETTING = re.compile(
    r"\b(sampling|sampling_topk|sampling_topp|temperature|lenpen)(?:=|': )([\w.-]+)"
)
# Up to 0.9, fairseq printed its messages after a bar, and its scores in base e.
_OLD_MESSAGE = re.compile(
    r"\| (\[\S+\] dictionary|loading model|loaded \d+ examples|Translated \d|Generate \S+ with "
    r"|Type the input|WARNING: \d+ samples|\S+ \S+ (\S+ )?\d+ examples$)"
)
_NEW_MESSAGE = re.compile(r" \| (INFO|WARNING) \| fairseq")


@dataclass
class _Run:
    """What fairseq's messages say about the run. The logs of several shards may be joined.

    `opened` and `closed` count the runs that started and finished. `base` is that of the logarithm
    in the scores: `2` or `e`.
    """

    signature: str = "input:fairseq"
    total: int | None = None
    opened: int = 0
    closed: int = 0
    base: str | None = None
    skipped: int = 0
    skipped_line: int = 0

    def read(self, line: str, number: int) -> None:
        self.opened += bool(_OPENING.search(line))
        self.closed += bool(_CLOSING.search(line))
        if _OLD_MESSAGE.match(line):
            self.base = "e"
        elif _NEW_MESSAGE.search(line):
            self.base = "2"
        if total := _TOTAL.match(line):
            self.total = int(total[1])
        if skipped := _SKIPPED.search(line):
            # Each shard counts those of the whole data set.
            self.skipped, self.skipped_line = int(skipped[1].replace(",", "")), number
        if _SETTINGS_LINE.search(line):
            found = dict(_SETTING.findall(line))
            if sampling := found.pop("sampling", None):
                found = {"search": "sampling" if sampling == "True" else "beam", **found}
            provenance = [
                f"{key}:{value}" for key, value in found.items() if not value.startswith("-1")
            ]
            self.signature = "|".join(["input:fairseq", *provenance])


@dataclass
class _Sentence:
    """The lines of one id. Scores are in the base that fairseq printed them in."""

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

    def pool(self, base: str | None) -> Pool:
        """Convert the scores to base e. If their `base` is not known, leave `logprob` out."""
        nats = 1.0 if base == "e" else math.log(2)
        scored = self.scored["D"] or self.scored["H"]
        if self._was_joined_twice():
            scored = self.scored["H"]
        logprobs = [logprob * nats for logprob in self.logprobs] if base else []
        hypotheses = [
            Hypothesis(text, 0, logprob, score * nats)
            for (score, text), logprob in zip_longest(scored, logprobs)
        ]
        return Pool(self.id, tuple(hypotheses), self.source)

    def _was_joined_twice(self) -> bool:
        """With both `--bpe` and `--remove-bpe`, D- lines lose their spaces, but H- lines do not."""
        pairs = list(zip(self.scored["H"], self.scored["D"], strict=False))
        if not all(printed == words.replace(" ", "") for (_, words), (_, printed) in pairs):
            return False
        return any(_TWO_WORDS.search(words) for (_, words), _ in pairs)


def recognises(lines: Sequence[str]) -> bool:
    """Whether the lines are a fairseq log. Damaged logs count, so that they get a helpful error."""
    likely = [line for line in lines if "-" in line or "fairseq" in line]
    if any(map(_MARK.match, likely)):
        return True
    damaged = [match for match in map(_DAMAGED.search, likely) if match]
    # Without the tab, ordinary text might have something like `D-1 -2.5`, but not in a tenth of its
    # lines.
    return any(each[1] == "\t" for each in damaged) or 10 * len(damaged) > max(len(lines), 10)


def parse_fairseq_log(lines: Iterable[str], file: str, options: ReadOptions) -> Iterator[Record]:
    """One record for each sentence, in the log's order, with the `D-` text if there is any."""
    tags: set[str] = set()  # the kinds of line that each hypothesis has
    sizes: set[int] = set()
    seen: set[int] = set()
    run, base = _Run(), options.log_base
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
        if run.skipped and not options.keep_skipped:
            raise WumbrError(
                f"{file}, line {run.skipped_line}: fairseq skipped {run.skipped:,} input(s), as "
                "--skip-invalid-size-inputs-valid-test allows; give --keep-skipped for an empty "
                "line in place of each, or decode again without that flag"
            )
        if options.keep_skipped:
            seen.add(sentence.id)
        # fairseq moved to base 2 before it added D- lines, so a log that has them is in base 2. One
        # without them may be from fairseq 0.9 or older, in base e.
        base = base or run.base or ("2" if "D" in tags else None)
        if options.log_base is None and run.base not in (None, base):
            raise WumbrError(
                f"{file}: the messages show only late that the scores are in base {run.base}; give "
                f"--log-base {run.base}"
            )
        pool, lacks_base = sentence.pool(base), base is None
        yield Record(pool, file, sentence.line, run.total, run.signature, lacks_log_base=lacks_base)
    if seen:
        for identifier in _skipped_ids(seen, run, file):
            yield skipped_record(identifier, file, run.skipped_line or sentence.line, run.total)


def _skipped_ids(seen: set[int], run: _Run, file: str) -> list[int]:
    """The ids missing from `seen`. fairseq's own message names only the first ten."""
    total = run.total or max(max(seen) + 1, len(seen) + run.skipped)
    missing = total - len(seen)
    if missing > (run.skipped or max(len(seen), _MOST_UNANNOUNCED)):
        raise WumbrError(
            f"{file}: {missing:,} of {total:,} sentences are missing, and fairseq says that it "
            f"skipped {run.skipped:,}; finish the run, or join all its shards' logs with `cat`"
        )
    if missing > max(len(seen), _MOST_SKIPPED):
        raise WumbrError(f"{file}: fairseq skipped nearly all of its inputs; decode again")
    return [identifier for identifier in range(total) if identifier not in seen]


def _sentences(lines: Iterable[str], file: str, run: _Run) -> Iterator[tuple[_Sentence, bool]]:
    """Each sentence, and whether it is the last. Other lines go to `run`."""
    sentence = None
    for number, line in enumerate(lines, 1):
        entry = _ENTRY.match(line)
        if entry is None and not _UNUSED_ENTRY.match(line):
            entry = _ENTRY_AFTER_BAR.search(line)
            run.read(line, number)
            if entry is None and (damaged := _DAMAGED.search(line)):
                raise _damage(damaged, f"{file}, line {number}")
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


def _damage(entry: re.Match[str], where: str) -> WumbrError:
    faults, advice = [], []
    if prefix := entry.string[: entry.start()]:
        faults.append(f"has the prefix {prefix[-60:]!r}")
        advice.append("remove the prefix from each line (srun adds one with --label, grep with -H)")
    if entry[1] != "\t":
        faults.append("has lost its tabs to spaces")
        advice.append("use the file that fairseq wrote, and not a copy from a terminal or a page")
    return WumbrError(
        f"{where}: this line of a fairseq log {' and '.join(faults)}; {', and '.join(advice)}"
    )
