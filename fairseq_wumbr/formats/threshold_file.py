"""The file of a fitted abstention threshold. See docs/abstain.md."""

import json
from collections.abc import Mapping
from itertools import islice

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.threshold import SIGNS, Threshold
from fairseq_wumbr.formats.lines import display_name, read_lines

VERSION = 1

# A threshold file has about 15 lines. This stops early at a corpus given by mistake.
_MAX_LINES = 1000


def load_threshold(path: StrPath) -> Threshold:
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
    return Threshold(score, float(value), signature, name)


def threshold_json(threshold: Threshold, fit: Mapping[str, object]) -> str:
    """The file's text. `fit` tells a reader how the value was found; loading ignores it."""
    fields = {
        "version": VERSION,
        "score": threshold.score,
        "threshold": threshold.value,
        "signature": threshold.signature,
        "fit": dict(fit),
    }
    return json.dumps(fields, indent=2, allow_nan=False) + "\n"
