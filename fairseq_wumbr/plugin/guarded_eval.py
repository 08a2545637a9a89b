"""Restricts fairseq's `eval` to literals while it builds a model from a checkpoint.

`check_settings` knows the dangerous settings by name. This stops a value that gets to `eval` under
another name: through hydra, an architecture's defaults, or a third party's use of `eval_str_list`.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.stored_settings import is_literal

_one_thread = threading.RLock()


@contextmanager
def literals_only(origin: str) -> Iterator[None]:
    """`origin` names the checkpoint. A module's own global hides the built-in from it alone."""
    with _one_thread:
        modules = [each for name, each in sys.modules.copy().items() if name.startswith("fairseq.")]
        # One checkpoint can load another, and the outer guard then stays.
        guarded = {each for each in modules if each is not None and "eval" not in vars(each)}
        for module in guarded:
            vars(module)["eval"] = partial(_eval_literal, origin)
        try:
            yield
        finally:
            for module in guarded:
                del vars(module)["eval"]


def _eval_literal(origin: str, source: object) -> object:
    if not isinstance(source, str):
        raise TypeError("eval() takes text")  # `eval_bool` counts on this error
    if not is_literal(source):
        raise WumbrError(
            f"{origin}: one of its settings, {source[:60]!r}, is not a small literal, and fairseq"
            " would run it as code, so it was not loaded; get the file again from a source that"
            " you trust, or check --model-overrides"
        )
    return eval(source.strip(), {"__builtins__": {}})
