"""Chooses and builds the engine that runs the members: our fast decoder, or fairseq's."""

import re
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from fairseq.models import BaseFairseqModel, transformer
from fairseq.modules import SinusoidalPositionalEmbedding, transformer_layer
from fairseq.modules.gelu import gelu
from fairseq.search import BeamSearch
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.decoding.cpu_products import check_precision
from fairseq_wumbr.decoding.fast_engine import FastEngine, Group, best_ops
from fairseq_wumbr.decoding.stacked_weights import TABLES, Architecture, BlockShape, Weights
from fairseq_wumbr.plugin.generation.generator import Ensemble
from fairseq_wumbr.plugin.generation.quick_start import copy_mapped_weights, hand_over, is_ours
from fairseq_wumbr.plugin.generation.search_plan import SearchPlan
from fairseq_wumbr.plugin.generation.stock_engine import Build, StockEngine
from fairseq_wumbr.posterior.members import Member
from fairseq_wumbr.posterior.shadow_weights import drop_shadows

#: From a checkpoint's place in the paths to a new model like its own, and that model's settings.
#: They must be as before any weights were loaded: loading erases `--encoder-layers-to-keep` and the
#: like, which are needed again to load a draw.
BlankModel = Callable[[int], tuple[Any, Any]]


def why_stock(
    ensemble: Ensemble,
    models: Sequence[Any],
    plan: SearchPlan,
    args: Namespace,
    task_reason: str | None,
) -> str | None:
    """Why fairseq's generator has to run, if it has to. Refuses flags that it cannot honour.

    `task_reason` is the result of `customisation`.
    """
    reason = _reason_for_stock(ensemble, models, plan, args) or task_reason
    if reason is None:
        return None
    largest = max(s.size for s in (plan.candidates, plan.references) if s)
    unsupported = {
        "--mbr-memory": args.mbr_memory is not None,
        "--mbr-precision": args.mbr_precision != "float32",
        "--mbr-member-weights under tok": ensemble.member_weights is not None,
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


def _reason_for_stock(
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


def customisation(generator: Any, generation: Any) -> str | None:
    """How the task's `generator` differs from the one that the flags describe, if it does."""
    if type(generator) is not SequenceGenerator:
        return f"the task searches with a {type(generator).__name__}"
    if has_own_search(generator):
        return f"the task searches with a {type(generator.search).__name__}"
    plain = {
        "beam_size": min(generation["beam"], generator.vocab_size - 1),
        "max_len_a": generation["max_len_a"],
        "max_len_b": generation["max_len_b"],
        "min_len": generation["min_len"],
        "normalize_scores": not generation["unnormalized"],
        "len_penalty": generation["lenpen"],
        "unk_penalty": generation["unkpen"],
        "temperature": generation["temperature"],
    }
    changed = [name for name, value in plain.items() if getattr(generator, name) != value]
    for name in ("token_indices_to_suppress", "lm_model"):
        if getattr(generator, name, None) is not None:
            changed.append(name)
    if generator.repeat_ngram_blocker is not None and not generation["no_repeat_ngram_size"]:
        changed.append("no_repeat_ngram_size")
    return f"the task sets its generator's {changed[0]}" if changed else None


def has_own_search(generator: Any) -> bool:
    return type(generator.search) is not BeamSearch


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

    # Any of the members may share a stack, so a table counts as tied only if all of them tie it.
    tied = dict(set.intersection(*(set(each.tied.items()) for each in architectures)))
    architectures = [replace(each, tied=tied) for each in architectures]

    def weights(member: Member) -> Weights:
        model = models[member.checkpoint]
        if member.draw is not None:
            return own_weights(model, member.weights())
        if is_ours(model):
            return hand_over(model, _parameters(model))
        return own_weights(model, model.state_dict())

    groups = [
        Group(architectures[group[0].checkpoint], [partial(weights, member) for member in group])
        for group in ensemble.groups
    ]
    check_precision(precision, parameter)
    ops = best_ops(parameter.device, parameter.dtype, precision)
    if ensemble.draws:  # they come from the posterior, which has the mean too
        for model in filter(is_ours, models):
            hand_over(model, {})
    return FastEngine(groups, ops, in_memory=not ensemble.draws)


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
        # A copy of `loaded` would not do: preparing it for inference removed weight norm, which
        # renames parameters.
        model, config = blank_model(member.checkpoint)
        model.load_state_dict(member.weights(), model_cfg=config)
        model.to(next(loaded.parameters()))
        model.prepare_for_inference_(Namespace(generation=Namespace(**generation)))
        return model

    for model in filter(is_ours, models):
        copy_mapped_weights(model)
    groups = [[partial(model_of, member) for member in group] for group in ensemble.groups]
    size = max(sum(parameter.nbytes for parameter in model.parameters()) for model in models)
    return StockEngine(groups, size if ensemble.draws else 0, build_generator, generation)


# Which models the fast decoder can run, and their architecture


# A subclass may change anything, so these are matched exactly.
KNOWN_TYPES = (
    transformer.TransformerEncoder,
    transformer.TransformerEncoderBase,
    transformer.TransformerDecoder,
    transformer.TransformerDecoderBase,
    transformer_layer.TransformerEncoderLayer,
    transformer_layer.TransformerEncoderLayerBase,
    transformer_layer.TransformerDecoderLayer,
    transformer_layer.TransformerDecoderLayerBase,
)
# Besides the encoder and decoder, fairseq's generator calls only these methods of a model. A model
# that does not override them, such as BART, therefore decodes like a plain Transformer.
KNOWN_METHODS = {
    name: [getattr(kind, name) for kind in (BaseFairseqModel, transformer.TransformerModelBase)]
    for name in ("get_normalized_probs", "get_normalized_probs_scriptable")
}
# Adaptive softmax, quantisation noise, NormFormer and the like all bring other parameters.
KNOWN_PARAMETERS = re.compile(
    r"""(en|de)coder\.(
        embed_tokens | embed_positions | layernorm_embedding | layer_norm
        | project_(in|out)_dim | output_projection
        | layers\.\d+\.(fc[12] | final_layer_norm)
        | layers\.\d+\.(self|encoder)_attn(_layer_norm | \.(q|k|v|out)_proj)
    )\.(weight|bias)""",
    re.VERBOSE,
)
# Entries of a state dict that are no weights, and that some versions of fairseq do not store.
BOOKKEEPING = (".version", "._float_tensor")


def obstacle(model: Any) -> str | None:
    """Why the fast decoder cannot run `model`, or None if it can."""
    plain = all(getattr(type(model), name) in known for name, known in KNOWN_METHODS.items())
    if not (plain and isinstance(model.encoder, transformer.TransformerEncoderBase)):
        return f"the model is a {type(model).__name__}"
    for side in (model.encoder, model.decoder):
        for part in (side, *side.layers):
            if type(part) not in KNOWN_TYPES:
                return f"the model has a {type(part).__name__}"
        if len(side.layers) == 0:
            return "the model has a side without layers"
    if model.decoder.cross_self_attention or model.decoder.layers[0].encoder_attn is None:
        return "the model has --cross-self-attention or --no-cross-attention"
    if any(getattr(module, "use_xformers", False) for module in model.modules()):
        return "the model uses xFormers attention"
    unknown = next((name for name in _shapes(model) if not KNOWN_PARAMETERS.fullmatch(name)), None)
    return unknown and f"the model has the parameter {unknown}"


def describe(model: Any) -> Architecture:
    """Read the architecture off the modules, which are surer than the configuration."""
    tables: dict[Tensor, str] = {}
    tied = {}
    for name, parameter in _parameters(model).items():
        if parameter in tables:
            tied[name] = tables[parameter]
        elif name.removesuffix(".weight").endswith(TABLES):
            tables[parameter] = name
    return Architecture(_side(model.encoder), _side(model.decoder), _shapes(model), tied)


def own_weights(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The `weights` of the encoder and decoder in use, named `encoder.…` and `decoder.…`.

    A multilingual checkpoint has those of each language pair, and BART's may have classifiers.
    """
    found, modules = {}, dict(model.named_modules(remove_duplicate=False))
    for side in ("encoder", "decoder"):
        path = next(name for name, module in modules.items() if module is getattr(model, side))
        for name, tensor in weights.items():
            if name.startswith(f"{path}.") and not name.endswith(BOOKKEEPING):
                found[side + name.removeprefix(path)] = tensor
    return drop_shadows(found)


def _parameters(model: Any) -> dict[str, Tensor]:
    return own_weights(model, dict(model.named_parameters(remove_duplicate=False)))


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in _parameters(model).items()}


def _activation(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor] | None:
    if function is torch.nn.functional.relu:
        return None
    if function is gelu:  # it only converts to float32 first, which torch's does by itself
        return torch.nn.functional.gelu
    # fairseq makes a new function for each `linear` layer, and no two of those are equal.
    if getattr(function, "__qualname__", "") == "get_activation_fn.<locals>.<lambda>":
        return _identity
    return function


def _identity(x: Tensor) -> Tensor:
    return x


def _side(side: Any) -> BlockShape:
    layer, positions = side.layers[0], side.embed_positions
    fixed = isinstance(positions, SinusoidalPositionalEmbedding)
    return BlockShape(
        layers=len(side.layers),
        heads=layer.self_attn.num_heads,
        width=layer.fc1.in_features,
        hidden=layer.fc1.out_features,
        pre_norm=layer.normalize_before,
        epsilon=layer.final_layer_norm.eps,
        embedding_scale=side.embed_scale,
        activation=_activation(layer.activation_fn),
        sinusoids=positions.weights.to(layer.fc1.weight).detach() if fixed else None,
    )
