"""Takes the training machine's paths out of the settings of a checkpoint that is to be passed on.

fairseq stores every flag, often several times, so they are found by their look and not by name.
"""

import copy
import re
from argparse import Namespace
from pathlib import PureWindowsPath
from typing import Any

from omegaconf import Node

# fairseq would take an empty one of these for the working directory, or for an address.
_NONE_WHEN_UNSET = re.compile(r"user_dir|load_pretrained_\w+|distributed_init_method")

# How one starts: /home, ~/data, file:///shared or C:\data. The // of https:// is none.
_START = r"(?:/(?!/)\S|~\w*/|(?:file|tcp)://|[A-Za-z]:\\)"
# Inside a table that is stored as text, such as --extra-data "{'mono': '/data/mono'}".
_QUOTED_PATH = re.compile(rf"""(['"]){_START}[^'"]*\1""")
_PATH = re.compile(rf"^//|(?:^|[\s:,=]){_START}")


def without_paths(settings: Any) -> Any:
    """A copy of a checkpoint's `cfg` or `args`."""
    return _cleaned("", copy.deepcopy(settings))


def _cleaned(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return _cleaned_text(name, value)
    if isinstance(value, list | tuple):
        return type(value)(_cleaned(name, item) for item in value)
    if isinstance(value, dict):
        return {key: _cleaned(str(key), item) for key, item in value.items()}
    if isinstance(value, Namespace):
        vars(value).update(_cleaned(name, vars(value)))
    elif isinstance(value, Node):
        # Not through omegaconf's methods, which would resolve interpolations.
        for part in vars(value).keys() & {"_content", "_val"}:
            vars(value)[part] = _cleaned(name, vars(value)[part])
    return value


def _cleaned_text(name: str, text: str) -> str | None:
    text = _QUOTED_PATH.sub(r"\1\1", text)
    if not _PATH.search(text):
        return text
    if name == "data":
        # By its last name, such as data-bin, `wumbr translate` finds that folder near the export.
        return PureWindowsPath(re.split(r"(?<=..):", text)[0]).name  # splits at / and at \
    return None if _NONE_WHEN_UNSET.fullmatch(name) else ""
