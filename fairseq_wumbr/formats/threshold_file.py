"""The file of a fitted abstention threshold. See docs/abstain.md."""

import json
from collections.abc import Mapping

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.threshold import SIGNS, Threshold
from fairseq_wumbr.formats.fitted_file import (
    checkpoints_json,
    is_number,
    parse_checkpoints,
    read_versioned,
)
from fairseq_wumbr.formats.lines import display_name

VERSION = 1


def load_threshold(path: StrPath) -> Threshold:
    name = display_name(path)
    advice = "make one with `wumbr abstain fit`"
    fields = read_versioned(path, "threshold", VERSION, advice)
    score, signature = fields.get("score"), fields.get("signature")
    if not (isinstance(score, str) and score in SIGNS):
        raise WumbrError(f'{name}: "score" must be one of {", ".join(SIGNS)}; {advice}')
    if not is_number(fields.get("threshold")):
        raise WumbrError(f'{name}: "threshold" must be a finite number; {advice}')
    if not isinstance(signature, str):
        raise WumbrError(f'{name}: "signature" must be a string; {advice}')
    return Threshold(score, float(fields["threshold"]), signature, parse_checkpoints(fields), name)


def threshold_json(threshold: Threshold, fit: Mapping[str, object]) -> str:
    """The file's text. `fit` tells a reader how the value was found; loading ignores it."""
    fields = {
        "version": VERSION,
        "score": threshold.score,
        "threshold": threshold.value,
        "signature": threshold.signature,
        **checkpoints_json(threshold.checkpoints),
        "fit": dict(fit),
    }
    return json.dumps(fields, indent=2, allow_nan=False) + "\n"
