"""Carries `--patience` across a restart. Stock fairseq starts counting again.

fairseq keeps the count as attributes of the function `should_stop_early`.
"""

import sys
from collections.abc import Mapping
from typing import Any

KEY = "early_stopping"


def _counter() -> dict[str, Any]:
    # Under `python -m fairseq_cli.train`, as torchrun starts it, that module is `__main__`.
    for module in ("__main__", "fairseq_cli.train"):
        if function := getattr(sys.modules.get(module), "should_stop_early", None):
            return vars(function)
    return {}


def runs_without_progress() -> int:
    return _counter().get("num_runs", 0)


def save(extra_state: dict[str, Any]) -> None:
    extra_state[KEY] = dict(_counter())


def restore(extra_state: Mapping[str, Any]) -> None:
    saved = extra_state.get(KEY, {})
    _counter().update({name: saved[name] for name in ("best", "num_runs") if name in saved})
