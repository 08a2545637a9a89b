"""fairseq 0.12.2's shadow weights: eight copies in each encoder layer that training never updates.

That version rebuilds them from the real weights whenever it loads a state dict, and no other
version has them. So a state dict without them is the one form that loads everywhere.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch

T = TypeVar("T")

SHADOWS = tuple(
    f"{module}_{kind}"
    for module in ("in_proj", "out_proj", "fc1", "fc2")
    for kind in ("weight", "bias")
)


def shadow_names(names: Collection[str]) -> set[str]:
    """Those of `names` that are shadows. torch's own attention has a real `in_proj_weight`."""
    real = "self_attn.q_proj.weight"
    layers = [name.removesuffix(real) for name in names if name.endswith(real)]
    return {layer + shadow for layer in layers for shadow in SHADOWS}.intersection(names)


def drop_shadows(weights: Mapping[str, T]) -> dict[str, T]:
    shadows = shadow_names(weights)
    return {name: value for name, value in weights.items() if name not in shadows}


def freeze_shadows(model: Any) -> None:
    """Keep 0.12.2's shadow weights from the optimizer, and from DDP, which would wait for them."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in shadow_names(parameters):
        parameters[name].requires_grad_(False)


def remove_shadows(model: Any) -> None:
    """Delete them from a model that is only for decoding. They are as large as its encoder."""
    for name in shadow_names(dict(model.named_parameters())):
        layer, _, shadow = name.rpartition(".")
        delattr(model.get_submodule(layer), shadow)


def load_without_shadows(
    load: Callable[..., None], layer: Any, state_dict: dict[str, Any], prefix: str, *args: Any
) -> None:
    """Let an encoder layer without shadow weights load a checkpoint that has them.

    The other direction needs nothing: 0.12.2 computes them from the real weights as it loads.
    """
    if hasattr(layer, SHADOWS[0]):
        load(layer, state_dict, prefix, *args)
        return
    for shadow in SHADOWS:
        state_dict.pop(prefix + shadow, None)
    torch.nn.Module._load_from_state_dict(layer, state_dict, prefix, *args)
