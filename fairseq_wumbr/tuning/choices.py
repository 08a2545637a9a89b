"""What a dev set's pools decide about tuning: the default features, and the baselines."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from fairseq_wumbr.formats.combine import Sentence
from fairseq_wumbr.mbr.builtin_rule import BUILT_IN_RULE
from fairseq_wumbr.mbr.feature_names import is_computed
from fairseq_wumbr.mbr.features import stored_names
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.stored_decision import suits_built_in_rule
from fairseq_wumbr.tuning.ascent import Weights
from fairseq_wumbr.tuning.metric_names import Aim

logger = logging.getLogger(__name__)

TOP = "the top of the list"
MBR = "plain MBR"
BUILT_IN = BUILT_IN_RULE.origin


@dataclass(frozen=True)
class Baselines:
    """Each baseline as the rule that makes its choices. `for_length` names one of them."""

    weights: dict[str, Weights]
    for_length: str

    @classmethod
    def of(cls, sentences: Sequence[Sentence], settings: Settings) -> "Baselines":
        top = {"score": 1.0} if _top_has_best_score(sentences) else {"rank": -1.0}
        mbr = {term.name: term.weight for term in settings.terms}
        weights = {TOP: top, MBR: mbr}
        pools = [sentence.pool for sentence in sentences]
        if suits_built_in_rule(pools, sentences[0].provenance.get("search")):
            weights[BUILT_IN] = dict(BUILT_IN_RULE.weights)
        return cls(weights, TOP if _is_beam_list(sentences[0]) else MBR)


def default_features(sentences: Sequence[Sentence], settings: Settings, aim: Aim) -> list[str]:
    """The lexical features, and whatever every hypothesis brings along."""
    first = sentences[0]
    hypotheses = [each for sentence in sentences for each in sentence.pool.hypotheses]
    stored = stored_names(hypotheses)
    scores = [name for name in ("logprob", "score") if name in stored]
    others = [name for name in stored if not is_computed(name)]
    if partial := {name for each in hypotheses for name in each.features}.difference(stored):
        logger.warning(
            "left out, since some hypotheses lack a finite value: %s",
            ", ".join(sorted(partial)[:10]) + ", …" * (len(partial) > 10),
        )
    names = ["bleu", "chrf", *(term.name for term in settings.terms), *scores, "length", "repeats"]
    # On our decoder's pools these two add nothing to the rest; see docs/tune.md. Another tool's
    # score may hold more than its log-probability does.
    if "aggregation" in first.provenance and "logprob" in scores and "chrf" in aim:
        names = [name for name in names if name not in ("bleu", "score")]
    # The order of a list without scores is all that is known of the model's opinion.
    if not scores and first.provenance.get("search") != "sampling":
        names.append("rank")
    if len(first.records) > 1:
        names += [f"member{member}" for member in range(first.members)]
    return list(dict.fromkeys([*names, *others]))


def _is_beam_list(sentence: Sentence) -> bool:
    if len(sentence.records) > 1:
        return False
    assumed = "beam" if sentence.provenance.get("input") == "nbest" else None
    return sentence.provenance.get("search", assumed) == "beam"


def _top_has_best_score(sentences: Sequence[Sentence]) -> bool:
    """Otherwise the top is the first hypothesis. The scores of two files cannot be compared."""
    first = sentences[0]
    lists = [sentence.pool.hypotheses for sentence in sentences]
    if len(first.records) > 1 or not all("score" in stored_names(each) for each in lists):
        return False
    if first.members > 1 or first.provenance.get("search") == "sampling":
        return True
    return all((a.score or 0) >= (b.score or 0) for each in lists for a, b in pairwise(each))
