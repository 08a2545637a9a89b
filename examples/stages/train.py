"""fairseq-train in the current folder, keeping only the checkpoints that will be used.

It takes fairseq-train's arguments, and those of `own_flags`. Started again, it resumes from its
last whole epoch. fairseq's checkpoint_last.pt is not used, since a kill can leave it cut short.
"""

import argparse
import math
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import last_release
from log_warnings import warn
from run_files import Run, saved_epochs, shuffled, write_average
from settings import flag_value
from steps import LOG, identity

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.posterior.checkpoint import read_checkpoint

Scores = dict[int, float]  # by epoch


def own_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("--as-long-as", type=Path, action="append", default=[], help="as these runs together")
    add("--keep-snapshots", type=int, default=0, help="keep so many epochs, chosen at random")
    add("--snapshots-from", type=int, default=0, help="the first epoch that may be a snapshot")
    add("--keep-average", type=int, default=1, help="keep so many epochs up to the best")
    add("--keep-all", action="store_true", help="keep the weights of every epoch")
    return parser


def read_scores(folder: Path) -> Scores:
    """The validation score of each finished epoch, in order."""
    scores = Run.read(folder).scores if (folder / "run.json").exists() else {}
    for epoch, path in saved_epochs(folder).items():
        if epoch not in scores:
            scores[epoch] = score = read_checkpoint(path)["extra_state"]["val_loss"]
            if score is None or not math.isfinite(score):
                raise WumbrError(
                    f"epoch {epoch} has the validation score {score}; train_flags must validate "
                    "after every epoch, and the learning rate must not make training diverge"
                )
    return scores


def within_limits(scores: Scores, flags: Sequence[str]) -> tuple[Run, bool]:
    """The run up to --max-epoch or the end of its --patience, and whether it has got there."""
    metric = flag_value(flags, "--best-checkpoint-metric") or "loss"
    maximize = "--maximize-best-checkpoint-metric" in flags
    max_epoch, patience = (int(flag_value(flags, f) or 0) for f in ("--max-epoch", "--patience"))
    sign, best, counted = 1 if maximize else -1, min(scores), {}
    for epoch, score in scores.items():
        counted[epoch] = score
        if sign * score > sign * scores[best]:
            best = epoch
        if epoch == max_epoch or 0 < patience <= epoch - best:
            return Run(metric, maximize, best, counted), True
    return Run(metric, maximize, best, counted), False


def delete_unused(run: Run, keep: argparse.Namespace) -> None:
    """The best and the last epoch stay whole. Some others stay as weights, and the rest go."""
    last, saved = max(run.scores), saved_epochs(Path())
    needed = shuffled(epoch for epoch in saved if epoch >= keep.snapshots_from)
    needed = needed[: keep.keep_snapshots]
    needed += range(run.best - keep.keep_average + 1, run.best)
    needed += range(last - keep.keep_average + 2, last)  # in case the next epoch is the best
    for name in ("checkpoint_best.pt", "crash.pt"):  # fairseq's own copies
        Path(name).unlink(missing_ok=True)
    for epoch, path in saved.items():
        weights = Path(f"weights{epoch}.pt")
        is_needed = keep.keep_all or epoch in needed
        if epoch in (run.best, last) or (is_needed and path == weights):
            continue
        if is_needed:
            write_average([path], weights)
        path.unlink()


def take_over(others: Sequence[Path], flags: Sequence[str]) -> None:
    """Start from the run among `others` that got furthest with the same data and flags.

    A higher --max-epoch or --patience gives a new folder, but need not train from the start.
    """

    def without_limits(command: Sequence[str]) -> list[str]:
        limits = {"--max-epoch", "--patience", "--as-long-as"}
        limits |= {"--keep-snapshots", "--snapshots-from", "--keep-average"}
        pairs = zip(["", *command], command, strict=False)
        return [word for before, word in pairs if not {before, word} & limits]

    own, offers = without_limits(last_release.logged_command(Path())), {}
    for other in others:
        expected = last_release.old_spelling(own) if last_release.is_old(other) else own
        same_flags = own and without_limits(last_release.logged_command(other)) == expected
        same_data = identity(other / "in/data") == identity(Path("in/data"))
        if same_flags and same_data and not other.samefile(".") and (scores := read_scores(other)):
            run, _ = within_limits(scores, flags)
            if all((other / f"checkpoint{e}.pt").exists() for e in (run.best, max(run.scores))):
                offers[other] = run
    if not offers:
        return
    earlier, run = max(offers.items(), key=lambda offer: max(offer[1].scores))
    print(f"carrying on after epoch {max(run.scores)} of {earlier}, whose log follows")
    print((earlier / LOG).read_text("utf-8", "replace"))  # its warnings are this run's too
    print(f"that was the log of {earlier}", flush=True)
    for epoch, path in saved_epochs(earlier).items():
        if epoch in run.scores:
            Path(path.name).unlink(missing_ok=True)
            try:
                os.link(path, path.name)
            except OSError:  # a file system without hard links
                shutil.copyfile(path, path.name)
    run.write()


def train(arguments: Sequence[str]) -> None:
    own, flags = own_flags().parse_known_args(arguments)
    if own.as_long_as:
        epochs = sum(max(Run.read(folder).scores) for folder in own.as_long_as)
        flags += ["--max-epoch", str(epochs)]
    if not Path("run.json").exists():
        same_step = sorted(Path("..").glob(f"{Path.cwd().name.partition('.')[0]}.*"))
        take_over([*same_step, *own.as_long_as], flags)

    def record() -> bool:
        """Update the run's files, and return whether it is finished.

        We count its patience here, since fairseq forgets the count when it resumes.
        """
        if not (scores := read_scores(Path())):
            return False
        run, is_finished = within_limits(scores, flags)
        run.write()
        delete_unused(run, own)
        return is_finished

    def train_epoch(*args: Any) -> tuple[Any, bool]:
        losses, should_stop = stock_train_epoch(*args)
        return losses, record() or should_stop

    if record():
        return
    from fairseq_cli import train as fairseq_train

    sys.argv[1:] = [*flags, "--save-dir", ".", "--no-last-checkpoints", "--log-format", "simple"]
    sys.argv += ["--distributed-world-size", "1"]
    if saved := saved_epochs(Path()):
        sys.argv += ["--restore-file", str(saved[max(saved)])]
    stock_train_epoch, fairseq_train.train = fairseq_train.train, train_epoch
    fairseq_train.cli_main()
    fairseq_train.train = stock_train_epoch
    if not saved_epochs(Path()):
        raise WumbrError("training stopped within its first epoch; limit it with max_epoch alone")
    if own.as_long_as and not record():
        warn(f"a limit in train_flags stopped it before epoch {epochs}")


if __name__ == "__main__":
    with exit_on_error():
        train(sys.argv[1:])
