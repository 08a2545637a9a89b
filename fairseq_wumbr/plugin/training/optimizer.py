"""`--optimizer ivon` and its flags."""

# fairseq reads these annotations at run time and knows only the `typing` spellings.
# ruff: noqa: RUF009, UP045
import argparse
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any, List, Optional  # noqa: UP035

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.optim import FairseqOptimizer, register_optimizer
from omegaconf import II

from fairseq_wumbr.plugin.training.settings import RATE_NOT_GIVEN
from fairseq_wumbr.posterior.hyperparameters import Hyperparameters
from fairseq_wumbr.posterior.ivon import IVON
from fairseq_wumbr.posterior.learned import CRITERION


def _flag(text: str, default: str) -> Any:
    """None stands for a flag that was not given. `settings.py` fills those in."""
    return field(default=None, metadata={"help": f"{text} (default: {default})"})


@dataclass
class IVONConfig(FairseqDataclass):
    ess: Any = _flag(
        "effective sample size; a larger one means less noise. auto:R is R times the training"
        " set's target tokens, and auto is auto:20",
        "200 times those tokens",
    )
    hess_init: Optional[float] = _flag(
        "initial value of the Hessian's diagonal", "from the model's size"
    )
    beta1: Optional[float] = _flag("decay of the gradient's running mean", "0.8")
    beta2: Optional[float] = _flag("decay of the Hessian's running mean", "from the run's length")
    weight_decay: Optional[float] = _flag(
        "weight decay, which is also the prior's precision; it is not on Adam's scale",
        "from the corpus and the model's width",
    )
    clip_radius: Optional[float] = _flag(
        "in one update, no weight moves by more than --lr times this",
        "from the model and the batch",
    )
    hessian_estimator: Optional[str] = _flag(
        "mirrored learns the Hessian from pairs of opposite draws; plain is the paper's estimator,"
        " which overestimates it when --ess is large",
        "mirrored",
    )
    mirror_interval: Optional[int] = _flag(
        "one update in so many runs its batches twice, as a mirrored pair",
        "16, less in a short run",
    )
    mc_samples: Optional[int] = _flag("draws of the weights for each batch", "1")
    allow_model_changes: bool = field(
        default=False,
        metadata={
            "help": "fine-tune although the dictionaries or the model's flags differ from the"
            " checkpoint's, which changes what its weights mean"
        },
    )
    lr: List[float] = II("optimization.lr")  # noqa: UP006


@register_optimizer("ivon", dataclass=IVONConfig)
class FairseqIVON(FairseqOptimizer):
    """Holds no state of its own: under --amp, fairseq goes straight to the torch optimizer."""

    # fairseq's --amp unscales the gradients through the torch optimizer, then steps through this
    # object, which GradScaler takes for another optimizer and would unscale a second time. With
    # this mark it leaves the gradients alone and sets `found_inf` for us instead.
    _step_supports_amp_scaling = True

    def __init__(self, cfg: Any, params: Iterable[torch.Tensor]) -> None:
        super().__init__(cfg)
        self._optimizer = IVON(params, cfg.lr[0], Hyperparameters.from_mapping(cfg))

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        super().add_args(parser)
        parser.set_defaults(lr=[RATE_NOT_GIVEN])

    @property
    def optimizer_config(self) -> dict[str, Any]:
        return {"lr": self.cfg.lr[0], **asdict(Hyperparameters.from_mapping(self.cfg))}

    @property
    def supports_flat_params(self) -> bool:
        return True

    def step(self, closure: None = None, scale: float = 1.0, groups: None = None) -> None:
        if not getattr(self, "found_inf", False):
            super().step(closure, scale, groups)


def build_and_bind(trainer: Any, build_optimizer: Callable[[], None]) -> None:
    """Give a new optimizer what fairseq keeps from it: the model's weights, names and ranks."""
    build_optimizer()
    named = chain(
        trainer.get_model().named_parameters(),
        ((CRITERION + name, p) for name, p in trainer.get_criterion().named_parameters()),
    )
    trainer.optimizer.optimizer.bind(
        {name: parameter for name, parameter in named if parameter.requires_grad},
        trainer.cfg.common.seed,
        trainer.data_parallel_process_group if trainer.data_parallel_world_size > 1 else None,
    )
    # fairseq resumes only under the same wrapper class, which --fp16 and --amp change. Our state is
    # the same under each.
    if trainer._optim_history:
        trainer._optim_history[-1]["optimizer_name"] = type(trainer.optimizer).__name__


def list_flags_in_help(add_args: Callable[..., Any], parser: argparse.ArgumentParser) -> Any:
    """Ours go into the text only: as real flags they would change Adam's --weight-decay."""

    def format_help() -> str:
        ours = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False)
        group = ours.add_argument_group("--optimizer ivon (fairseq_wumbr)")
        gen_parser_from_dataclass(group, IVONConfig())
        return f"{type(parser).format_help(parser)}\n{ours.format_help()}"

    vars(parser)["format_help"] = format_help
    return add_args(parser)
