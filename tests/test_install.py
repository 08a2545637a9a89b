"""The package as users install it, and the hook that lets fairseq start."""

import ast
import os
import shutil
import sys
import sysconfig
from argparse import Namespace

import pytest
from fairseq import utils
from harness import ROOT, run
from training_rig import IVON, command_line, corpus  # noqa: F401

import fairseq_wumbr

DECODE = "--dataset-impl raw -s src -t tgt --mbr-aggregation seq --beam 2 --max-len-b 5 --cpu"
PARSE = """
import sys
from fairseq import options
sys.argv[1:] = ["data", "--user-dir", {!r}, "--path", "a.pt", "--mbr-aggregation", "seq"]
args = options.parse_args_and_arch(options.get_generation_parser())
assert args.task == "translation_mbr"
"""


def python(code, **options):
    return run(sys.executable, "-c", code, **options)


def copy_of_the_tree(folder):
    leftovers = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "runs", "__pycache__")
    return shutil.copytree(ROOT, folder, ignore=leftovers)


def train_and_decode(interpreter, data, folder, updates=(2,)):
    def fairseq(command, *words):
        words = ("-m", f"fairseq_cli.{command}", *words)
        done = run(interpreter, *words, cwd=folder)
        return done.stdout + done.stderr

    for count in updates:
        log = fairseq("train", *command_line(data, "model", f"{IVON} --max-update {count}"))
    printed = fairseq("generate", data, "--path", "model/checkpoint_last.pt", *DECODE.split())
    assert printed.count("\nD-") == 8 and "using the mean of" in printed
    return log


def test_the_wheel_trains_and_decodes_from_any_folder(corpus, tmp_path):  # noqa: F811
    source, venv = copy_of_the_tree(tmp_path / "fairseq_wumbr"), tmp_path / "venv"
    pip = (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    interpreter = venv / "bin" / "python"
    run(*pip, "--python", interpreter, "install", "--no-deps", *tmp_path.glob("*.whl"))
    # This lends our dependencies. Python reads no .pth there, so the editable install stays out.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    (tmp_path / "elsewhere").mkdir()
    train_and_decode(interpreter, corpus, tmp_path / "elsewhere")
    found = run(venv / "bin" / "wumbr", "user-dir").stdout.strip()
    assert os.path.samefile(found, packages / "fairseq_wumbr")
    # Beside a clone, the name is its root. Its own code wins, and finds the installed kernels.
    code = PARSE.format("fairseq_wumbr") + "print(sys.modules['fairseq_wumbr'].__file__)"
    loaded = run(interpreter, "-c", code, cwd=tmp_path).stdout.splitlines()[-1]
    assert os.path.samefile(loaded, source / "fairseq_wumbr" / "__init__.py")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12"])
def test_a_git_url_installs_in_an_empty_environment(version, corpus, tmp_path):  # noqa: F811
    base = shutil.which(f"python{version}")
    if base is None or run(base, "--version", check=False).returncode:
        pytest.skip(f"needs python{version} on PATH")
    interpreter = tmp_path / "venv" / "bin" / "python"
    run(base, "-m", "venv", tmp_path / "venv")
    run(interpreter, "-m", "pip", "install", "pip<24.1")
    run(interpreter, "-m", "pip", "install", "torch==2.13.0", f"git+{ROOT.as_uri()}")
    assert "Loaded checkpoint" in train_and_decode(interpreter, corpus, tmp_path, updates=(2, 4))
    shutil.rmtree(tmp_path / "venv")  # several GB


def test_every_spelling_of_user_dir_after_the_core_was_imported(tmp_path):
    package = ROOT / "fairseq_wumbr"
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "fairseq_wumbr").symlink_to(package)
    spellings = ["fairseq_wumbr", os.path.relpath(package, tmp_path), str(package), f"{package}/"]
    code = "import sys, fairseq_wumbr\nassert 'torch' not in sys.modules\n"
    code += "".join(map(PARSE.format, [*spellings, "links/fairseq_wumbr", "typo/fairseq_wumbr"]))
    done = python(code, cwd=tmp_path, check=False)
    assert done.stderr.splitlines()[-1].startswith("error: --user-dir typo/fairseq_wumbr is not")


def test_a_user_dir_that_is_not_the_imported_copy_is_an_error(tmp_path):
    (other := tmp_path / "fairseq_wumbr").mkdir()
    (other / "__init__.py").touch()
    with pytest.raises(SystemExit, match=f"--user-dir is {other}, but the copy in .* first"):
        utils.import_user_module(Namespace(user_dir=str(other)))


@pytest.mark.parametrize(
    ("command", "flag"),
    [("fairseq-generate", "--posterior-temperature"), ("fairseq-train", "--ess")],
)
def test_help_lists_our_flags(command, flag):
    assert flag in run(command, "--user-dir", "./fairseq_wumbr/", "--help", cwd=ROOT).stdout


OWN_OPTIMIZER = """
from fairseq import optim
@optim.register_optimizer({!r})
class Own(optim.LegacyFairseqOptimizer): pass
"""
COMMANDS = """
import sys
from fairseq import options
def parse(parser, line):
    sys.argv[1:] = line.split()
    args = options.parse_args_and_arch(parser())
    print(getattr(args, "beam", args.optimizer), args.task, "fairseq_wumbr" in sys.modules)
parse(options.get_generation_parser, "data --path a.pt --user-dir own")
parse(options.get_training_parser, "data --arch lstm --optimizer=ivon --user-dir own")
parse(options.get_generation_parser, "data --path a.pt --beam 3 --mbr-rule=builtin --user-dir own")
"""


@pytest.mark.parametrize(("own", "loaded_by_ivon"), [("other", True), ("ivon", False)])
def test_only_our_flags_load_the_plugin_beside_a_user_dir(own, loaded_by_ivon, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "__init__.py").write_text(OWN_OPTIMIZER.format(own))
    expected = ["5 translation False", f"ivon translation {loaded_by_ivon}"]
    if loaded_by_ivon:
        assert python(COMMANDS, cwd=tmp_path).stdout.splitlines() == [
            *expected,
            "3 translation_mbr True",
        ]
    else:
        training_only = COMMANDS.rstrip().rpartition("\n")[0]
        assert python(training_only, cwd=tmp_path).stdout.splitlines() == expected


def test_the_hook_imports_nothing_and_can_be_switched_off():
    code = "import sys; print(*sys.modules, *map(type, sys.meta_path))"
    on, off = (python(code, env={"WUMBR_NO_HOOK": value}).stdout for value in ("", "1"))
    assert set(on.split()) - set(off.split()) == {"'fairseq_wumbr_hook.Finder'>"}
    assert [name for name in on.split() if name.startswith("fairseq")] == ["fairseq_wumbr_hook"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="older Pythons allow mutable defaults")
def test_the_hook_leaves_other_dataclasses_alone():
    code = """
import dataclasses, hydra.conf
@dataclasses.dataclass
class Inner: pass
@dataclasses.dataclass
class Outer: inner: Inner = Inner()
"""
    assert "mutable default <class '__main__.Inner'>" in python(code, check=False).stderr


def test_only_the_plugin_imports_fairseq():
    def imports_fairseq(path):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        names = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        names += [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names]
        return any(name.partition(".")[0] in ("fairseq", "fairseq_cli") for name in names)

    package = ROOT / "fairseq_wumbr"
    importers = filter(imports_fairseq, package.rglob("*.py"))
    assert {path.relative_to(package).parts[0] for path in importers} == {"plugin"}


def test_every_public_name_exists():
    assert [getattr(fairseq_wumbr, name).__name__ for name in fairseq_wumbr.__all__] == (
        fairseq_wumbr.__all__
    )
