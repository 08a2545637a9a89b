"""What the files of rules and thresholds share: one small JSON object with a version."""

import json
import sys
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.checkpoint_id import CheckpointId
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import display_name, read_lines

# Such a file has a few lines for each feature or member. This stops early at a corpus.
_MAX_LINES = 20_000


def read_versioned(path: StrPath, kind: str, newest: int, advice: str) -> dict[str, Any]:
    """The object in a `kind` file of a version up to `newest`. `advice` ends each message."""
    name = display_name(path)
    try:
        fields = json.loads("\n".join(islice(read_lines(path), _MAX_LINES)))
    except (RecursionError, ValueError) as error:
        where = f"{name}, line {getattr(error, 'lineno', 1)}"
        cause = "it is not valid JSON"
        raise WumbrError(f"{where}: not a {kind} file, since {cause}; {advice}") from None
    if not isinstance(fields, dict) or type(fields.get("version")) is not int:
        cause = 'it has no "version" that is a whole number'
        raise WumbrError(f"{name}: not a {kind} file, since {cause}; {advice}")
    if fields["version"] > newest:
        raise WumbrError(
            f"{name}: {kind} format version {fields['version']} is newer than version "
            f"{newest}, which this release reads; upgrade fairseq_wumbr"
        )
    return fields


def is_number(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return abs(value) <= sys.float_info.max


def checkpoints_json(checkpoints: Sequence[CheckpointId]) -> dict[str, object]:
    """The key to add to a file or a record; none if the checkpoints are unknown."""
    entries = [{"name": each.name, "fingerprint": each.fingerprint} for each in checkpoints]
    return {"checkpoints": entries} if entries else {}


def parse_checkpoints(fields: Mapping[str, Any]) -> tuple[CheckpointId, ...]:
    """Another tool's key of that name, in another shape, is ignored like any unknown key."""
    try:
        entries = fields.get("checkpoints", ())
        return tuple(CheckpointId(str(each["name"]), str(each["fingerprint"])) for each in entries)
    except (KeyError, TypeError):
        return ()
