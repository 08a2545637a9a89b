"""A fitted abstention threshold and its file. See docs/abstain.md."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from fairseq_wumbr.atomic import StrPath
from fairseq_wumbr.errors import WumbrError
from fairseq_wumbr.formats.lines import display_name, read_lines
from fairseq_wumbr.mbr.decision import Confidence
from fairseq_wumbr.mbr.signature import differences

VERSION = 1

# Each score of `Confidence`, and the sign that makes a higher value the safer one.
SIGNS = {"best": 1, "mean": 1, "disagreement": -1}

# A threshold file has about 15 lines. This stops early at a corpus given by mistake.
_MAX_LINES = 1000


@dataclass(frozen=True)
class Threshold:
    """Abstain when `score` is on the unsafe side of `value`: below, or above for `disagreement`.

    `signature` names the settings of the dev pool. `origin` is what messages call this threshold.
    """

    score: str
    value: float
    signature: str
    origin: str = field(default="the threshold", compare=False)

    @classmethod
    def load(cls, path: StrPath) -> "Threshold":
        name = display_name(path)
        advice = "make one with `wumbr abstain fit`"
        try:
            fields = json.loads("\n".join(islice(read_lines(path), _MAX_LINES)))
        except (RecursionError, ValueError) as error:
            where = f"{name}, line {getattr(error, 'lineno', 1)}"
            raise WumbrError(f"{where}: not a threshold file; {advice}") from None
        if not isinstance(fields, dict) or type(fields.get("version")) is not int:
            raise WumbrError(f'{name}: not a threshold file, since it has no "version"; {advice}')
        if fields["version"] > VERSION:
            raise WumbrError(
                f"{name}: threshold format version {fields['version']} is newer than version "
                f"{VERSION}, which this release reads; upgrade fairseq_wumbr"
            )
        score, value, signature = (fields.get(key) for key in ("score", "threshold", "signature"))
        if not (isinstance(score, str) and score in SIGNS):
            raise WumbrError(f'{name}: "score" must be one of {", ".join(SIGNS)}; {advice}')
        if isinstance(value, bool) or not (isinstance(value, int | float) and abs(value) < 1e308):
            raise WumbrError(f'{name}: "threshold" must be a finite number; {advice}')
        if not isinstance(signature, str):
            raise WumbrError(f'{name}: "signature" must be a string; {advice}')
        return cls(score, float(value), signature, name)

    def to_json(self, fit: Mapping[str, object]) -> str:
        """The file's text. `fit` tells a reader how the value was found; loading ignores it."""
        fields = {
            "version": VERSION,
            "score": self.score,
            "threshold": self.value,
            "signature": self.signature,
            "fit": dict(fit),
        }
        return json.dumps(fields, indent=2, allow_nan=False) + "\n"

    def check(self, signature: str) -> None:
        """Refuse a run whose confidence scores are not comparable with the dev pool's."""
        if changed := differences(self.signature, signature):
            details = "; ".join(
                f"{key} was {then or 'not set'} and is now {now or 'not set'}"
                for key, (then, now) in changed.items()
            )
            raise WumbrError(
                f"{self.origin} was fitted under other settings ({details}); use those settings, "
                "or run `wumbr abstain fit` on a dev pool made with these"
            )

    def rejects(self, confidence: Confidence) -> bool:
        value: float | None = getattr(confidence, self.score)
        if value is None:
            raise WumbrError(
                f"{self.origin} cuts the {self.score} score, which needs hypotheses from several "
                "members in every pool; fit it with another --score"
            )
        return SIGNS[self.score] * value < SIGNS[self.score] * self.value
