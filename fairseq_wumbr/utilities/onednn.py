"""Linear layers through oneDNN, which torch ships but does not use for them on x86 CPUs.

On AMD processors it is much faster than MKL, the usual library. Both compute in float32.
"""

import platform

import torch
from torch import Tensor, nn

# The operator that torch.compile emits for this job. It has no public name.
_AVAILABLE = platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, for inference on any device."""
    if _AVAILABLE and x.is_cpu and x.dtype == torch.float32:
        # A sliced weight would send it down a path that is hundreds of times slower.
        return torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def use_onednn(model: nn.Module) -> None:
    """Make every linear layer of `model` call `linear`."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
