"""fairseq-train in the current folder, so that a killed run ends as an unbroken one would.

Takes fairseq-train's arguments. Writes each epoch's validation score to `run.json`, and links
`best.pt` to the best epoch. fairseq renames an epoch's checkpoint into place, but copies
checkpoint_last.pt and checkpoint_best.pt, which a kill can cut short. So neither is used.
"""

import argparse
import json
import math
import sys
from pathlib import Path

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.posterior.checkpoint import read_checkpoint


def read_scores() -> dict[int, float]:
    """The validation score of each saved epoch, in order."""
    epochs = sorted(int(path.stem[10:]) for path in Path().glob("checkpoint[0-9]*.pt"))
    scores = {e: read_checkpoint(f"checkpoint{e}.pt")["extra_state"]["val_loss"] for e in epochs}
    for epoch, score in scores.items():
        if score is None or not math.isfinite(score):
            raise WumbrError(
                f"epoch {epoch} has the validation score {score}; train_flags must validate after "
                "every epoch, and the learning rate must not make training diverge"
            )
    return scores


def best_epoch(scores: dict[int, float], maximize: bool, patience: int) -> tuple[int, int | None]:
    """The best epoch, and the one at which patience ran out, if it did.

    fairseq forgets its patience when it resumes, so it may have trained on. That does not count.
    """
    sign, best, stale = 1 if maximize else -1, min(scores), -1
    for epoch, score in scores.items():
        best, stale = (epoch, 0) if sign * score > sign * scores[best] else (best, stale + 1)
        if 0 < patience <= stale:
            return best, epoch
    return best, None


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--patience", type=int, default=-1)
    parser.add_argument("--best-checkpoint-metric", dest="metric", default="loss")
    parser.add_argument("--maximize-best-checkpoint-metric", dest="maximize", action="store_true")
    args, _ = parser.parse_known_args()

    scores = read_scores()
    if not scores or best_epoch(scores, args.maximize, args.patience)[1] is None:
        from fairseq_cli.train import cli_main

        sys.argv += ["--save-dir", ".", "--no-last-checkpoints", "--distributed-world-size", "1"]
        sys.argv += ["--log-format", "simple"]
        if scores:
            sys.argv += ["--restore-file", f"checkpoint{max(scores)}.pt"]
        cli_main()
        scores = read_scores()
    if not scores:
        raise WumbrError("training stopped within its first epoch; limit it with max_epoch alone")

    best, last = best_epoch(scores, args.maximize, args.patience)
    for name in ("best.pt", "checkpoint_best.pt"):
        Path(name).unlink(missing_ok=True)
    Path("best.pt").symlink_to(f"checkpoint{best}.pt")
    run = {
        "metric": args.metric,
        "maximize": args.maximize,
        "best": best,
        "scores": {epoch: score for epoch, score in scores.items() if epoch <= (last or epoch)},
    }
    Path("run.json").write_text(json.dumps(run, indent=1))


if __name__ == "__main__":
    main()
