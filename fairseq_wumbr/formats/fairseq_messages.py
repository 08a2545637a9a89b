"""What fairseq's own messages in a log say about the run."""

import re
from dataclasses import dataclass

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
class Run:
    """Several shards' logs may follow one another. `base` is that of the scores: `2` or `e`."""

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
