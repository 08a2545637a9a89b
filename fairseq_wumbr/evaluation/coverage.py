"""Quality against coverage: how good the outputs are when only the most confident are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.signature import SIZES, differences
from fairseq_wumbr.core.threshold import SIGNS
from fairseq_wumbr.evaluation.metrics import Floats, Scores
from fairseq_wumbr.evaluation.systems import RecordSummary, SystemOutput

# What a pool file offers to rank its outputs by. For every signal, higher is more confident.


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


PERCENTS = range(1, 101)
SHUFFLES = 100


@dataclass(frozen=True)
class Curve:
    quality: Floats  # [100]: the corpus score of what is kept, at a coverage of 1%, 2%, ... 100%

    def at(self, percent: int) -> float:
        return float(self.quality[percent - 1])

    @property
    def area(self) -> float:
        return float(self.quality.mean())


def curves(signals: Mapping[str, Floats], scores: Scores) -> dict[str, Curve]:
    """One curve for each signal (higher is more confident), then `random` and `oracle`."""
    rng = np.random.default_rng(0)
    size = len(scores.sentences)
    # Test sets are often sorted, by document or by length, so position must not break ties.
    tie_break = rng.random(size)
    kept = np.array([-(-percent * size // 100) for percent in PERCENTS])

    def quality(signal: Floats) -> Floats:
        totals = scores.statistics[np.lexsort((tie_break, -signal))].cumsum(axis=0)
        return np.array([scores.from_sum(total) for total in totals[kept - 1]])

    result = {name: Curve(quality(signal)) for name, signal in signals.items()}
    result["random"] = Curve(np.mean([quality(rng.random(size)) for _ in range(SHUFFLES)], axis=0))
    result["oracle"] = Curve(quality(scores.sentences))
    return result


def auroc(inside: Floats, outside: Floats) -> float:
    """The chance that a value of `inside` is above one of `outside`; a tie counts half."""
    ordered = np.sort(outside)
    below = np.searchsorted(ordered, inside, "left") + np.searchsorted(ordered, inside, "right")
    return float(below.mean() / (2 * len(outside)))
