"""MBR over lists of strings."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.decision import Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.mbr.reranker import Reranker, check_choice
from fairseq_wumbr.mbr.settings import Settings

Member = Sequence[str | Hypothesis]


def rerank(
    *members: Member,
    source: str | None = None,
    references: Member | None = None,
    utility: str | Callable[..., Any] = "bleu",
    estimator: str = "pooled",
    weighting: str = "uniform",
    member_weights: Sequence[float] | None = None,
    tokenize: str | None = None,
    comet_model: str = Settings.comet_model,
    embedding_model: str = Settings.embedding_model,
    bertscore_model: str = Settings.bertscore_model,
    cometqe_model: str = Settings.cometqe_model,
    mbrs_config: str | None = None,
    neural_precision: str = Settings.neural_precision,
    rule: StrPath | None = None,
    word_confidence: bool = False,
    approximate: str = Settings.approximate,
    matrix: bool = False,
    features: Sequence[str] = (),
    clean: bool = True,
) -> Decision:
    """Choose among the translations of one sentence, given as one list for each member.

    Keep duplicates: they are votes. Model weighting needs `Hypothesis` objects with a `logprob`
    in place of strings. The options are those of `wumbr rerank`. `matrix` asks for
    `Decision.matrix`. Without `clean`, subword marks and a model's own tokens stay in the text.
    The utility is built on each call, so for a neural one or for many sentences use a `Reranker`.

    >>> rerank(["Thanks", "Thank you", "Thank you"]).output
    'Thank you'
    """
    settings = Settings(
        utility=utility,
        estimator=estimator,
        weighting=weighting,
        member_weights=member_weights,
        tokenize=tokenize,
        comet_model=comet_model,
        embedding_model=embedding_model,
        bertscore_model=bertscore_model,
        cometqe_model=cometqe_model,
        mbrs_config=mbrs_config,
        neural_precision=neural_precision,
        rule=rule,
        features=features,
        word_confidence=word_confidence,
        approximate=approximate,
        flag_prefix="",
    )
    hypotheses = [
        replace(hypothesis, member=number)
        for number, member in enumerate(members)
        for hypothesis in _hypotheses(member, f"member {number}")
    ]
    separate = None if references is None else _hypotheses(references, "references")
    count = max((each.member + 1 for each in separate or hypotheses), default=0)
    if member_weights is not None and len(member_weights) != count:
        raise WumbrError(f"member_weights needs one weight for each of {count} member(s)")
    pool = Pool(0, hypotheses, source, separate)
    check_choice(pool, settings, "rerank", "references or member_weights")
    return Reranker(settings, clean=clean).decide([pool], matrices=matrix)[0]


def _hypotheses(member: Member, name: str) -> list[Hypothesis]:
    # A string is a sequence too, and would pass as a list of letters.
    items = [] if isinstance(member, str) else list(member)
    if not items or not all(isinstance(item, str | Hypothesis) for item in items):
        raise WumbrError(
            f"{name} must be a list of one or more strings; pass several members as "
            "rerank(first, second), and call once for each sentence"
        )
    return [Hypothesis(item) if isinstance(item, str) else item for item in items]
