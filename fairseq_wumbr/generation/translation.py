"""What `Translator` and the hub interface say about one source."""

from dataclasses import dataclass

from fairseq_wumbr.core.decision import Decision


@dataclass(frozen=True, slots=True)
class Translation(Decision):
    """`abstained` tells whether the threshold rejects it. As in a pool file, `output` stays."""

    abstained: bool = False
