"""Puts a public corpus's raw files into `raw/`, from a download or from a local copy."""

import argparse
import gzip
import io
import shutil
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import pooch
from corpora import CORPORA, local_copy
from log_warnings import warn

from fairseq_wumbr.core.errors import WumbrError, exit_on_error

RAW = Path("raw")
DOWNLOADS = Path("../downloads")  # in the work folder

MULTI30K_HOME = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d2/data/task1/raw"
# The SHA-256 of each file's text. The files are served gzipped.
MULTI30K = {
    "train.de": "2c2b73fd2b548fbcde3a875e0a78d6ee94d498bfdee6bd3eae3945779e9ddf72",
    "train.en": "460a15fbd157e34a7a9957ee388c1ca247fe47af3ef25fb50442af6c274e0fc6",
    "val.de": "660e09eb7e1da2f856ea13ee5ad3cf6d36b3d5b0b733c857e94c5747a3dfc660",
    "val.en": "1f2a23d992769b5b3d209b0a10dd0b77c08cceb1f20dfb97ed0aafa49d107227",
    "test_2016_flickr.de": "4be6b5b3236b79c25475c6bb829800a7ce559e9ba7a1f6c2394fe4d40be46d16",
    "test_2016_flickr.en": "399a4382932c1aadd3ceb9bef1008d388a64c76d4ae4e9d4728c6f4301cac182",
}


def download(url: str, checksum: str | None, path: Path, unzip: bool = False) -> Path:
    """A file that is at `path` already, with the right checksum, is not downloaded again."""
    get = pooch.HTTPDownloader(timeout=30)

    def get_and_unzip(url: str, output: str, _pooch: object) -> None:
        get(url, packed := io.BytesIO(), None)
        Path(output).write_bytes(gzip.decompress(packed.getvalue()))

    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(url, checksum, path.name, path.parent, None, get_and_unzip if unzip else get)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        reason = "it has the wrong checksum" if "does not match" in str(error) else error
        raise WumbrError(
            f"cannot download {url} ({reason}); try again, or put a copy "
            f"{'of its text ' if unzip else ''}at {path.resolve()}"
        ) from None
    return path


def download_multi30k(folder: Path, home: str = MULTI30K_HOME) -> dict[str, Path]:
    return {
        name: download(f"{home}/{name}.gz", checksum, folder / name, unzip=True)
        for name, checksum in MULTI30K.items()
    }


def unpack(archive: Path, names: Sequence[str]) -> None:
    """Only the named files come out, so no name in the archive decides where anything goes."""
    wanted = {PurePosixPath(name) for name in names}
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            for member in tar:
                name = PurePosixPath(member.name)
                if name in wanted and member.isfile() and (content := tar.extractfile(member)):
                    with (RAW / name.name).open("wb") as file:
                        shutil.copyfileobj(content, file)
                    wanted.remove(name)
            stream.read()  # gzip's checksum is at the very end
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise WumbrError(
            f"{archive.resolve()} is damaged or cut short ({error}); delete it and fetch it again"
        ) from None
    if wanted:
        raise WumbrError(f"{archive} lacks {min(wanted)}; it is not the official archive")


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=CORPORA)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()

    RAW.mkdir()
    corpus = CORPORA[args.corpus]
    local = local_copy(corpus, args.data) if args.data else {}
    if args.corpus == "multi30k":
        for name, path in (local or download_multi30k(DOWNLOADS)).items():
            shutil.copyfile(path, RAW / name)  # a gzipped file is known by its content
    for archive in corpus.archives:
        path = local.get(archive.name) or download(
            archive.url, archive.checksum, DOWNLOADS / archive.name
        )
        unpack(path, archive.members)
        if local and not pooch.hashes.hash_matches(path, archive.checksum):
            warn(f"{archive.name} is not the official file, so no score compares with the paper's")


if __name__ == "__main__":
    main()
