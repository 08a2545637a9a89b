"""Download Multi30k German-English from its public home, and check it.

    python examples/stages/fetch_multi30k.py FOLDER

The data is for research use. Credit: Elliott, Frank, Sima'an and Specia 2016.
"""

import argparse
from pathlib import Path

from fetch import MULTI30K_HOME, download_multi30k

from fairseq_wumbr.core.errors import exit_on_error

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mirror", default=MULTI30K_HOME, help="a web folder with the .gz files")
    args = parser.parse_args()
    with exit_on_error():
        download_multi30k(args.folder, args.mirror)
