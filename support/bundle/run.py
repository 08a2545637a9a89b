"""Installs this bundle without a network, then runs the CUDA tests and the GPU benchmark.

    python3 run.py [--only tests decoding training] [--work DIR] [--rehearse]

Run it with the Python 3.12 that has torch. It writes only to --work, where a later run finds the
installation and the trained model.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import time
import venv
import warnings
import zlib
from pathlib import Path

HERE = Path(__file__).resolve().parent
STEPS = ("tests", "decoding", "training")
# The CUDA tests of tests/utilities need COMET and sentence-transformers, which are too large.
TESTS = ("tests/decoding", "tests/plugin", "tests/posterior")
TRAIN = "--no-epoch-checkpoints --disable-validation"


class Node:
    """The steps. A rehearsal has no GPU, so it takes the small model and a few sentences."""

    def __init__(self, work: Path, rehearse: bool) -> None:
        self.rehearse = rehearse
        # A later bundle must not find an earlier one's code or corpus.
        packed = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.tar.gz")))
        self.work = work.resolve() / f"{zlib.crc32(packed):08x}"
        self.source, self.venv = self.work / "source", self.work / "venv"

    def python(self, *words: object, quiet: bool = False) -> None:
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        env |= {"PATH": f"{self.venv / 'bin'}:{env['PATH']}", "PYTHONUNBUFFERED": "1"}
        command = [str(word) for word in (self.venv / "bin" / "python", *words)]
        output = subprocess.DEVNULL if quiet else None
        subprocess.run(command, cwd=self.source, env=env, stdout=output, check=True)

    def install(self) -> None:
        if (self.work / "installed").exists():
            return
        shutil.rmtree(self.work, ignore_errors=True)
        for name in ("source", "corpus"):
            with tarfile.open(HERE / f"{name}.tar.gz") as archive:
                archive.extractall(self.work / name, filter="data")
        venv.create(self.venv, symlinks=True)
        packages = HERE / "packages"
        (pip,) = packages.glob("pip-*.whl")
        flags = "--isolated install --quiet --no-index --no-deps --no-build-isolation --no-compile"
        install = pip / "pip", *flags.split(), "--no-cache-dir", "--disable-pip-version-check"
        self.python(*install, *packages.glob("*.whl"))
        # Before torch is there, or fairseq would compile extensions that nothing here uses.
        self.python(*install, *packages.glob("*.tar.gz"), "--editable", self.source)
        (site_packages,) = self.venv.glob("lib/*/site-packages")
        ours = importlib.metadata.distributions(path=[str(site_packages)])
        lend("torch", site_packages, {package.name for package in ours})
        (self.work / "installed").touch()

    def tests(self) -> None:
        self.python("-m", "pytest", "-q", "-m", "cuda and not slow", "--timeout", 120, *TESTS)

    def decoding(self) -> None:
        data = self.work / "data" / "bin"
        if not data.exists():
            self.python("examples/stages/binarize.py", self.work / "corpus", data.parent)
        name = "small" if self.rehearse else "paper-size"
        checkpoint = self.work / name / "checkpoint_last.pt"
        if not checkpoint.exists():
            flags = f"{TRAIN} --distributed-world-size 1 {self.recipe(name)}".split()
            flags += ["--max-update", "50", "--cpu"] if self.rehearse else []
            train = "-m", "fairseq_cli.train", data, "--save-dir", checkpoint.parent
            self.python(*train, *flags, quiet=True)
        size = ["--sentences", "2"] if self.rehearse else ["--fp16", "--max-tokens", "8000"]
        self.python("benchmarks/speed/decoding.py", data, checkpoint, *size, "--work", "seq", "tok")

    def recipe(self, name: str) -> str:
        """The flags with which `make benchmark` trains that model."""
        code = f"import run; print(run.RECIPES[{name!r}])"
        command = [str(self.venv / "bin" / "python"), "-c", code]
        return subprocess.check_output(command, cwd=self.source / "benchmarks", text=True)

    def training(self) -> None:
        flags = "--only small --rounds 2" if self.rehearse else "--device cuda"
        self.python("benchmarks/speed/training.py", *flags.split())


def lend(name: str, site_packages: Path, present: set[str]) -> None:
    """Links one of this Python's packages and its dependencies, except those that are `present`.

    The machine's other packages stay out, since they may not agree with our versions.
    """
    try:
        package = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return  # a dependency for another system
    if package.name in present:
        return
    present.add(package.name)
    for top in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
        if not os.path.lexists(site_packages / top):
            (site_packages / top).symlink_to(str(package.locate_file(top)))
    for requirement in package.requires or ():
        if "extra ==" not in requirement:
            lend(re.split(r"[^\w.-]", requirement)[0], site_packages, present)


def check_machine(rehearse: bool) -> None:
    if sys.version_info[:2] != (3, 12) or sysconfig.get_platform() != "linux-x86_64":
        sys.exit("error: this bundle is for Python 3.12 on Linux and x86-64; run it with that")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit("error: this Python has no headers to compile with; install python3.12-dev")
    if importlib.util.find_spec("_lzma") is None:
        sys.exit("error: this Python was built without lzma, which unpacks NumPy; use another")
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # the bundle brings it
    try:
        import torch
    except ImportError:
        sys.exit(f"error: {sys.executable} has no torch; run this with the Python that has it")
    if not rehearse and not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} sees no GPU; --rehearse runs without one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=("install", *STEPS), default=STEPS)
    parser.add_argument("--work", type=Path, default=HERE / "work")
    parser.add_argument("--rehearse", action="store_true", help="in miniature, without a GPU")
    args = parser.parse_args()
    check_machine(args.rehearse)

    node, results = Node(args.work, args.rehearse), {}
    for step in ("install", *(step for step in STEPS if step in args.only)):
        print(f"\n== {step}, in {node.work}", flush=True)
        start = time.perf_counter()
        try:
            getattr(node, step)()
            result = "done"
        except subprocess.CalledProcessError:
            result = "FAILED"  # time on a GPU is scarce, so the other steps still run
        results[step] = result, time.perf_counter() - start
        if results["install"][0] != "done":
            break
    print("\n| Step | Result | Seconds |\n|---|---|--:|")
    for step, (result, seconds) in results.items():
        print(f"| {step} | {result} | {seconds:.0f} |")
    sys.exit(any(result != "done" for result, _ in results.values()))


if __name__ == "__main__":
    main()
