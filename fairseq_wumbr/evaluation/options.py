"""How metrics are set up. Imports nothing heavy, so that `--help` is quick."""

from dataclasses import dataclass

from fairseq_wumbr.utilities.catalogue import DEFAULT_COMET_MODEL

# Each metric as flags and JSON spell it, and as tables do.
METRICS = {"bleu": "BLEU", "chrf": "chrF", "chrf++": "chrF++", "comet": "COMET", "labse": "LaBSE"}


@dataclass(frozen=True)
class MetricOptions:
    tokenize: str = "13a"
    lowercase: bool = False
    comet_model: str = DEFAULT_COMET_MODEL
    labse_model: str = "sentence-transformers/LaBSE"
    device: str | None = None
