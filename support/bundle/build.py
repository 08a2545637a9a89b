"""Packs all that a machine without a network needs, except torch. `make bundle` runs this.

python support/bundle/build.py [--data WUMBR_DATA] [--out dist/bundle]
"""

import argparse
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MAX_BYTES = 50_000_000

# Later pips reject the metadata of omegaconf 2.0, and a machine may have no pip at all.
PIP = "pip==24.0"
# Named one by one, since their dependencies include torch, and some that nothing here imports.
WHEELS = [
    *("cython", "pybind11", "setuptools"),  # to compile
    *("bitarray", "hydra-core", "numpy", "omegaconf", "pyyaml", "regex", "tqdm"),  # fairseq
    *("colorama", "lxml", "portalocker", "sacrebleu", "tabulate"),  # sacreBLEU
    *("msgspec", "rapidfuzz"),  # fairseq_wumbr
    *("iniconfig", "packaging", "pluggy", "pygments", "pytest", "pytest-timeout"),
    *("hypothesis", "ivon-opt", "sentencepiece", "sortedcontainers"),  # tests and benchmarks
]
WITHOUT_WHEELS = ["antlr4-python3-runtime", "fairseq"]
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux2014_x86_64")
SPLITS = {"train": 29_000, "val": 1_000, "test_2016_flickr": 1_000}


def download(folder: Path) -> None:
    options = ["download", "--quiet", "--no-deps", "--dest", str(folder)]
    subprocess.run([sys.executable, "-m", "pip", *options, PIP], check=True)
    (pip,) = folder.glob("pip-*.whl")
    options += ["--constraint", str(ROOT / "constraints.txt"), "--python-version", "3.12"]
    options += [f"--platform={platform}" for platform in PLATFORMS]
    options += ["--only-binary", ":all:", "--no-binary", ",".join(WITHOUT_WHEELS)]
    subprocess.run([sys.executable, pip / "pip", *options, *WHEELS, *WITHOUT_WHEELS], check=True)


def shrink(wheel: Path) -> None:
    """Compress a wheel again with LZMA, which pip reads too. NumPy would exceed the size limit."""
    with zipfile.ZipFile(wheel) as archive:
        files = [(entry, archive.read(entry)) for entry in archive.infolist()]
    with zipfile.ZipFile(wheel, "w") as archive:
        for entry, content in files:
            archive.writestr(entry, content, zipfile.ZIP_LZMA)


def pack_source(path: Path) -> None:
    """The working tree as it is now, without what git ignores."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    with tarfile.open(path, "w:gz") as archive:
        for name in listed.stdout.split("\0"):
            if (ROOT / name).is_file():
                archive.add(ROOT / name, name)


def pack_corpus(path: Path, data: str) -> None:
    with tempfile.TemporaryDirectory() as generated:
        if data:
            folder = Path(data, "multi30k")
        else:
            print("WUMBR_DATA is not set, so the benchmark gets the demo's generated corpus")
            folder = Path(generated)
            runpy.run_path(str(ROOT / "examples/demo/toy_corpus.py"))["write"](folder, SPLITS)
        with tarfile.open(path, "w:gz", dereference=True) as archive:
            for name in (f"{split}.{language}" for split in SPLITS for language in ("de", "en")):
                if not (folder / name).is_file():
                    sys.exit(f"error: there is no {folder / name}; correct WUMBR_DATA, or unset it")
                archive.add(folder / name, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", default="", help="a folder with multi30k/ in it")
    parser.add_argument("--out", type=Path, default=ROOT / "dist" / "bundle")
    args = parser.parse_args()
    if args.out.exists() and not (args.out / "source.tar.gz").is_file():
        sys.exit(f"error: {args.out} exists and is no bundle; name another --out")

    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out.parent, prefix=".bundle") as temporary:
        bundle = Path(temporary, "bundle")
        bundle.mkdir()
        pack_corpus(bundle / "corpus.tar.gz", args.data)
        try:
            pack_source(bundle / "source.tar.gz")
            download(bundle / "packages")
        except subprocess.CalledProcessError:
            sys.exit("error: see above; a bundle is built in a git clone, with pip and a network")
        shrink(next(bundle.glob("packages/numpy-*.whl")))
        shutil.copy(Path(__file__).with_name("run.py"), bundle)
        size = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
        if size >= MAX_BYTES:
            sys.exit(
                f"error: the bundle would take {size / 1e6:.1f} MB, and its limit is"
                f" {MAX_BYTES / 1e6:.0f}; look for large files in `git status`"
            )
        shutil.rmtree(args.out, ignore_errors=True)
        bundle.rename(args.out)
    print(f"{args.out}: {size / 1e6:.1f} MB. Copy it, and run `python3 run.py` in it.")


if __name__ == "__main__":
    main()
