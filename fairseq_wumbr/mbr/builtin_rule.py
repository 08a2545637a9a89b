"""The rule that decides when the user names no utility or rule, and the search that it needs.

A beam proposes the candidates, and samples are the references. The winner has the highest

    scaled_score + 0.2 × expected chrF − 1.5 × word_repeats

`scaled_score` is a log-probability of the whole sentence, and the other two are counted on the
text, so no weight depends on the vocabulary. The rule has no length feature, since a weight for one
would only suit the corpus that it was fitted on. The manual's page of measurements says how the
numbers were chosen.
"""

from fairseq_wumbr.core.rule import Predictor, Rule

#: What `--rule` calls it.
NAME = "builtin"

BUILT_IN_RULE = Rule(
    weights={"scaled_score": 1.0, "chrf": 0.2, "word_repeats": -1.5},
    predictor=Predictor(
        "chrf", 59.2, {"chrf": 0.405, "log_surprisal": -12.1, "word_repeats": -1.62}
    ),
    settings={"utility": "chrf"},
    signature="",
    origin="the built-in rule",
    built_in=True,
)

# The beam size and the number of samples. With these, decoding with one model takes little longer
# than stock fairseq's beam of 5.
BEAM = 8
REFERENCES = 8
#: For epsilon sampling: no token with a lower probability is drawn, unless it is the best one.
EPSILON = 0.02

#: These settings describe plain MBR, so giving one of them asks for it in place of this rule.
PLAIN_MBR_OPTIONS = ("utility", "estimator", "weighting", "tokenize", "approximate")


def references_per_search(searches: int) -> int:
    """Several searches pool their samples, so each needs fewer."""
    return REFERENCES if searches == 1 else REFERENCES // 2
