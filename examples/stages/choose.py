"""Links `1.pt`, `2.pt`, ... to the members of a posterior, chosen on the validation set alone.

They are the runs' best checkpoints, best first. With --snapshots-from they are the best checkpoint
of the best run, and then random other epochs of that run. `chosen.txt` says which.
"""

import argparse
import json
import os
import random
from pathlib import Path

from fairseq_wumbr.core.errors import WumbrError, exit_on_error


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--snapshots-from", type=int, metavar="EPOCH")
    args = parser.parse_args()

    runs = {folder: json.loads((folder / "run.json").read_text()) for folder in args.runs}
    scores = {folder: run["scores"][str(run["best"])] for folder, run in runs.items()}
    ranked = sorted(runs, key=scores.__getitem__, reverse=runs[args.runs[0]]["maximize"])
    best, run = ranked[0], runs[ranked[0]]

    if args.snapshots_from is None:
        members = [(folder, runs[folder]["best"]) for folder in ranked]
        listed = (f"{folder.name} (epoch {e}, {scores[folder]:g})" for folder, e in members)
        note = f"The runs by validation {run['metric']}, best first: {', '.join(listed)}."
    else:
        epochs = [e for e in map(int, run["scores"]) if args.snapshots_from <= e != run["best"]]
        if len(epochs) < len(runs) - 1:
            raise WumbrError(
                f"{best.name} stopped after epoch {max(map(int, run['scores']))}, too early for "
                f"{len(runs) - 1} snapshots beside its best; lower first_snapshot_epoch"
            )
        others = sorted(random.Random(1).sample(epochs, len(runs) - 1), reverse=True)
        members = [(best, epoch) for epoch in (run["best"], *others)]
        note = f"The snapshots are epochs {', '.join(str(e) for _, e in members)} of {best.name}."

    for number, (folder, epoch) in enumerate(members, 1):
        checkpoint = folder / f"checkpoint{epoch}.pt"
        if not checkpoint.is_file():
            raise WumbrError(
                f"{os.path.realpath(checkpoint)} is gone; delete its folder to retrain"
            )
        Path(f"{number}.pt").symlink_to(checkpoint)
    Path("chosen.txt").write_text(f"{note}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
