"""Picks the engine that runs the members: our tuned decoder, or fairseq's generator."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.decoding.tuned import Group, TunedEngine, best_ops
from fairseq_wumbr.generation.ensemble import Ensemble
from fairseq_wumbr.generation.search_plan import SearchPlan
from fairseq_wumbr.plugin.generation.architecture import describe, obstacle
from fairseq_wumbr.plugin.generation.flags import MbrTranslationConfig
from fairseq_wumbr.plugin.generation.stock import StockEngine
from fairseq_wumbr.posterior.checkpoint import read_checkpoint
from fairseq_wumbr.posterior.members import Member
from fairseq_wumbr.posterior.shadow_weights import drop_shadows


def why_stock(
    ensemble: Ensemble, models: Sequence[Any], plan: SearchPlan, cfg: MbrTranslationConfig
) -> str | None:
    """Why fairseq's generator has to run, if it has to. Refuses what that one cannot honour."""
    reason = _obstacle(ensemble, models, plan, cfg)
    if reason is None:
        return None
    largest = max(s.size for s in (plan.candidates, plan.references) if s)
    unsupported = {
        "--mbr-memory": cfg.mbr_memory is not None,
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
    ensemble: Ensemble, models: Sequence[Any], plan: SearchPlan, cfg: MbrTranslationConfig
) -> str | None:
    if cfg.mbr_decoder == "stock":
        return "--mbr-decoder is stock"
    if plan.stock_only:
        return f"{spelled(next(iter(plan.stock_only)))} is set"
    for path, model in zip(ensemble.paths, models, strict=True):
        if reason := obstacle(model):
            return f"{reason} ({path})"
        # Draws keep the names in the file, which fairseq changes in old or pruned models.
        if ensemble.draws and not _names_match(path, model):
            return f"fairseq renamed parameters while loading {path}"
    architectures = [describe(model) for model in models]
    for first, *others in ensemble.groups:
        if any(architectures[m.checkpoint] != architectures[first.checkpoint] for m in others):
            return "the members of one search differ in architecture"
    return None


def _names_match(path: str, model: Any) -> bool:
    return (
        drop_shadows(read_checkpoint(path)["model"]).keys()
        == drop_shadows(model.state_dict()).keys()
    )


def tuned_engine(ensemble: Ensemble, models: Sequence[Any]) -> TunedEngine:
    architectures, parameter = [describe(model) for model in models], next(models[0].parameters())
    groups = [
        Group(
            architectures[group[0].checkpoint],
            [models[m.checkpoint].state_dict if m.draw is None else m.weights for m in group],
        )
        for group in ensemble.groups
    ]
    return TunedEngine(groups, best_ops(parameter.device, parameter.dtype))


def stock_engine(
    ensemble: Ensemble,
    models: Sequence[Any],
    generation: Any,
    blank_model: Callable[[Any], tuple[Any, Any]],
    build_generator: Callable[[list[Any], Namespace], Any],
) -> StockEngine:
    """`blank_model(model)` gives a new model like it, and the configuration of both."""

    def model_of(member: Member) -> Any:
        loaded = models[member.checkpoint]
        if member.draw is None:
            return loaded
        # Not a copy: preparing for inference removed weight norm, and with it the draw's names.
        model, config = blank_model(loaded)
        model.load_state_dict(member.weights(), model_cfg=config)
        model.to(next(loaded.parameters()))
        model.prepare_for_inference_(Namespace(generation=generation))
        return model

    groups = [[partial(model_of, member) for member in group] for group in ensemble.groups]
    size = max(sum(parameter.nbytes for parameter in model.parameters()) for model in models)
    return StockEngine(groups, size if ensemble.draws else 1, build_generator, generation)
