"""Reads a fairseq model's architecture off its modules, or says why our decoder cannot run it."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from fairseq.models import BaseFairseqModel, transformer
from fairseq.modules import SinusoidalPositionalEmbedding, transformer_layer
from torch import Tensor

from fairseq_wumbr.decoding.stacked_weights import Architecture, BlockShape
from fairseq_wumbr.posterior.shadow_weights import drop_shadows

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
# Of the model around them, fairseq's generator calls only these. So BART is a plain Transformer.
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


def obstacle(model: Any) -> str | None:
    """What the fast decoder lacks to run `model`, if anything."""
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
    return Architecture(_side(model.encoder), _side(model.decoder), _shapes(model))


def own_weights(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of a state dict, the entries of the encoder and decoder in use, under their plain names.

    A multilingual checkpoint has those of each language pair, and BART's may have classifiers.
    """
    found, modules = {}, dict(model.named_modules(remove_duplicate=False))
    for side in ("encoder", "decoder"):
        path = next(name for name, module in modules.items() if module is getattr(model, side))
        for name, tensor in weights.items():
            if name.startswith(f"{path}."):
                found[side + name.removeprefix(path)] = tensor
    return drop_shadows(found)


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    parameters = own_weights(model, dict(model.named_parameters(remove_duplicate=False)))
    return {name: tuple(parameter.shape) for name, parameter in parameters.items()}


def _activation(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor] | None:
    if function is torch.nn.functional.relu:
        return None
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
