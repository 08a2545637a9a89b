"""Several members' weights, stacked along a first axis, under fairseq's names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fairseq_wumbr.decoding.ops import Affine, Ops

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class BlockShape:
    """The hyperparameters of an encoder or a decoder.

    `activation` is None for ReLU, which is fused into the product before it. `sinusoids` is the
    table of fixed positions [P, D], if those are used.
    """

    layers: int
    heads: int
    width: int
    hidden: int
    pre_norm: bool
    epsilon: float
    embedding_scale: float
    activation: Callable[[Tensor], Tensor] | None
    sinusoids: Tensor | None = field(compare=False)


@dataclass(frozen=True)
class Architecture:
    """Members can be stacked if their architectures are equal. `shapes` is by parameter name."""

    encoder: BlockShape
    decoder: BlockShape
    shapes: Mapping[str, tuple[int, ...]]


class Stack:
    """The weights of `groups` groups of members. Members are read one at a time, to save memory."""

    def __init__(
        self,
        architecture: Architecture,
        members: Sequence[Callable[[], Weights]],
        groups: int,
        ops: Ops,
    ) -> None:
        self.architecture, self.members, self.groups = architecture, len(members), groups
        self._tensors: dict[str, Tensor] = {}
        for index, member in enumerate(members):
            for name, tensor in _arranged(member(), architecture, ops):
                if index == 0:
                    # Weights that were packed as integers stay so.
                    dtype = ops.work.dtype if tensor.is_floating_point() else tensor.dtype
                    self._tensors[name] = torch.empty(
                        len(members), *tensor.shape, device=ops.work.device, dtype=dtype
                    )
                self._tensors[name][index] = tensor
        modules = [name.removesuffix(".bias") for name in self._tensors if name.endswith(".bias")]
        self._layers = {
            module: Affine(self._tensors[f"{module}.weight"], self._tensors[f"{module}.bias"])
            for module in modules
        }

    def __contains__(self, module: str) -> bool:
        return f"{module}.weight" in self._tensors

    def __getitem__(self, module: str) -> Affine:
        return self._layers[module]

    def table(self, module: str) -> Tensor:
        """An embedding table [M, entries, D]."""
        return self._tensors[f"{module}.weight"]


def _arranged(
    weights: Weights, architecture: Architecture, ops: Ops
) -> Iterator[tuple[str, Tensor]]:
    """One member's tensors as the decoder reads them.

    Keys and values become one `kv_proj`, or with the queries one `qkv_proj`.
    """
    for name in architecture.shapes:
        module, _, kind = name.rpartition(".")
        joined = ops.on_grid and ".self_attn." in module
        if kind != "weight" or module.endswith("v_proj") or (joined and module.endswith("q_proj")):
            continue
        weight = weights[name]
        if module.endswith(("embed_tokens", "embed_positions")):
            yield name, weight
            continue
        bias = weights.get(f"{module}.bias", weight.new_zeros(len(weight)))
        if module.endswith("k_proj"):
            parts = "qkv" if joined else "kv"
            attention = module.removesuffix("k_proj")
            weight = torch.cat([weights[f"{attention}{part}_proj.weight"] for part in parts])
            bias = torch.cat([weights[f"{attention}{part}_proj.bias"] for part in parts])
            module = f"{attention}{parts}_proj"
        weight, bias = (weight[None], bias) if weight.ndim == 1 else ops.pack(weight, bias)
        yield f"{module}.weight", weight
        yield f"{module}.bias", bias[None]
