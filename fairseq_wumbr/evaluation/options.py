"""How metrics are set up. Imports nothing heavy, so that `--help` is quick."""

from dataclasses import dataclass

from fairseq_wumbr.core.rule import GIVEN_SCORES
from fairseq_wumbr.core.scripts import Script
from fairseq_wumbr.utilities.catalogue import DEFAULT_COMET_MODEL, DEFAULT_EMBEDDING_MODEL

# Each metric as flags and JSON spell it, and as tables do. For an error rate, lower is better.
QUALITIES = {"bleu": "BLEU", "chrf": "chrF", "chrf++": "chrF++", "comet": "COMET", "labse": "LaBSE"}
ERROR_RATES = {"ter": "TER", "wer": "WER", "cer": "CER"}
METRICS = QUALITIES | ERROR_RATES
# `wumbr tune` maximises, so it shows an error rate as 100 less the rate.
AIM_TITLES = QUALITIES | {name: f"(100-{title})" for name, title in ERROR_RATES.items()}
AIM_TITLES[GIVEN_SCORES] = "score"


@dataclass(frozen=True)
class MetricOptions:
    """Without `tokenize`, `script` chooses the tokenizer. It defaults to the references' script."""

    tokenize: str | None = None
    lowercase: bool = False
    comet_model: str = DEFAULT_COMET_MODEL
    labse_model: str = DEFAULT_EMBEDDING_MODEL
    device: str | None = None
    script: Script | None = None
