"""The members of a cheap mixture: cycles of training, each with a new seed and a restarted rate.

The first cycle starts from the middle of the run `--trunk`, and together they have as many epochs
as that run. `N.pt` is the mean of the weights over the later half of cycle N, and the next cycle
starts from it. Other flags are fairseq-train's. docs/payoff.md measures what this gains.
"""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import train
from choose import write_average
from run_files import Run, saved_epochs

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import WumbrError, exit_on_error


def average_later_half(folder: Path, epochs: int, output: Path) -> None:
    """Of the first `epochs` epochs of the run in `folder`."""
    paths = [folder / f"checkpoint{epoch}.pt" for epoch in range(epochs // 2 + 1, epochs + 1)]
    for path in paths:
        if not path.is_file():
            raise WumbrError(
                f"the cycles need {os.path.realpath(path)}; delete its folder to retrain, and drop "
                "any flag of train_flags that removes epochs or stops before the last"
            )
    with atomic_path(output) as temporary:
        write_average(paths, temporary)


def train_cycle(folder: Path, data: Path, start: Path, flags: Sequence[str]) -> None:
    """In this process, so that whatever stops the task also stops the training."""
    folder.mkdir(exist_ok=True)
    sys.argv[1:] = [str(".." / data), *flags]
    if not saved_epochs(folder):  # or else it resumes
        sys.argv += ["--finetune-from-model", str(".." / start)]
    os.chdir(folder)
    train.main()
    os.chdir("..")


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--trunk", type=Path, required=True)
    parser.add_argument("--cycles", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    args, flags = parser.parse_known_args()

    epochs = max(Run.read(args.trunk).scores)
    middle, length = math.ceil(epochs / 2), math.ceil(epochs / args.cycles)
    if not Path("0.pt").exists():
        average_later_half(args.trunk, middle, Path("0.pt"))
    for number in range(1, args.cycles + 1):
        folder, member = Path(f"cycle{number}"), Path(f"{number}.pt")
        if not member.exists():
            own = ["--seed", str(100 * args.seed + number - 1), "--max-epoch", str(length)]
            train_cycle(folder, args.data, Path(f"{number - 1}.pt"), [*flags, *own])
            average_later_half(folder, length, member)
    Path("chosen.txt").write_text(
        f"The {args.cycles} cycles have {length} epoch(s) each, and start from epoch {middle} of "
        f"{args.trunk.name}.\n",
        encoding="utf-8",
    )


if __name__ == "__main__":
    main()
