"""Builds a model that is about to be loaded from a checkpoint, quickly and with one copy of it.

fairseq fills a new model with random numbers, adds copies of its encoder's weights, and then copies
the checkpoint over all of that. For a large model this takes half a minute, and three times the
memory of its weights. Ours leaves the weights in the file until it is known which decoder will run.
Then either `hand_over` or `copy_mapped_weights` is called.
"""

import inspect
import math
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fairseq.models import ARCH_MODEL_REGISTRY, MODEL_REGISTRY
from fairseq.models.bart import BARTModel
from fairseq.models.transformer import TransformerModel, TransformerModelBase
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fairseq_wumbr.core.errors import WumbrError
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
    if not (from_checkpoint and kind in FULLY_SAVED and _is_known(task.build_model)):
        return task.build_model(config, **arguments)

    with _WithoutRandomWeights():
        model = task.build_model(config, **arguments)
    if _is_known(task.inference_step):  # or else the task may run the model itself
        model.wumbr_mapped = {}  # by address, the file's tensors that parameters still are
    remove_shadows(model)
    model.register_load_state_dict_pre_hook(_take_mapped_weights)
    return model


def _is_known(method: Callable[..., Any]) -> bool:
    return method.__module__.startswith(("fairseq.", "fairseq_wumbr."))


def is_ours(model: Any) -> bool:
    """Whether `build_model` made it for a decoder alone, so that nothing else needs its weights."""
    return hasattr(model, "wumbr_mapped")


def hand_over(model: Any, parameters: Mapping[str, Tensor]) -> UserDict[str, Tensor]:
    """Take the weights out of one of our models, and return those of `parameters`.

    The model keeps its shapes, which fairseq still asks for.
    """
    weights = _Weights({name: each.data for name, each in parameters.items()})
    weights.mapped, model.wumbr_mapped = _mapped_weights(model), None
    for parameter in model.parameters():
        parameter.data = parameter.new_full((), math.nan).expand_as(parameter)
    return weights


def copy_mapped_weights(model: Any) -> None:
    """Make one of our models fit to run by itself, whatever then happens to its file."""
    mapped, model.wumbr_mapped = _mapped_weights(model), {}
    for parameter in model.parameters():
        parameter.data = _in_memory(parameter.data, mapped)


def _mapped_weights(model: Any) -> dict[int, Tensor]:
    if model.wumbr_mapped is None:
        raise WumbrError("this model has given its weights to a generator; load it again")
    return dict(model.wumbr_mapped)


def _in_memory(weight: Tensor, mapped: Mapping[int, Tensor]) -> Tensor:
    is_in_file = weight.is_cpu and weight.data_ptr() in mapped
    return copy_from_file(weight, weight.dtype) if is_in_file else weight


class _Weights(UserDict[str, Tensor]):
    """A weight is copied from the file only when it is asked for."""

    mapped: Mapping[int, Tensor]

    def __getitem__(self, name: str) -> Tensor:
        return _in_memory(self.data[name], self.mapped)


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
    """Take each weight that `state` maps from a file once, and leave torch nothing to copy."""
    names: dict[Tensor, list[str]] = {}  # a tied parameter has several
    for name, parameter in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    for parameter, own_names in names.items():
        stored = [state.get(name) for name in own_names]
        if any(each is None or each.shape != parameter.shape for each in stored):
            continue  # torch says what is wrong
        last = state[own_names[-1]]  # which torch would copy last
        if not is_mapped(last):
            continue
        if is_ours(model) and last.dtype == parameter.dtype:
            parameter.data = model.wumbr_mapped[last.data_ptr()] = last
        else:
            parameter.data = copy_from_file(last, parameter.dtype)
        state.update(dict.fromkeys(own_names, parameter.data))
