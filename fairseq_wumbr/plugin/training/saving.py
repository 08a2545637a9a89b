"""What an IVON run adds to fairseq's checkpoints."""

from collections.abc import Callable
from typing import Any

from fairseq_wumbr.plugin.dictionaries import task_dictionaries
from fairseq_wumbr.plugin.training import progress, relaunch
from fairseq_wumbr.posterior.diagnostics import warn_if_unlearned
from fairseq_wumbr.posterior.gaussian import tied_names
from fairseq_wumbr.posterior.learned import DICTIONARIES_KEY, fingerprint, make_record
from fairseq_wumbr.posterior.shadow_weights import shadow_names


def state_with_posterior(trainer: Any, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """fairseq's checkpoint, with the fp32 mean as its model and without shadow weights."""
    state = state_dict()
    progress.save(trainer, state["extra_state"])
    state["extra_state"][relaunch.KEY] = trainer.wumbr_launch
    symbols = {side: each.symbols for side, each in task_dictionaries(trainer.task).items()}
    state[DICTIONARIES_KEY] = make_record(symbols)
    model = state["model"]
    for name in shadow_names(model):
        del model[name]
    if ivon := state.get("last_optimizer_state"):
        ivon["tied"] = tied_names(trainer.get_model())
        # Under --fp16 the model holds rounded weights. The masters take their place at no cost:
        # fairseq saves in fp32 anyway, and torch writes a shared tensor once.
        masters = ivon.get("mean", {})
        for name in model:
            model[name] = masters.get(ivon["tied"].get(name, name), model[name])
        ivon["fingerprint"] = fingerprint(model[name] for name in ivon["hess"] if name in model)
    return state


def save_and_warn(trainer: Any, save: Callable[..., Any], filename: str, *args: Any) -> Any:
    result = save(filename, *args)
    warn_if_unlearned(trainer.optimizer.optimizer.initial_share, filename)
    return result
