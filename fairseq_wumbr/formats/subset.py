"""The first N hypotheses of each member, without favouring the likely ones."""

import random
from collections.abc import Mapping, Sequence

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, by_member


def first_samples(
    hypotheses: Sequence[Hypothesis],
    count: int,
    provenance: Mapping[str, str],
    seed: int,
    where: str,
) -> list[Hypothesis]:
    """At most `count` for each member. A smaller count gives a subset of a larger one.

    Only a pool that we decoded keeps the order of drawing. Imported samples, whose provenance has
    an `input`, usually come sorted by score, so they are shuffled. Beam lists keep their rank.
    """
    imported = "input" in provenance
    if imported and provenance.get("search") not in ("beam", "sampling"):
        raise WumbrError(
            f"{where}: the file does not say how it was decoded, which --samples must know; add "
            "--search beam to keep the order, or --search sampling to shuffle first"
        )
    kept = []
    for member, group in by_member(hypotheses).items():
        if imported and provenance["search"] == "sampling":
            random.Random(f"{seed}:{member}").shuffle(group)
        kept += group[:count]
    return kept
