"""Builds a model that is about to be loaded from a checkpoint, quickly and with one copy of it.

fairseq fills a new model with random numbers, adds copies of its encoder's weights, and then copies
the checkpoint over all of that. For a large model this takes half a minute, and three times the
memory of its weights.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fairseq.models import ARCH_MODEL_REGISTRY, MODEL_REGISTRY
from fairseq.models.bart import BARTModel
from fairseq.models.transformer import TransformerModel, TransformerModelBase
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fairseq_wumbr.plugin.loading import is_mapped
from fairseq_wumbr.posterior.mapped import copy_from_file
from fairseq_wumbr.posterior.shadow_weights import remove_shadows

# A checkpoint holds all that is random in these models. Another kind may keep random numbers that
# it does not save, so it is built as usual.
FULLY_SAVED = (TransformerModelBase, TransformerModel, BARTModel)


def build_model(task: Any, config: Any, from_checkpoint: bool) -> Any:
    """The task's model. If it is `from_checkpoint`, its weights are undefined until they load."""
    # As fairseq's loader does, this allows for older tasks that lack the last argument.
    arguments = {}
    if "from_checkpoint" in inspect.getfullargspec(task.build_model).args:
        arguments["from_checkpoint"] = from_checkpoint
    name = getattr(config, "_name", None) or getattr(config, "arch", None)
    kind = ARCH_MODEL_REGISTRY.get(name) or MODEL_REGISTRY.get(name)
    is_stock = task.build_model.__module__.startswith(("fairseq.", "fairseq_wumbr."))
    if not (from_checkpoint and kind in FULLY_SAVED and is_stock):
        return task.build_model(config, **arguments)

    with _WithoutRandomWeights():
        model = task.build_model(config, **arguments)
    model.wumbr_only_decodes = True
    remove_shadows(model)
    model.register_load_state_dict_pre_hook(_take_mapped_weights)
    return model


def is_ours(model: Any) -> bool:
    """Whether `build_model` made it in the quick way, so that it serves only for decoding."""
    return hasattr(model, "wumbr_only_decodes")


class _WithoutRandomWeights(TorchFunctionMode):
    """Skips the calls that fill a tensor with random numbers. Untouched memory costs nothing."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)


def _take_mapped_weights(model: Any, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Copy each weight that `state` maps from a file once, and leave torch nothing more to copy."""
    names: dict[Tensor, list[str]] = {}  # a tied parameter has several
    for name, parameter in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    for parameter, own_names in names.items():
        stored = [state.get(name) for name in own_names]
        if any(each is None or each.shape != parameter.shape for each in stored):
            continue  # torch says what is wrong
        last = state[own_names[-1]]  # which torch would copy last
        if is_mapped(last):
            parameter.data = copy_from_file(last, parameter.dtype)
            state.update(dict.fromkeys(own_names, parameter.data))
