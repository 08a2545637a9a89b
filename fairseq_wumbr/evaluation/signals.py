"""What a pool file offers to rank its outputs by. For every signal, higher is more confident."""

from collections.abc import Sequence

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.signature import SIZES, differences
from fairseq_wumbr.core.threshold import SIGNS
from fairseq_wumbr.evaluation.metrics import Floats
from fairseq_wumbr.evaluation.systems import RecordSummary, SystemOutput


def scored_records(system: SystemOutput) -> list[RecordSummary]:
    """The records of the sources that were translated, which must all have confidence scores."""
    advice = "write one with `wumbr rerank --output` or `fairseq-generate --mbr-output`"
    if system.records is None:
        raise WumbrError(f"{system.name} is not a pool file; {advice}")
    records = [each for each in system.records if not each.skipped]
    for each in records:
        if each.confidence is None:
            raise WumbrError(f'{each.where}: a pool with "confidence" is needed; {advice}')
    return records


def mixed_settings(records: Sequence[RecordSummary], ragged: bool = False) -> str | None:
    """Where the records stop sharing their settings. If `ragged`, their sizes may differ."""
    first = records[0]
    for each in records:
        changed = list(differences(first.signature or "", each.signature or ""))
        if ragged:
            changed = [key for key in changed if key not in SIZES]
        if each.checkpoints != first.checkpoints:
            changed.append("checkpoints")
        if changed:
            return (
                f"{each.where}: the settings ({', '.join(changed)}) differ from those in "
                f"{first.where}, so confidence scores are not comparable"
            )
    return None


def signals(records: Sequence[RecordSummary]) -> dict[str, Floats]:
    """The confidence scores and the baselines that every record has."""
    found: dict[str, Floats] = {}
    for name, sign in SIGNS.items():
        if name == "logprob":
            values = [each.logprob for each in records]
        else:
            values = [getattr(each.confidence, name) for each in records]
        if None not in values:
            found[name] = sign * np.array(values, dtype=float)
    # Characters, since a pool file has no tokens and some scripts have no spaces.
    lengths = np.array([len(each.output) for each in records], dtype=float)
    if "logprob" in found:
        found["logprob/char"] = found["logprob"] / (lengths + 1)
    found["length"] = -lengths
    return found
