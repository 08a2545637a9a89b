"""Which checkpoints made a pool, so that what was fitted on it can notice others."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class CheckpointId:
    """`fingerprint` comes from the weights, so a copy under another `name` is the same."""

    name: str = field(compare=False)
    fingerprint: str
