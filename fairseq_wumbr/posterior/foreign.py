"""Posteriors learned with the `ivon-opt` package, which keeps one flat Hessian for each group."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.gaussian import (
    Posterior,
    VarianceMisfitError,
    fp32_weights,
    log_sigma_from_hessian,
    tied_names,
)
from fairseq_wumbr.posterior.learned import LearnedState
from fairseq_wumbr.posterior.shadow_weights import shadow_names

# A state dict does not say which entries are parameters. These are the buffers of stock models.
BUFFERS = ("version", "_float_tensor", "running_mean", "running_var", "num_batches_tracked")


def posterior_from_ivon(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Posterior:
    """A copy of the posterior that an `ivon.IVON` optimizer has learned for `model`.

    Call it outside `sampled_params()`, while the model holds the mean.
    """
    if not is_ivon_opt_state({"param_groups": optimizer.param_groups}):
        raise WumbrError(f"{type(optimizer).__name__} is not an optimizer of the ivon-opt package")
    names = {parameter: name for name, parameter in model.named_parameters()}
    tied = tied_names(model)
    mean = fp32_weights({name: t.clone() for name, t in model.state_dict().items()}, tied)
    log_sigma = {}
    for group in optimizer.param_groups:
        if any(parameter not in names for parameter in group["params"]):
            raise WumbrError("the optimizer trains parameters that are not this model's")
        shapes = {names[parameter]: parameter for parameter in group["params"]}
        for name, hess in _split(group["hess"], shapes).items():
            if name in mean:
                ess, weight_decay = group["ess"], group["weight_decay"]
                log_sigma[name] = log_sigma_from_hessian(name, hess, ess, weight_decay)
    beta2 = max(group["beta2"] for group in optimizer.param_groups)
    # The package does not save its step count, so a restored optimizer reports 0.
    steps = getattr(optimizer, "current_step", 0)
    return Posterior(mean, log_sigma, tied, beta2**steps if steps else None)


def is_ivon_opt_state(optimizer: object) -> bool:
    groups = optimizer.get("param_groups") if isinstance(optimizer, dict) else None
    return isinstance(groups, list) and any(
        isinstance(group, dict) and {"hess", "ess"} <= group.keys() for group in groups
    )


def state_from_flat_layout(state: Mapping[str, Any]) -> LearnedState:
    """Match a checkpoint's flat Hessian to its weights, which are in the optimizer's order."""
    groups = state["last_optimizer_state"]["param_groups"]
    if len(groups) != 1:
        raise WumbrError(
            f"its optimizer has {len(groups)} parameter groups and does not say which weights are"
            " in which; load it in Python and call posterior_from_ivon(model, optimizer)"
        )
    group, model = groups[0], state["model"]
    shadows = shadow_names(model)
    names = [name for name in model if name.rpartition(".")[2] not in BUFFERS]
    tied = _find_ties([name for name in names if name not in shadows], model)
    # fairseq 0.12.2 hands its shadow weights to the optimizer, unless they were frozen.
    layouts = [
        {name: model[name] for name in names if name not in tied and name not in left_out}
        for left_out in (shadows, ())
    ]
    layout = next((each for each in layouts if _size(each) == group["hess"].numel()), layouts[0])
    hess = _split(group["hess"], layout)
    # Under --fp16 the optimizer sees a single flat tensor.
    if "params" in group and len(group["params"]) not in (1, len(layout)):
        raise _mismatch(f"{len(group['params'])} tensors", f"{len(layout)}")
    can_clip = {"momentum", "beta1", "clip_radius"} <= group.keys()
    momentum = _split(group["momentum"], layout) if can_clip else {}
    steps = int(state["optimizer_history"][-1]["num_updates"])
    return LearnedState(
        hess={name: hess[name] for name in layout if name not in shadows},
        momentum=momentum,
        tied=tied,
        group=group,
        steps=steps,
        initial_share=group["beta2"] ** steps if "beta2" in group else None,
    )


def _find_ties(names: Sequence[str], model: Mapping[str, Tensor]) -> dict[str, str]:
    """Saving from a GPU separates tied matrices, but two that were trained apart are not equal."""
    tied: dict[str, str] = {}
    distinct: list[str] = []
    for name in names:
        first = next((other for other in distinct if _same(model[name], model[other])), None)
        if first is None:
            distinct.append(name)
        else:
            tied[name] = first
    return tied


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.data_ptr() == b.data_ptr() or (a.dim() > 1 and a.equal(b)))


def _size(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors.values())


def _split(flat: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if flat.numel() != _size(like):
        raise _mismatch(f"{flat.numel():,} values", f"{_size(like):,}")
    parts = flat.reshape(-1).split([tensor.numel() for tensor in like.values()])
    return {name: part.view(like[name].shape) for name, part in zip(like, parts, strict=True)}


def _mismatch(saved: str, found: str) -> WumbrError:
    return VarianceMisfitError(
        f"its flat Hessian covers {saved} but the model has {found}, so the two cannot be matched;"
        " if weights were frozen, load it in Python and call posterior_from_ivon(model, optimizer)"
    )
