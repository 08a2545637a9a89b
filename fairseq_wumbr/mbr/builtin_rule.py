"""The rule that decides where no utility or rule is named, and the search that it asks for.

A beam proposes the candidates, and samples are the references. The winner has the highest

    scaled_score + 0.2 × expected chrF − 1.5 × word_repeats

`scaled_score` is a log-probability of the whole sentence, and the other two are counted on the
text, so no weight depends on the vocabulary. None stands for the length of a corpus's references.
benchmarks/builtin_rule.py chose the numbers, and docs/tune.md has its method and results.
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

# With these, one model takes little longer than stock fairseq's beam of 5.
BEAM = 8
REFERENCES = 8
#: No token with a lower probability is sampled, unless it is the best one.
EPSILON = 0.02

#: These settings describe plain MBR, so giving one of them asks for it in place of this rule.
PLAIN_MBR_OPTIONS = ("utility", "estimator", "weighting", "tokenize", "approximate")


def references_per_search(searches: int) -> int:
    """Several searches pool their samples, so each needs fewer."""
    return REFERENCES if searches == 1 else REFERENCES // 2
