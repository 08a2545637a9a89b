"""Our one patch to fairseq's Trainer. It changes nothing unless the optimizer is IVON.

No registered extension point can do this job: an optimizer sees neither the model nor the forward
pass, and a task of our own would rule out every other task.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from fairseq.trainer import Trainer

from fairseq_wumbr.errors import exit_on_error
from fairseq_wumbr.plugin.training import draws, saving, shadows


def patch_trainer() -> None:
    stock_init = Trainer.__init__

    @wraps(stock_init)
    def init(trainer: Any, cfg: Any, task: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(trainer, cfg, task, *args, **kwargs)
        if getattr(trainer.cfg.optimizer, "_name", None) == "ivon":
            _attach(trainer)

    Trainer.__init__ = init


def _attach(trainer: Any) -> None:
    def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
        """On this instance alone, make `method` call `wrapper(trainer, stock method, ...)`."""
        stock = getattr(type(owner), method).__get__(owner)
        setattr(owner, method, exit_on_error()(partial(wrapper, trainer, stock)))

    shadows.freeze_shadows(trainer.get_model())
    wrap(trainer, "_build_optimizer", _build_optimizer)
    wrap(trainer, "zero_grad", draws.discard_draws)
    wrap(trainer.task, "train_step", draws.sampled_train_step)
    wrap(trainer, "state_dict", saving.state_with_posterior)


def _build_optimizer(trainer: Any, build: Callable[[], None]) -> None:
    build()
    draws.bind_optimizer(trainer)
