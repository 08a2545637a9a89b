"""A user's own function as a utility."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.protocol import Comparison, Matrix


class Custom:
    """Calls `function(candidates, references, source)` and checks what it returns.

    An exception in the function keeps its traceback, which its author needs.
    """

    def __init__(self, function: Callable[..., Any], label: str):
        try:
            with suppress(ValueError):  # a compiled function may have no signature
                inspect.signature(function, follow_wrapped=False).bind([], [], None)
        except TypeError as error:
            raise WumbrError(
                f"{label} must take the arguments (candidates, references, source): {error}"
            ) from None
        self._function = function
        self._label = label

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        return [self._matrix(each) for each in batch]

    def _matrix(self, comparison: Comparison) -> Matrix:
        shape = len(comparison.candidates), len(comparison.references)
        result = self._function(
            list(comparison.candidates), list(comparison.references), comparison.source
        )
        rule = f"{self._label} must return a candidates × references matrix of finite numbers"
        try:
            matrix = np.asarray(result, dtype=np.float64).copy()
        except (RuntimeError, TypeError, ValueError) as error:
            raise WumbrError(f"{rule}: {error}") from None
        if matrix.shape != shape:
            raise WumbrError(f"{rule}; it returned shape {matrix.shape} instead of {shape}")
        if not np.isfinite(matrix).all():
            raise WumbrError(f"{rule}; it returned NaN or infinity")
        return matrix


def import_function(name: str, label: str) -> Callable[..., Any]:
    """Find `module:callable` among the installed modules, or else in the working directory."""
    module, _, attribute = name.partition(":")
    # Installed commands, unlike `python -m`, do not look in the working directory.
    sys.path.append(folder := os.getcwd())
    try:
        function = attrgetter(attribute)(importlib.import_module(module))
    except (AttributeError, ImportError, SyntaxError) as error:
        raise WumbrError(
            f"{label} cannot be loaded: {error}; the module must be installed, on PYTHONPATH "
            "or in the working directory"
        ) from None
    finally:
        sys.path.remove(folder)
    if not callable(function):
        raise WumbrError(f"{label} is not callable; name a function")
    return function
