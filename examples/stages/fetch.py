"""Puts a corpus's raw files into `raw/`, from a download or from a local copy."""

import argparse
import http.client
import shutil
import subprocess
import sys
import tarfile
import urllib.request
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from corpora import CORPORA, MULTI30K_FILES

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import WumbrError, exit_on_error

RAW = Path("raw")


def local_files(corpus: str, data: Path) -> list[Path]:
    """The files of a local copy: Multi30k's text, gzipped or not, or the others' archives."""
    if corpus == "multi30k":
        choices = [(name, f"{name}.gz") for name in MULTI30K_FILES]
    else:
        choices = [(PurePosixPath(url).name,) * 2 for url in CORPORA[corpus].archives]
    paths = [data / (other if (data / other).is_file() else name) for name, other in choices]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise WumbrError(f"--data {data} must be a folder that holds {', '.join(missing)}")
    return paths


def download(url: str) -> Path:
    """An archive that an earlier attempt finished is kept."""
    path = Path(PurePosixPath(url).name)
    if not path.exists():
        print(f"downloading {url}", flush=True)
        try:
            with atomic_path(path) as temporary, urllib.request.urlopen(url, timeout=60) as reply:
                with temporary.open("wb") as file:
                    shutil.copyfileobj(reply, file)
                if reply.length:
                    raise OSError("the connection closed early")
        except (OSError, http.client.HTTPException) as error:
            raise WumbrError(
                f"cannot download {url} ({error}); try again, or give a local copy with --data"
            ) from None
    return path


def unpack(archive: Path, names: Sequence[str]) -> None:
    """Only the named files come out, and under names of our own."""
    wanted = {PurePosixPath(name) for name in names}
    try:
        with tarfile.open(archive, "r|*") as tar:
            for member in tar:
                name = PurePosixPath(member.name)
                if name in wanted and member.isfile() and (content := tar.extractfile(member)):
                    with (RAW / name.name).open("wb") as file:
                        shutil.copyfileobj(content, file)
                    wanted.remove(name)
    except (tarfile.TarError, EOFError, zlib.error) as error:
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

    RAW.mkdir(exist_ok=True)
    local = local_files(args.corpus, args.data) if args.data else []
    if args.corpus != "multi30k":
        for index, (url, names) in enumerate(CORPORA[args.corpus].archives.items()):
            unpack(local[index] if local else download(url), names)
    elif local:
        # Readers tell gzip by its content.
        for name, path in zip(MULTI30K_FILES, local, strict=True):
            shutil.copyfile(path, RAW / name)
    else:
        script = Path(__file__).with_name("fetch_multi30k.py")
        sys.exit(subprocess.run([sys.executable, script, RAW]).returncode)


if __name__ == "__main__":
    main()
