"""Loads the plugin when a fairseq command names it, one of its flags, or an imported model."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

PLUGIN = "fairseq_wumbr"

# How the names of our decoding flags begin.
DECODING_FLAGS = ("--mbr-", "--posterior-samples", "--posterior-temperature", "--sampling-epsilon")


def import_user_module(stock: Callable[[Any], None], args: Any) -> None:
    """Wraps fairseq's `import_user_module`, which runs before parsing, and in each worker."""
    given = getattr(args, "user_dir", None)
    if given is not None and os.path.basename(os.path.abspath(given)) == PLUGIN:
        _import_named_copy(stock, given)
        return
    stock(args)
    if _needs_plugin(sys.argv[1:], args):
        importlib.import_module(f"{PLUGIN}.plugin")


def import_for_keywords(keywords: Iterable[str]) -> bool:
    """Load the plugin if one of the hub interface's `keywords` is ours. True if that was new."""
    flags = ("--" + keyword.replace("_", "-") for keyword in keywords)
    is_ours = any(flag.startswith(DECODING_FLAGS) for flag in flags)
    if not is_ours or f"{PLUGIN}.plugin" in sys.modules:
        return False
    importlib.import_module(f"{PLUGIN}.plugin")
    return True


def _needs_plugin(words: Sequence[str], args: Any) -> bool:
    from fairseq.optim import OPTIMIZER_REGISTRY

    if any(word.startswith(DECODING_FLAGS) for word in words):
        return True
    if _has_option(words, "--task", "translation_mbr") or _names_imported_model(words):
        return True
    if "ivon" in OPTIMIZER_REGISTRY:  # the user's own --user-dir may have an optimizer of that name
        return False
    return _has_option(words, "--optimizer", "ivon") or _configured_optimizer(args) == "ivon"


def _has_option(words: Sequence[str], flag: str, value: str) -> bool:
    return f"{flag}={value}" in words or (flag, value) in pairwise(words)


def _names_imported_model(words: Sequence[str]) -> bool:
    """Whether a command has `--path`, and a checkpoint or a data folder with a `wumbr.json`."""
    if not any(word.partition("=")[0] == "--path" for word in words):
        return False
    paths = [path for word in words for path in word.removeprefix("--path=").split(os.pathsep)]
    folders = (os.path.dirname(path) if os.path.isfile(path) else path for path in paths)
    return any(os.path.isfile(os.path.join(folder, "wumbr.json")) for folder in folders)


def _configured_optimizer(args: Any) -> str | None:
    """fairseq-hydra-train has no flags. It passes the group `common` of its configuration."""
    whole = args._get_parent() if hasattr(type(args), "_get_parent") else None
    if whole is None or "optimizer" not in whole:
        return None
    return getattr(whole["optimizer"], "_name", None)


def _import_named_copy(stock: Callable[[Any], None], given: str) -> None:
    """Make `--user-dir fairseq_wumbr` work from any folder, however it is spelled."""
    # A clone has the package's name too, and would import as an empty namespace package.
    inner = os.path.join(given, PLUGIN)
    folder = inner if os.path.isfile(os.path.join(inner, "__init__.py")) else given
    is_package = os.path.isfile(os.path.join(folder, "__init__.py"))
    if not is_package and os.path.normpath(given) != PLUGIN:
        raise SystemExit(
            f"error: --user-dir {given} is not the plugin's folder; "
            f"give --user-dir {PLUGIN}, or the path that `wumbr user-dir` prints"
        )
    if is_package and PLUGIN not in sys.modules:
        stock(argparse.Namespace(user_dir=folder))
    loaded = importlib.import_module(PLUGIN).__path__[0]
    # The bare name stands for whichever copy is installed.
    if is_package and given != PLUGIN and not _is_same_code(loaded, folder):
        raise SystemExit(
            f"error: --user-dir is {given}, but the copy in {loaded} was imported first; drop the"
            " flag, or put the folder that holds your copy first in PYTHONPATH"
        )


def _is_same_code(one: str, other: str) -> bool:
    """A checkout and the copy that was installed from it serve equally well."""
    from pathlib import Path  # not at the top, since every Python program imports this module

    def code(folder: str) -> dict[Path, bytes]:
        return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.py")}

    return os.path.samefile(one, other) or code(one) == code(other)
