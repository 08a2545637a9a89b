"""Makes fairseq 0.12.2's shadow weights harmless, in that version and in the others."""

from functools import wraps
from typing import Any

from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

from fairseq_wumbr.posterior.shadow_weights import SHADOWS, shadow_names


def freeze_shadows(model: Any) -> None:
    """Keep 0.12.2's shadow weights from the optimizer, and from DDP, which would wait for them."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in shadow_names(parameters):
        parameters[name].requires_grad_(False)


def accept_shadow_keys() -> None:
    """Let a version without shadow weights load a checkpoint that has them.

    The other direction needs nothing: 0.12.2 computes them from the real weights as it loads.
    """
    stock = TransformerEncoderLayerBase._load_from_state_dict

    @wraps(stock)
    def load(layer: Any, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for shadow in SHADOWS:
            if not hasattr(layer, shadow):
                state_dict.pop(prefix + shadow, None)
        stock(layer, state_dict, prefix, *args)

    TransformerEncoderLayerBase._load_from_state_dict = load
