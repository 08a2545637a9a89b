"""From the terms of a utility's name to the utility itself."""

from collections.abc import Sequence

from fairseq_wumbr.utilities.catalogue import UTILITIES, BuildOptions
from fairseq_wumbr.utilities.custom import Custom, import_function
from fairseq_wumbr.utilities.mix import Mix
from fairseq_wumbr.utilities.names import Term
from fairseq_wumbr.utilities.protocol import Utility


def build_utility(terms: Sequence[Term], options: BuildOptions, flag: str) -> Utility:
    """The weighted sum of one or more `terms`, which `flag` named."""
    parts = [(term.weight, _build_term(term, options, flag)) for term in terms]
    if len(parts) == 1 and terms[0].weight == 1:
        return parts[0][1]
    return Mix(parts)


def _build_term(term: Term, options: BuildOptions, flag: str) -> Utility:
    if term.name in UTILITIES:
        return UTILITIES[term.name].build(options)
    label = f"{flag} {term.name}"
    return Custom(term.function or import_function(term.name, label), label)
