"""Builds the utility that settings name."""

from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities.custom import Custom, import_function
from fairseq_wumbr.utilities.lexical import Bleu, Chrf, ExactMatch
from fairseq_wumbr.utilities.mix import Mix
from fairseq_wumbr.utilities.names import Term
from fairseq_wumbr.utilities.protocol import Utility


def build_utility(settings: Settings, threads: int | None, device: str | None) -> Utility | None:
    """The utility, ready to use, or None when hypotheses are ranked by model score."""

    def build(term: Term) -> Utility:
        if term.name == "bleu":
            return Bleu(settings.tokenize, threads, settings.flag("tokenize"))
        if term.name in ("chrf", "chrf++"):
            return Chrf(words=term.name == "chrf++", threads=threads)
        if term.name == "exact":
            return ExactMatch()
        if term.name == "comet":
            # Imported here because it brings in torch.
            from fairseq_wumbr.utilities.comet import Comet

            return Comet(settings.comet_model, device)
        label = f"{settings.flag('utility')} {term.name}"
        return Custom(term.function or import_function(term.name, label), label)

    parts = [(term.weight, build(term)) for term in settings.terms]
    if not parts:
        return None
    return parts[0][1] if [weight for weight, _ in parts] == [1] else Mix(parts)
