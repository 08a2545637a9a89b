"""The simple ways of choosing an output that a fitted rule has to beat."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from fairseq_wumbr.core.pool import MAX_HYPOTHESES
from fairseq_wumbr.formats.sentences import Sentence
from fairseq_wumbr.mbr.builtin_rule import BUILT_IN_RULE
from fairseq_wumbr.mbr.features import stored_names
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.stored_decision import suits_built_in_rule
from fairseq_wumbr.tuning.weights import Weights

# The baselines' names, as the report and the rule file show them.
TOP = "the top of the list"
MBR = "plain MBR"
BUILT_IN = BUILT_IN_RULE.origin


@dataclass(frozen=True)
class Baselines:
    #: For each baseline, the weights of a rule that makes the same choices.
    weights: dict[str, Weights]
    #: The baseline whose total output length the rule keeps.
    for_length: str
    #: With given scores for several systems, the baseline that always takes the best of them.
    best_member: str | None = None

    @classmethod
    def of(cls, sentences: Sequence[Sentence], settings: Settings) -> "Baselines":
        top = {"score": 1.0} if _top_is_highest_score(sentences) else {"rank": -1.0}
        mbr = {term.name: term.weight for term in settings.terms}
        weights = {TOP: top, MBR: mbr}
        pools = [sentence.pool for sentence in sentences]
        if suits_built_in_rule(pools, sentences[0].provenance.get("search")):
            weights[BUILT_IN] = dict(BUILT_IN_RULE.weights)
        return cls(weights, TOP if _is_beam_list(sentences[0]) else MBR)

    def with_best_member(self, member: int, name: str, has_lists: bool) -> "Baselines":
        """With that member's first hypothesis in the place of the top of the list."""
        title = f"the best single member, {name}"
        weights = {f"member{member}": 1.0}
        if has_lists:
            weights["rank"] = -1 / MAX_HYPOTHESES  # too small to outweigh the member
        others = {each: own for each, own in self.weights.items() if each != TOP}
        return Baselines({title: weights, **others}, for_length=title, best_member=title)


def _is_beam_list(sentence: Sentence) -> bool:
    if len(sentence.records) > 1:
        return False
    assumed = "beam" if sentence.provenance.get("input") == "nbest" else None
    return sentence.provenance.get("search", assumed) == "beam"


def _top_is_highest_score(sentences: Sequence[Sentence]) -> bool:
    """Whether "the top of the list" is the best model score, rather than the first hypothesis.

    The model scores of two files cannot be compared, and a list that is not sorted by its scores
    was ranked by something else.
    """
    first = sentences[0]
    lists = [sentence.pool.hypotheses for sentence in sentences]
    if len(first.records) > 1 or not all("score" in stored_names(each) for each in lists):
        return False
    if first.members > 1 or first.provenance.get("search") == "sampling":
        return True
    return all((a.score or 0) >= (b.score or 0) for each in lists for a, b in pairwise(each))
