"""A user's own function, as a utility or as a scorer of candidates."""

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
from fairseq_wumbr.utilities.protocol import Comparison, Matrix, Query


class Custom:
    """Calls `function(candidates, references, source)` and checks what it returns.

    An exception in the function keeps its traceback, which its author needs.
    """

    def __init__(self, function: Callable[..., Any], label: str):
        if error := _call_error(function, [], [], None):
            raise WumbrError(
                f"{label} must take the arguments (candidates, references, source), or as a scorer "
                f"(candidates, source): {error}"
            )
        self._function = function
        self._label = label

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        return [self._matrix(each) for each in batch]

    def _matrix(self, comparison: Comparison) -> Matrix:
        shape = len(comparison.candidates), len(comparison.references)
        result = self._function(
            list(comparison.candidates), list(comparison.references), comparison.source
        )
        requirement = (
            f"{self._label} must return a candidates × references matrix of finite numbers"
        )
        return _checked_array(result, shape, requirement)


class CustomScorer:
    """Calls `function(candidates, source)`, which needs no references."""

    def __init__(self, function: Callable[..., Any], label: str):
        self._function = function
        self._label = label

    @staticmethod
    def suits(function: Callable[..., Any]) -> bool:
        """Whether `function` takes two arguments. One that can also take three is a utility."""
        return bool(_call_error(function, [], [], None)) and not _call_error(function, [], None)

    def scores(self, batch: Sequence[Query]) -> list[Matrix]:
        requirement = f"{self._label} must return one finite number for each candidate"
        return [
            _checked_array(
                self._function(list(each.candidates), each.source),
                (len(each.candidates),),
                requirement,
            )
            for each in batch
        ]


def _call_error(function: Callable[..., Any], *arguments: object) -> str | None:
    """Why `function` cannot be called with `arguments`, if it cannot."""
    try:
        with suppress(ValueError):  # a compiled function may have no signature
            inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        return str(error)
    return None


def _checked_array(result: object, shape: tuple[int, ...], requirement: str) -> Matrix:
    try:
        values = np.asarray(result, dtype=np.float64).copy()
    except (RuntimeError, TypeError, ValueError) as error:
        raise WumbrError(f"{requirement}: {error}") from None
    if values.shape != shape:
        raise WumbrError(f"{requirement}; it returned shape {values.shape} instead of {shape}")
    if not np.isfinite(values).all():
        raise WumbrError(f"{requirement}; it returned NaN or infinity")
    return values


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
