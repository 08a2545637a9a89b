"""The members of a cheap mixture: cycles of training, each with a new seed and a restarted rate.

The first cycle starts from the middle of the run `--trunk`, and together they have as many epochs
as that run. `N.pt` is the mean of the weights over the later half of cycle N, and the next cycle
starts from it. The other flags are fairseq-train's.
"""

import argparse
import math
import os
import shutil
from pathlib import Path

from run_files import Run, saved_epochs, write_average
from train import train

from fairseq_wumbr.core.errors import WumbrError, exit_on_error


def average_later_half(folder: Path, epochs: int, output: Path) -> None:
    """Of the first `epochs` epochs of the run in `folder`."""
    saved, later = saved_epochs(folder), range(epochs // 2 + 1, epochs + 1)
    if missing := [epoch for epoch in later if epoch not in saved]:
        raise WumbrError(
            f"the cycles need epoch {missing[0]} of {folder.resolve()}; delete that folder to "
            "train it again, and drop any flag of train_flags that stops before the last epoch"
        )
    write_average([saved[epoch] for epoch in later], output)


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
        if member.exists():
            continue
        folder.mkdir(exist_ok=True)
        own = ["--seed", str(100 * args.seed + number - 1), "--max-epoch", str(length)]
        if not saved_epochs(folder):  # or else it resumes
            own += ["--finetune-from-model", f"../{number - 1}.pt"]
        os.chdir(folder)
        train([str(".." / args.data), *flags, *own, "--keep-all"])
        os.chdir("..")
        average_later_half(folder, length, member)
        shutil.rmtree(folder)
    Path("chosen.txt").write_text(
        f"The {args.cycles} cycles have {length} epoch(s) each, and start from epoch {middle} of "
        f"{args.trunk.name}.\n"
    )


if __name__ == "__main__":
    main()
