"""fairseq-train in the current folder, so that a killed run ends as an unbroken one would.

Takes fairseq-train's arguments. Writes each epoch's validation score to `run.json`, and links
`best.pt` to the best epoch. fairseq renames an epoch's checkpoint into place, but copies
checkpoint_last.pt and checkpoint_best.pt, which a kill can cut short. So neither is used.

`--as-long-as DIR` is ours: repeated, it trains for as many epochs as those runs did together.
"""

import argparse
import math
import sys
from pathlib import Path

from carry_on import inherit_epochs
from log_warnings import warn
from run_files import Run, saved_epochs

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.posterior.checkpoint import read_checkpoint


def read_scores() -> dict[int, float]:
    """The validation score of each saved epoch, in order."""
    epochs = saved_epochs(Path()).items()
    scores = {epoch: read_checkpoint(path)["extra_state"]["val_loss"] for epoch, path in epochs}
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
    parser.add_argument("--max-epoch", type=int, default=0)
    args, _ = parser.parse_known_args()
    ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    ours.add_argument("--as-long-as", dest="runs", type=Path, action="append", default=[])
    long, sys.argv[1:] = ours.parse_known_args()
    if long.runs:
        args.max_epoch = sum(max(Run.read(folder).scores) for folder in long.runs)
        sys.argv += ["--max-epoch", str(args.max_epoch)]

    if not saved_epochs(Path()):
        # The folders of this task under other settings lie beside this one.
        siblings = Path("..").glob(f"{Path.cwd().name.partition('.')[0]}.*")
        inherit_epochs(Path(), [*sorted(siblings), *long.runs], args.max_epoch)
    scores = read_scores()
    out_of_patience = scores and best_epoch(scores, args.maximize, args.patience)[1] is not None
    if not (out_of_patience or args.max_epoch in scores):
        from fairseq_cli.train import cli_main

        sys.argv += ["--save-dir", ".", "--no-last-checkpoints", "--distributed-world-size", "1"]
        sys.argv += ["--log-format", "simple"]
        if scores:
            sys.argv += ["--restore-file", f"checkpoint{max(scores)}.pt"]
        cli_main()
        scores = read_scores()
    if not scores:
        raise WumbrError("training stopped within its first epoch; limit it with max_epoch alone")
    if long.runs and max(scores) < args.max_epoch:
        warn(f"a limit in train_flags stopped it after {max(scores)} of {args.max_epoch} epochs")

    best, last = best_epoch(scores, args.maximize, args.patience)
    Path("checkpoint_best.pt").unlink(missing_ok=True)
    counted = [(epoch, score) for epoch, score in scores.items() if epoch <= (last or epoch)]
    Run(args.metric, args.maximize, best, dict(counted)).write()


if __name__ == "__main__":
    main()
