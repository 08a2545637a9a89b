"""What `wumbr tune --metric` may name. Imports nothing heavy, so that `--help` is quick."""

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.catalogue import parse_utility

METRICS = ("bleu", "chrf", "chrf++", "comet", "ter", "wer", "cer")
DEFAULT_AIM = "bleu,chrf"

# The metrics to raise, each with its share. The shares add up to 1.
Aim = dict[str, float]


def parse_aim(text: str) -> Aim:
    """Read `chrf`, `bleu,chrf` or `bleu:2,chrf:1`."""
    names = [part.partition(":")[0].strip() for part in text.split(",")]
    terms = parse_utility(text, "--metric") if set(names) <= set(METRICS) else ()
    if not terms or not all(term.name in METRICS and term.weight > 0 for term in terms):
        raise WumbrError(
            f"--metric takes {', '.join(METRICS)}, or a mix with positive weights such as "
            f"bleu:2,chrf:1, not {text!r}"
        )
    return {term.name: term.weight / sum(each.weight for each in terms) for term in terms}
