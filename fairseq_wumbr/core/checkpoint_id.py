"""Which checkpoints made a pool, so that what was fitted on it can notice others."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class CheckpointId:
    """`fingerprint` comes from the weights, so a copy under another `name` is the same."""

    name: str = field(compare=False)
    fingerprint: str


class Fitted(Protocol):
    """A rule or a threshold."""

    @property
    def origin(self) -> str: ...

    @property
    def checkpoints(self) -> Sequence[CheckpointId]: ...


def warn_if_others(fitted: Fitted | None, current: Sequence[CheckpointId]) -> None:
    """Nothing is said where either side's checkpoints are unknown."""
    if fitted and fitted.checkpoints and current and set(fitted.checkpoints) != set(current):
        logger.warning(
            "%s was fitted with other checkpoints (%s, and now %s), so it may not suit these; "
            "fit it again on their dev set",
            fitted.origin,
            _listed(fitted.checkpoints),
            _listed(current),
        )


def _listed(checkpoints: Sequence[CheckpointId]) -> str:
    return " + ".join(f"{each.name} [{each.fingerprint}]" for each in checkpoints)
