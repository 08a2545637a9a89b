"""Gathers what `wumbr translate` needs: a checkpoint, the dictionaries and the subword model.

They are copies, so the folder can be moved to another machine.
"""

import argparse
import shutil
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("prepared", type=Path, help="the folder that holds bin/")
    args = parser.parse_args()

    shutil.copyfile(args.checkpoint, "model.pt")
    for pattern in ("bin/dict.*.txt", "spm.model", "bpe.codes"):
        for path in args.prepared.glob(pattern):
            shutil.copyfile(path, path.name)


if __name__ == "__main__":
    main()
