"""Settles a run's hyperparameters: a flag that was given, else the saved value, else a default.

A resumed run is settled when its checkpoint is read. A new run is settled when its data has been
loaded, because the defaults depend on that. Either way the values go into `trainer.cfg`, and so
into every checkpoint.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fairseq_wumbr.core.errors import WumbrError, exit_on_error, spelled
from fairseq_wumbr.plugin.training import run_size
from fairseq_wumbr.plugin.training.run_size import OWN_RATES
from fairseq_wumbr.posterior import defaults
from fairseq_wumbr.posterior.diagnostics import warn_if_unlearned
from fairseq_wumbr.posterior.flag_checks import check_flags
from fairseq_wumbr.posterior.hyperparameters import NAMES, Hyperparameters, check_values

logger = logging.getLogger(__name__)

# The value of --lr when it is left out. hydra has no such hook, and gives fairseq's default.
RATE_NOT_GIVEN = -1.0
HYDRA_RATE_NOT_GIVEN = 0.25
AUTO_ESS_RATIO = 20.0
# fairseq builds an optimizer as it loads a model to fine-tune, before it has the data. That one
# gets these values, and is replaced before the first update.
PROVISIONAL: dict[str, Any] = {
    "ess": 1.0,
    "hess_init": 1.0,
    "beta1": 0.0,
    "beta2": 1.0,
    "weight_decay": 1.0,
    "clip_radius": 1.0,
    "hessian_estimator": "plain",
    "mirror_interval": 1,
    "lr": [defaults.RATE],
}


@dataclass
class Request:
    """What the command asked for. A trainer keeps it as `ivon_request`."""

    given: dict[str, Any]  # by the flags' names; `lr` is the list of rates, and `ess` a number
    ess_ratio: float | None  # from --ess auto
    is_fine_tuning: bool = False
    is_settled: bool = False


def read_request(cfg: Any) -> Request:
    """The optimizer's flags that the command gave. Refuses a value that is out of range."""
    flags = cfg.optimizer
    given = {name: flags[name] for name in (*NAMES, "mc_samples") if flags[name] is not None}
    ratio = auto_ratio(given["ess"]) if "ess" in given else None
    if ratio:
        del given["ess"]
    elif "ess" in given:
        given["ess"] = float(given["ess"])
    check_values(given)
    not_given = HYDRA_RATE_NOT_GIVEN if "job_logging_cfg" in cfg else RATE_NOT_GIVEN
    if list(cfg.optimization.lr) != [not_given]:
        given["lr"] = list(cfg.optimization.lr)
    elif cfg.lr_scheduler._name in OWN_RATES:
        scheduler = cfg.lr_scheduler._name
        raise WumbrError(
            f"--lr-scheduler {scheduler} needs --lr; give that and {OWN_RATES[scheduler]} on IVON's"
            f" scale, where a good peak is {defaults.RATE:g}"
        )
    return Request(given, ratio)


def auto_ratio(ess: object) -> float | None:
    """The ess for each unit that `auto` or `auto:RATIO` asks for. None for a plain number."""
    if ess == "auto":
        return AUTO_ESS_RATIO
    text = str(ess)
    try:
        number = float(text.removeprefix("auto:"))
    except ValueError:
        raise WumbrError(
            f"IVON needs --ess to be a number, auto, or auto:RATIO as in auto:200, not {text!r}"
        ) from None
    if not text.startswith("auto:"):
        return None
    if not 0 < number < math.inf:
        raise WumbrError(f"IVON needs the ratio in --ess {text} to be a positive number")
    return number


def start(trainer: Any) -> None:
    """Note what the command gave, before anything else is written to the configuration."""
    trainer.ivon_request = request = read_request(trainer.cfg)
    _store(trainer.cfg, PROVISIONAL | request.given)


def keep_saved(trainer: Any, state: Mapping[str, Any]) -> None:
    """Settle a run that resumes from the checkpoint `state`."""
    request = trainer.ivon_request
    saved = {
        **vars(Hyperparameters.from_mapping(state["last_optimizer_state"]["settings"])),
        "mc_samples": state["cfg"]["optimizer"]["mc_samples"],
        "lr": list(state["cfg"]["optimization"]["lr"]),
    }
    if request.ess_ratio:
        logger.info(
            "--ess auto: the resumed run keeps its %g; give a number to change that", saved["ess"]
        )
    # The Hessian is restored, so another initial value would mean nothing.
    given = {name: value for name, value in request.given.items() if name != "hess_init"}
    for name, value in given.items():
        if value != saved[name]:
            logger.info(
                "%s was %s and is now %s: the new value applies", spelled(name), saved[name], value
            )
    _store(trainer.cfg, saved | given)
    request.is_settled = True
    logger.info("IVON resumes with %s", _as_flags(saved | given))


@exit_on_error()
def settle_with_data(
    trainer: Any, get_train_iterator: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """fairseq calls `get_train_iterator` before every epoch. The first call settles a new run."""
    batches = get_train_iterator(*args, **kwargs)
    if not trainer.ivon_request.is_settled:
        _settle_new_run(trainer, batches)
    return batches


@exit_on_error()
def require_final(trainer: Any) -> None:
    """A program with a training loop of its own may never ask the trainer for batches."""
    if not trainer.ivon_request.is_settled:
        _settle_new_run(trainer, batches=None)


def _settle_new_run(trainer: Any, batches: Any) -> None:
    request, cfg = trainer.ivon_request, trainer.cfg
    given = dict(request.given)
    epoch = run_size.count_epoch(batches)
    if request.ess_ratio:
        count = run_size.exact_count(trainer, batches, epoch)
        given["ess"] = request.ess_ratio * count
        logger.info(
            "--ess auto is %.10g: %g times %s %s",
            *(given["ess"], request.ess_ratio, f"{count:,}", run_size.unit_name(trainer)),
        )
    run = run_size.describe_run(trainer, batches, epoch, given.get("ess"), request.is_fine_tuning)
    peak_rate = {"lr": max(given["lr"])} if "lr" in given else {}
    if cfg.lr_scheduler._name == "triangular":
        peak_rate = {"lr": cfg.lr_scheduler.max_lr}
    chosen = defaults.choose(run, given | peak_rate)
    check_flags(run, chosen, set(given), cfg.optimization.clip_norm)

    values = {**chosen, "lr": [chosen["lr"]], "mc_samples": 1, **given}
    _store(cfg, values)
    request.is_settled = True
    if trainer._optimizer is not None:
        trainer._build_optimizer()  # and the scheduler, both of which had provisional values

    left_out = {name: values[name] for name in chosen if name not in given}
    if left_out:
        logger.info("IVON chose %s, for %s", _as_flags(left_out), run.in_words())
    if cfg.optimization.max_update or cfg.optimization.max_epoch:
        warn_if_unlearned(values["beta2"] ** run.updates, f"after this run's {run.updates} updates")


def _store(cfg: Any, values: Mapping[str, Any]) -> None:
    for name in values.keys() - {"lr"}:
        cfg.optimizer[name] = values[name]
    if list(cfg.optimization.lr) != values["lr"]:
        # hydra gives each group its own copy of the rate.
        for group in (cfg.optimization, cfg.optimizer, cfg.lr_scheduler):
            if hasattr(group, "lr"):
                group.lr = values["lr"]


def _as_flags(values: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(shown, value))
        return f"{value:.10g}" if isinstance(value, float) else str(value)

    return " ".join(f"{spelled(name)} {shown(value)}" for name, value in values.items())
