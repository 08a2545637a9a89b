"""Links `1.pt`, `2.pt`, ... to the members of a posterior, chosen on the validation set alone.

They are the runs' best checkpoints, best first. With --snapshots-from they are the best checkpoint
of the best run, and then random other epochs of that run. With --average, `1.pt` is the mean of the
weights of that run's epochs up to its best. `chosen.txt` says which.
"""

import argparse
from pathlib import Path

from log_warnings import warn
from run_files import Run, saved_epochs, shuffled, write_average
from steps import SKIPPED

from fairseq_wumbr.core.errors import exit_on_error


def rank(runs: dict[Path, Run]) -> tuple[list[Path], str]:
    """The runs' folders, best first, and a sentence for the report."""
    scores = {folder: run.scores[run.best] for folder, run in runs.items()}
    if None in scores.values() or len({run.metric for run in runs.values()}) > 1:
        listed = ", ".join(folder.name for folder in runs)
        note = f"The runs have no validation score in common, so the first counts as best: {listed}"
        return list(runs), f"{note}."
    first = next(iter(runs.values()))
    folders = sorted(runs, key=scores.__getitem__, reverse=first.maximize)
    listed = ", ".join(f"{f.name} (epoch {runs[f].best}, {scores[f]:g})" for f in folders)
    return folders, f"The runs by validation {first.metric}, best first: {listed}."


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--snapshots-from", type=int, metavar="EPOCH")
    parser.add_argument("--members", type=int, help="of the snapshots (default: one for each run)")
    parser.add_argument("--average", type=int, metavar="EPOCHS")
    args = parser.parse_args()

    runs = {folder: Run.read(folder) for folder in args.runs}
    folders, note = rank(runs)
    members = [folder / "best.pt" for folder in folders]
    name, run = folders[0].name, runs[folders[0]]
    saved = {epoch: path for epoch, path in saved_epochs(folders[0]).items() if epoch in run.scores}

    if args.snapshots_from is not None:
        count = args.members or len(runs)
        others = shuffled(e for e in saved if e >= args.snapshots_from and e != run.best)
        if len(others) < count - 1:
            warn(
                f"the snapshots are left out: {name} stopped after epoch {max(run.scores)}, with "
                f"{len(others)} saved epoch(s) from first_snapshot_epoch on beside its best, and "
                f"{count - 1} are needed"
            )
            Path(SKIPPED).touch()
            return
        epochs = [run.best, *sorted(others[: count - 1], reverse=True)]
        members = [saved[epoch] for epoch in epochs]
        note = f"The snapshots are epochs {', '.join(map(str, epochs))} of {name}."
    elif args.average:
        epochs = [epoch for epoch in saved if run.best - args.average < epoch <= run.best]
        if len(epochs) < args.average:
            warn(f"{name} has {len(epochs)} saved epoch(s) of the {args.average} up to its best")
        write_average([saved[epoch] for epoch in epochs], Path("1.pt"))
        members = []
        note = f"The average is of the weights of epochs {', '.join(map(str, epochs))} of {name}."
    for number, path in enumerate(members, 1):
        Path(f"{number}.pt").symlink_to(path)
    Path("chosen.txt").write_text(f"{note}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
