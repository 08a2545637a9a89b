"""The fast decoder, as an engine for the scheduler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.decoding.beam import beam_search
from fairseq_wumbr.decoding.cpu_attention import SlotTransformer, slot_bytes
from fairseq_wumbr.decoding.cpu_ops import CpuOps
from fairseq_wumbr.decoding.engine import Batch, LoadedGroups
from fairseq_wumbr.decoding.forced_scoring import score_targets
from fairseq_wumbr.decoding.ops import Ops, Workspace
from fairseq_wumbr.decoding.sampling import sample, sample_keys
from fairseq_wumbr.decoding.search import Search, SearchResult
from fairseq_wumbr.decoding.stacked_weights import Architecture, Stack, Weights
from fairseq_wumbr.decoding.torch_attention import GridTransformer, line_bytes
from fairseq_wumbr.decoding.torch_ops import TorchOps
from fairseq_wumbr.decoding.transformer import Transformer

# The entries of fairseq's `net_input` that the fast decoder knows.
INPUTS = {"src_tokens", "src_lengths", "prev_output_tokens"}
# On a CPU, a chunk's search is planned to take this much memory, plus a share of its weights'.
# That holds enough rows to pay for reading the weights at each step.
CHUNK_BYTES = 2e8
CHUNK_SHARE = 0.2


@dataclass(frozen=True)
class Group:
    """Members of one architecture. Each is a function that computes its weights."""

    architecture: Architecture
    members: Sequence[Callable[[], Weights]]


def best_ops(device: torch.device, dtype: torch.dtype, precision: str = "float32") -> Ops:
    """`precision` is that of the products, for float32 weights on a CPU."""
    work = Workspace(device, dtype)
    if device.type == "cpu" and dtype == torch.float32:
        return CpuOps(work, precision=precision)
    return TorchOps(work)


class FastEngine:
    """`in_memory` says that the members are checkpoints' own weights, which are loaded once."""

    def __init__(self, groups: Sequence[Group], ops: Ops, in_memory: bool = False) -> None:
        self._groups, self._ops = groups, ops
        self.groups, self.group_size = len(groups), len(groups[0].members)
        size = max(group.architecture.size(ops.panel) for group in groups)
        weight_bytes = size * self.group_size * ops.work.dtype.itemsize
        self.group_bytes = 0 if in_memory else weight_bytes
        self.chunk_bytes = CHUNK_BYTES + CHUNK_SHARE * weight_bytes
        alike = all(group.architecture == groups[0].architecture for group in groups)
        self.stacked_groups = max(1, ops.stacked_members // self.group_size) if alike else 1

    def chunk_tokens(self, max_tokens: int) -> int:
        if self._ops.work.device.type == "cuda":
            return self._ops.chunk_tokens  # the free memory decides
        # Less memory than stock fairseq takes for one model with a beam of 16.
        return min(16 * max_tokens, self._ops.chunk_tokens)

    def sentence_bytes(self, length: int, search: Search) -> int:
        itemsize = self._ops.work.dtype.itemsize
        estimate = line_bytes if self._ops.on_grid else slot_bytes
        line = max(estimate(g.architecture, itemsize, length, search) for g in self._groups)
        return line * self.group_size

    def load(self, groups: Sequence[int]) -> LoadedGroups:
        members = [member for group in groups for member in self._groups[group].members]
        stack = Stack(self._groups[groups[0]].architecture, members, len(groups), self._ops)
        numbers = torch.tensor(groups)
        return LoadedGroups(partial(self._search, stack, numbers), partial(self._score, stack))

    def reset(self, limit: float) -> None:
        self._ops.work.clear()
        self._ops.work.limit = limit

    def _search(
        self, stack: Stack, groups: torch.Tensor, batch: Batch, searches: Sequence[Search]
    ) -> list[list[list[SearchResult]]]:
        found, encoded = [], None
        for search in searches:
            model = self._model(stack, batch, search, encoded)
            if search.sampling:
                sentences = batch.random_keys.cpu()
                keys = sample_keys(search.seed, search.stream, groups, sentences, search.size)
                found.append(sample(model, search, keys))
            else:
                found.append(beam_search(model, search))
            encoded = model.encoded
            del model  # before the next search makes its tables
        return found

    def _score(self, stack: Stack, batch: Batch, search: Search) -> list[list[torch.Tensor]]:
        assert batch.targets is not None
        scores = score_targets(self._model(stack, batch, search), search, batch.targets.cpu())
        return [list(by_sentence) for by_sentence in scores]

    def _model(
        self, stack: Stack, batch: Batch, search: Search, encoded: torch.Tensor | None = None
    ) -> Transformer:
        if batch.sample and (unread := batch.sample["net_input"].keys() - INPUTS):
            raise WumbrError(
                f"the task gives the model {min(unread)}, which the fast decoder does not read;"
                " add --mbr-decoder stock"
            )
        # Positions count real tokens only, so columns that are all padding change nothing.
        source = batch.source.cpu()
        source = source[:, (source != search.vocabulary.pad).any(0)]
        prefix = None if batch.prefix is None else batch.prefix.cpu()
        kind = GridTransformer if self._ops.on_grid else SlotTransformer
        return kind(
            stack, self._ops, source, search, start=batch.start, prefix=prefix, encoded=encoded
        )
