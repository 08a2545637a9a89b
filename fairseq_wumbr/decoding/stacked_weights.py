"""Several members' weights, stacked along a first axis, under fairseq's names."""

import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fairseq_wumbr.core.huge_pages import empty_on_huge_pages
from fairseq_wumbr.decoding.ops import Affine, Ops

Weights = MutableMapping[str, Tensor]

# The modules in which the decoder looks up rows, and does not multiply.
TABLES = ("embed_tokens", "embed_positions")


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
    """Members can be stacked if their architectures are equal.

    `shapes` is by parameter name. `tied` maps each further name of an embedding table to its first,
    and must hold for all the members of a stack.
    """

    encoder: BlockShape
    decoder: BlockShape
    shapes: Mapping[str, tuple[int, ...]]
    tied: Mapping[str, str] = field(compare=False)

    def size(self, panel: int) -> int:
        """The number of stored weights, if each matrix is padded to a multiple of `panel` rows."""
        total = 0
        for name, (rows, *columns) in self.shapes.items():
            if name not in self.tied:
                padding = -rows % panel if columns else 0
                total += (rows + padding) * math.prod(columns)
        return total


class Stack:
    """The weights of `groups` groups of members. Members are read one at a time, to save memory.

    Each weight is removed from its member's `Weights` as it is stored. So it exists only once,
    unless the caller holds it elsewhere too.
    """

    def __init__(
        self,
        architecture: Architecture,
        members: Sequence[Callable[[], Weights]],
        groups: int,
        ops: Ops,
    ) -> None:
        self.architecture, self.members, self.groups = architecture, len(members), groups
        self._ops = ops
        self._tensors: dict[str, Tensor] = {}
        modules = _modules(architecture, joined=ops.on_grid)
        for index, member in enumerate(members):
            weights = member()
            for module, parts in modules.items():
                self._add(index, module, parts, weights)
            del weights  # before the next member's are made

        self._layers = {}
        for module in modules:
            if not module.endswith(TABLES):
                weight, bias = self._tensors[f"{module}.weight"], self._tensors[f"{module}.bias"]
                weight = weight[:, None] if weight.ndim == 2 else weight
                scales = self._tensors.get(f"{module}.scales")
                self._layers[module] = Affine(weight, bias[:, None], scales)

    def __contains__(self, module: str) -> bool:
        return f"{module}.weight" in self._tensors

    def __getitem__(self, module: str) -> Affine:
        return self._layers[module]

    def table(self, module: str) -> Tensor:
        """Positions [M, entries, D], or tokens as `Ops.look_up` reads them."""
        return self._tensors[f"{module}.weight"]

    def _add(self, index: int, module: str, parts: Sequence[str], weights: Weights) -> None:
        """Store member `index`'s `module`, which is its modules `parts` one after another."""
        name, is_table = f"{module}.weight", module.endswith(TABLES)
        table = self.architecture.tied.get(name)
        if table is None:
            self._add_weight(index, module, [weights.pop(f"{part}.weight") for part in parts])
        elif is_table or self._ops.prepares_tables:
            self._tensors[name] = self._tensors[table]
        else:  # the output layer is a rounded copy of its table
            self._add_weight(index, module, [self._tensors[table][index]])

        if not is_table:
            zeros = [torch.zeros(self.architecture.shapes[f"{part}.weight"][0]) for part in parts]
            biases = map(weights.pop, (f"{part}.bias" for part in parts), zeros)
            self._store(index, f"{module}.bias", list(biases))

    def _add_weight(self, index: int, module: str, parts: Sequence[Tensor]) -> None:
        is_product = parts[0].ndim == 2 and not module.endswith(TABLES)
        if is_product or (module.endswith("embed_tokens") and self._ops.prepares_tables):
            parts, scales = zip(*map(self._ops.prepared, parts), strict=True)
            if scales[0] is not None:
                self._store(index, f"{module}.scales", scales)
        self._store(index, f"{module}.weight", parts)

    def _store(self, index: int, name: str, parts: Sequence[Tensor]) -> None:
        work, first = self._ops.work, parts[0]
        dtype = work.dtype if first.is_floating_point() else first.dtype  # integers stay so
        if self.members == 1 and len(parts) == 1:
            self._tensors[name] = first.to(work.device, dtype).contiguous()[None]
            return
        sizes = [len(part) for part in parts]
        if index == 0:
            shape = self.members, sum(sizes), *first.shape[1:]
            if work.device.type == "cpu":
                self._tensors[name] = empty_on_huge_pages(shape, dtype)
            else:
                self._tensors[name] = torch.empty(shape, device=work.device, dtype=dtype)
        for part, place in zip(parts, self._tensors[name][index].split(sizes), strict=True):
            place.copy_(part)


def _modules(architecture: Architecture, joined: bool) -> dict[str, list[str]]:
    """The modules that the decoder reads, each with those of fairseq that it is made of.

    If `joined`, keys and values become one `kv_proj`, and in self-attention the queries join them
    in a `qkv_proj`.
    """
    modules = {}
    for name in architecture.shapes:
        module, _, kind = name.rpartition(".")
        if kind == "weight":
            modules[module] = [module]
    if joined:
        for attention in [name.removesuffix("k_proj") for name in modules if "k_proj" in name]:
            letters = "qkv" if attention.endswith(".self_attn.") else "kv"
            parts = [modules.pop(f"{attention}{letter}_proj")[0] for letter in letters]
            modules[f"{attention}{letters}_proj"] = parts
    return modules
