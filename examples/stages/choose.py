"""Links `1.pt`, `2.pt`, ... to the members of a posterior, chosen on the validation set alone.

They are the runs' best checkpoints, best first. With --snapshots-from they are the best checkpoint
of the best run, and then random other epochs of that run. With --average, `1.pt` is the mean of the
weights of that run's epochs up to its best. `chosen.txt` says which.
"""

import argparse
import os
import random
from collections.abc import Sequence
from pathlib import Path

from log_warnings import warn
from run_files import Run

from fairseq_wumbr.core.errors import WumbrError, exit_on_error

Member = tuple[Path, int]  # a run's folder, and an epoch


def rank(runs: dict[Path, Run]) -> tuple[list[Member], str]:
    members = [(folder, run.best) for folder, run in runs.items()]
    scores = {f: score for f, run in runs.items() if (score := run.scores[run.best]) is not None}
    if len(scores) < len(runs) or len({run.metric for run in runs.values()}) > 1:
        listed = ", ".join(folder.name for folder in runs)
        return members, (
            f"The runs have no validation score in common, so the first counts as best: {listed}."
        )
    first = next(iter(runs.values()))
    members.sort(key=lambda member: scores[member[0]], reverse=first.maximize)
    listed = ", ".join(f"{folder.name} (epoch {e}, {scores[folder]:g})" for folder, e in members)
    return members, f"The runs by validation {first.metric}, best first: {listed}."


def snapshots(folder: Path, run: Run, first: int, count: int) -> tuple[list[Member], str]:
    epochs = [epoch for epoch in run.scores if first <= epoch != run.best]
    if len(epochs) < count - 1:
        raise WumbrError(
            f"{folder.name} stopped after epoch {max(run.scores)}, too early for "
            f"{count - 1} snapshots beside its best; lower first_snapshot_epoch"
        )
    chosen = [run.best, *sorted(random.Random(1).sample(epochs, count - 1), reverse=True)]
    note = f"The snapshots are epochs {', '.join(map(str, chosen))} of {folder.name}."
    return [(folder, epoch) for epoch in chosen], note


def epochs_to_average(folder: Path, run: Run, count: int) -> tuple[list[Member], str]:
    epochs = [epoch for epoch in run.scores if epoch <= run.best][-count:]
    if len(epochs) < count:
        warn(f"{folder.name} has only {len(epochs)} saved epoch(s) up to its best, not {count}")
    note = (
        f"The average is of the weights of epochs {', '.join(map(str, epochs))} of {folder.name}."
    )
    return [(folder, epoch) for epoch in epochs], note


def write_average(paths: Sequence[Path], output: Path) -> None:
    import torch

    from fairseq_wumbr.posterior.checkpoint import read_checkpoint
    from fairseq_wumbr.posterior.slim import plain_checkpoint

    sums: dict[str, torch.Tensor] = {}
    for path in paths:  # one at a time, since each holds an optimizer's state too
        state = read_checkpoint(path)
        for name, tensor in state["model"].items():
            if tensor.is_floating_point():
                sums[name] = sums.get(name, 0) + tensor.float()
    weights = {**state["model"], **{name: total / len(paths) for name, total in sums.items()}}
    torch.save(plain_checkpoint(state, weights), output)


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--snapshots-from", type=int, metavar="EPOCH")
    parser.add_argument("--members", type=int, help="of the snapshots (default: one for each run)")
    parser.add_argument("--average", type=int, metavar="EPOCHS")
    args = parser.parse_args()

    runs = {folder: Run.read(folder) for folder in args.runs}
    members, note = rank(runs)
    best = members[0][0]
    if args.snapshots_from is not None:
        members, note = snapshots(best, runs[best], args.snapshots_from, args.members or len(runs))
    elif args.average:
        members, note = epochs_to_average(best, runs[best], args.average)

    paths = [folder / f"checkpoint{epoch}.pt" for folder, epoch in members]
    for path in paths:
        if not path.is_file():
            raise WumbrError(f"{os.path.realpath(path)} is gone; delete its folder to retrain")
    if args.average:
        write_average(paths, Path("1.pt"))
    else:
        for number, path in enumerate(paths, 1):
            Path(f"{number}.pt").symlink_to(path)
    Path("chosen.txt").write_text(f"{note}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
