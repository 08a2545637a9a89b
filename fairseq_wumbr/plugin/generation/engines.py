"""Picks the engine that runs the members: our fast decoder, or fairseq's generator."""

import inspect
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.decoding.fast_engine import Group, FastEngine, best_ops
from fairseq_wumbr.decoding.cpu_ops import check_precision
from fairseq_wumbr.decoding.stacked_weights import Weights
from fairseq_wumbr.generation.ensemble import Ensemble
from fairseq_wumbr.generation.search_plan import SearchPlan
from fairseq_wumbr.plugin.generation.architecture import describe, obstacle, own_weights
from fairseq_wumbr.plugin.generation.stock import StockEngine
from fairseq_wumbr.plugin.generation.task_generator import Build
from fairseq_wumbr.posterior.members import Member

# A checkpoint's place in the paths -> a new model like its own, and its configuration as it was
# before any weights were loaded: loading erases the layers to keep, which a draw needs again
BlankModel = Callable[[int], tuple[Any, Any]]


def why_stock(
    ensemble: Ensemble,
    models: Sequence[Any],
    plan: SearchPlan,
    args: Namespace,
    peculiarity: str | None,
) -> str | None:
    """Why fairseq's generator has to run, if it has to. Refuses what that one cannot honour.

    `peculiarity` is the task's own reason, if it has one.
    """
    reason = _obstacle(ensemble, models, plan, args) or peculiarity
    if reason is None:
        return None
    largest = max(s.size for s in (plan.candidates, plan.references) if s)
    unsupported = {
        "--mbr-memory": args.mbr_memory is not None,
        "--mbr-precision": args.mbr_precision != "float32",
        "--mbr-member-weights under tok": ensemble.within is not None,
        "more hypotheses than the dictionary has symbols": (
            largest >= plan.candidates.vocabulary.size
        ),
    }
    for option, used in unsupported.items():
        if used:
            raise WumbrError(
                f"fairseq's generator runs because {reason}, and it cannot honour {option};"
                " drop one of the two"
            )
    return reason


def _obstacle(
    ensemble: Ensemble, models: Sequence[Any], plan: SearchPlan, args: Namespace
) -> str | None:
    if args.mbr_decoder == "stock":
        return "--mbr-decoder is stock"
    if plan.stock_only:
        return f"{spelled(next(iter(plan.stock_only)))} is set"
    for path, layout, model in zip(ensemble.paths, ensemble.layouts, models, strict=True):
        if reason := obstacle(model):
            return f"{reason} ({path})"
        # Draws keep the names in the file, which fairseq changes in old or pruned models.
        if ensemble.draws and not _names_match(layout, model):
            return f"fairseq renamed parameters while loading {path}"
    architectures = [describe(model) for model in models]
    for first, *others in ensemble.groups:
        if any(architectures[m.checkpoint] != architectures[first.checkpoint] for m in others):
            return "the members of one search differ in architecture"
    return None


def _names_match(layout: Mapping[str, Any], model: Any) -> bool:
    stored, loaded = (
        {name: tensor.shape for name, tensor in own_weights(model, weights).items()}
        for weights in (layout, model.state_dict())
    )
    return stored == loaded


def fast_engine(
    ensemble: Ensemble, models: Sequence[Any], precision: str = "float32"
) -> FastEngine:
    architectures, parameter = [describe(model) for model in models], next(models[0].parameters())

    def weights(member: Member) -> Weights:
        model = models[member.checkpoint]
        return own_weights(model, model.state_dict() if member.draw is None else member.weights())

    groups = [
        Group(architectures[group[0].checkpoint], [partial(weights, member) for member in group])
        for group in ensemble.groups
    ]
    check_precision(precision, parameter)
    return FastEngine(groups, best_ops(parameter.device, parameter.dtype, precision))


def stock_engine(
    ensemble: Ensemble,
    models: Sequence[Any],
    generation: dict[str, Any],
    blank_model: BlankModel,
    build_generator: Build,
) -> StockEngine:
    def model_of(member: Member) -> Any:
        loaded = models[member.checkpoint]
        if member.draw is None:
            return loaded
        # Not a copy: preparing for inference removed weight norm, and with it the draw's names.
        model, config = blank_model(member.checkpoint)
        model.load_state_dict(member.weights(), model_cfg=config)
        model.to(next(loaded.parameters()))
        model.prepare_for_inference_(Namespace(generation=Namespace(**generation)))
        return model

    groups = [[partial(model_of, member) for member in group] for group in ensemble.groups]
    size = max(sum(parameter.nbytes for parameter in model.parameters()) for model in models)
    return StockEngine(groups, size if ensemble.draws else 1, build_generator, generation)


def build_model(task: Any, config: Any, from_checkpoint: bool) -> Any:
    """As fairseq's loader does, this allows for older tasks that lack the last argument."""
    if "from_checkpoint" in inspect.getfullargspec(task.build_model).args:
        return task.build_model(config, from_checkpoint=from_checkpoint)
    return task.build_model(config)
