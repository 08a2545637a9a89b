"""`--optimizer ivon` and its flags."""

# fairseq reads these annotations at run time and knows only the `typing` spellings.
import argparse
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import wraps
from typing import Any, List  # noqa: UP035

import torch
from fairseq import options
from fairseq.dataclass import FairseqDataclass
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.optim import FairseqOptimizer, register_optimizer
from omegaconf import II

from fairseq_wumbr.plugin.training import auto_ess
from fairseq_wumbr.posterior.hyperparameters import Hyperparameters
from fairseq_wumbr.posterior.ivon import IVON


def _option(default: float, text: str) -> Any:
    return field(default=default, metadata={"help": f"{text} (default: {default:g})"})


@dataclass
class IVONConfig(FairseqDataclass):
    ess: Any = _option(  # noqa: RUF009
        Hyperparameters.ess,
        "effective sample size; a larger one means less noise. auto takes"
        f" {auto_ess.DEFAULT_RATIO:g} times the training set's target tokens, and auto:R takes R"
        " times",
    )
    hess_init: float = _option(Hyperparameters.hess_init, "the Hessian diagonal's initial value")
    beta1: float = _option(Hyperparameters.beta1, "decay of the gradient's running mean")
    beta2: float = _option(Hyperparameters.beta2, "decay of the Hessian's running mean")
    weight_decay: float = _option(
        Hyperparameters.weight_decay, "weight decay, and the prior's precision"
    )
    clip_radius: float = _option(
        Hyperparameters.clip_radius, "no weight moves by more than lr times this"
    )
    mc_samples: int = _option(1, "draws of the weights for each batch")
    allow_model_changes: bool = field(
        default=False,
        metadata={
            "help": "fine-tune although the dictionaries or the model's flags differ from the"
            " checkpoint's, which changes what its weights mean"
        },
    )
    lr: List[float] = II("optimization.lr")  # noqa: RUF009, UP006


@register_optimizer("ivon", dataclass=IVONConfig)
class FairseqIVON(FairseqOptimizer):
    """Holds no state of its own: under --amp, fairseq goes straight to the torch optimizer."""

    # fairseq's --amp unscales the gradients through the torch optimizer, then steps through this
    # object, which GradScaler takes for another optimizer and would unscale a second time. With
    # this mark it leaves the gradients alone and sets `found_inf` for us instead.
    _step_supports_amp_scaling = True

    def __init__(self, cfg: Any, params: Iterable[torch.Tensor]) -> None:
        super().__init__(cfg)
        self._optimizer = IVON(params, cfg.lr[0], auto_ess.hyperparameters(cfg))

    @property
    def optimizer_config(self) -> dict[str, float]:
        return {"lr": self.cfg.lr[0], **asdict(auto_ess.hyperparameters(self.cfg))}

    @property
    def supports_flat_params(self) -> bool:
        return True

    def step(self, closure: None = None, scale: float = 1.0, groups: None = None) -> None:
        if not getattr(self, "found_inf", False):
            super().step(closure, scale, groups)


def list_flags_in_help() -> None:
    """fairseq prints --help before it adds the chosen optimizer's flags.

    Ours go into the text only: as real flags they would change other optimizers' --weight-decay.
    """
    stock = options.add_optimization_args

    @wraps(stock)
    def add_optimization_args(parser: argparse.ArgumentParser) -> Any:
        def format_help() -> str:
            ours = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False)
            group = ours.add_argument_group("--optimizer ivon (fairseq_wumbr)")
            gen_parser_from_dataclass(group, IVONConfig())
            return f"{type(parser).format_help(parser)}\n{ours.format_help()}"

        vars(parser)["format_help"] = format_help
        return stock(parser)

    options.add_optimization_args = add_optimization_args
