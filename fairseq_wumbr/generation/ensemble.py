"""Splits the members into groups.

The three aggregations are one mechanism: probabilities are averaged inside a group, and
hypotheses are pooled across groups.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.mbr.settings import check_weights
from fairseq_wumbr.posterior.checkpoint import Reader, read_checkpoint
from fairseq_wumbr.posterior.members import Member, plan_members


@dataclass(frozen=True)
class Ensemble:
    """`across` weighs the groups and `within` the members of each; None weighs them equally."""

    paths: Sequence[str]
    groups: Sequence[Sequence[Member]]
    across: tuple[float, ...] | None
    within: tuple[float, ...] | None
    draws: int  # from each checkpoint; 0 for the means
    provenance: dict[str, object]  # for the signature
    layouts: Sequence[Mapping[str, Tensor]]  # each file's weights, with shapes but no values


def plan_ensemble(
    paths: Sequence[str],
    aggregation: str,
    *,
    samples: int | None,
    temperature: float | None,
    weights: Sequence[float] | None,
    seed: int,
    read: Reader = read_checkpoint,
) -> Ensemble:
    """`samples` and `temperature` are the posterior's. `weights` has one for each checkpoint."""
    members = plan_members(paths, samples, temperature, seed, read, aggregation == "hier")
    draws = 0 if members[0].draw is None else len(members) // len(paths)
    if aggregation == "hier" and not draws:
        raise WumbrError(
            "--mbr-aggregation hier averages each checkpoint's draws, but none are taken;"
            " add --posterior-samples, or use seq"
        )
    size = {"seq": 1, "hier": draws, "tok": len(members)}[aggregation]
    groups = [members[start : start + size] for start in range(0, len(members), size)]

    across = within = None
    if weights is not None:
        if len(weights) != len(paths):
            raise WumbrError(
                f"--mbr-member-weights has {len(weights)} weights for {len(paths)} checkpoints;"
                " give one for each"
            )
        check_weights(weights, "--mbr-member-weights")
        if aggregation != "tok":
            across = tuple(weights[group[0].checkpoint] for group in groups)
        elif len(set(weights)) > 1:
            within = tuple(weights[member.checkpoint] for member in members)

    temperature = 1.0 if temperature is None else temperature
    provenance = {
        "aggregation": aggregation,
        "checkpoints": len(paths),
        "draws": draws,
        "posterior-temperature": temperature if draws else None,
        "mixture": within and ",".join(f"{weight / sum(within):g}" for weight in within),
    }
    layouts = [
        {name: tensor.to("meta") for name, tensor in read(path)["model"].items()} for path in paths
    ]
    return Ensemble(paths, groups, across, within, draws, provenance, layouts)
