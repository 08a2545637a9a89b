"""Download Multi30k German-English from its public home, and check it.

    python examples/stages/fetch_multi30k.py FOLDER

The data is for research use. Credit: Elliott, Frank, Sima'an and Specia 2016.
"""

import argparse
import gzip
import hashlib
import http.client
import urllib.request
import zlib
from pathlib import Path

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import WumbrError, exit_on_error

HOME = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d2/data/task1/raw"
# Of the text, once unpacked.
SHA256 = {
    "train.de": "2c2b73fd2b548fbcde3a875e0a78d6ee94d498bfdee6bd3eae3945779e9ddf72",
    "train.en": "460a15fbd157e34a7a9957ee388c1ca247fe47af3ef25fb50442af6c274e0fc6",
    "val.de": "660e09eb7e1da2f856ea13ee5ad3cf6d36b3d5b0b733c857e94c5747a3dfc660",
    "val.en": "1f2a23d992769b5b3d209b0a10dd0b77c08cceb1f20dfb97ed0aafa49d107227",
    "test_2016_flickr.de": "4be6b5b3236b79c25475c6bb829800a7ce559e9ba7a1f6c2394fe4d40be46d16",
    "test_2016_flickr.en": "399a4382932c1aadd3ceb9bef1008d388a64c76d4ae4e9d4728c6f4301cac182",
}


def fetch(folder: Path, home: str = HOME) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, checksum in SHA256.items():
        path, url = folder / name, f"{home}/{name}.gz"
        if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == checksum:
            continue
        try:
            with urllib.request.urlopen(url, timeout=20) as reply:
                text = gzip.decompress(reply.read())
        except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
            raise WumbrError(f"cannot download {url} ({error})") from None
        if hashlib.sha256(text).hexdigest() != checksum:
            raise WumbrError(f"{url} has the wrong checksum, so it was not kept")
        with atomic_path(path) as temporary:
            temporary.write_bytes(text)


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mirror", default=HOME, help="the address of a folder with the .gz files")
    args = parser.parse_args()
    fetch(args.folder, args.mirror)


if __name__ == "__main__":
    main()
