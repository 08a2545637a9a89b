"""Reads a fairseq model's architecture off its modules, or says why our decoder cannot run it."""

import re
from typing import Any

import torch
from fairseq.models import transformer
from fairseq.modules import SinusoidalPositionalEmbedding, transformer_layer

from fairseq_wumbr.decoding.stack import Architecture, BlockShape
from fairseq_wumbr.posterior.shadow_weights import drop_shadows

# A subclass may change anything, so these are matched exactly.
KNOWN_TYPES = (
    transformer.TransformerModel,
    transformer.TransformerModelBase,
    transformer.TransformerEncoder,
    transformer.TransformerEncoderBase,
    transformer.TransformerDecoder,
    transformer.TransformerDecoderBase,
    transformer_layer.TransformerEncoderLayer,
    transformer_layer.TransformerEncoderLayerBase,
    transformer_layer.TransformerDecoderLayer,
    transformer_layer.TransformerDecoderLayerBase,
)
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
    """What the tuned decoder lacks to run `model`, if anything."""
    if type(model) not in KNOWN_TYPES:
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


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    parameters = drop_shadows(dict(model.named_parameters(remove_duplicate=False)))
    return {name: tuple(parameter.shape) for name, parameter in parameters.items()}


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
        activation=None if layer.activation_fn is torch.nn.functional.relu else layer.activation_fn,
        sinusoids=positions.weights.to(layer.fc1.weight).detach() if fixed else None,
    )
