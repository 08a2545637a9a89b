"""Links to a run that is trained already, so that later stages can take it for one of ours."""

import logging
import math
import sys
from pathlib import Path
from typing import Any

from run_files import Run, given_checkpoints, trained_with

from fairseq_wumbr.core.errors import exit_on_error
from fairseq_wumbr.posterior.checkpoint import read_checkpoint
from fairseq_wumbr.posterior.diagnostics import warn_if_unlearned
from fairseq_wumbr.posterior.learned import is_own_state


def epoch_of(state: dict[str, Any]) -> int:
    """0 if it is not stored. At the end of an epoch, fairseq stores the next one's number."""
    position = (state.get("extra_state") or {}).get("train_iterator") or {}
    ended = position.get("version", 1) >= 2 and not position.get("iterations_in_epoch")
    return int(position.get("epoch", 0)) - 1 if ended else int(position.get("epoch", 0))


@exit_on_error()
def main(given: str) -> None:
    chosen, epochs = given_checkpoints(given, "runs")
    state = read_checkpoint(chosen)
    best, flags = epoch_of(state), trained_with(state)
    epochs = dict(sorted({**epochs, best: chosen}.items()))
    for epoch, path in epochs.items():
        Path(f"checkpoint{epoch}.pt").symlink_to(path)
    score = (state.get("extra_state") or {}).get("val_loss")
    scores: dict[int, float | None] = dict.fromkeys(epochs)
    if score is not None and math.isfinite(score):
        scores[best] = float(score)
    metric = flags.get("best_checkpoint_metric", "loss")
    Run(metric, bool(flags.get("maximize_best_checkpoint_metric")), best, scores).write()
    if is_own_state(state.get("last_optimizer_state")):
        warn_if_unlearned(state["last_optimizer_state"]["initial_share"], given)


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s: %(message)s")
    main(*sys.argv[1:])
