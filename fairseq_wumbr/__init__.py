"""IVON training and uncertainty-aware MBR decoding for stock fairseq.

The names in `__all__` are the public API. Each is imported on first use, so that reranking does
not wait for torch, nor drawing from a posterior for fairseq.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fairseq_wumbr.core.decision import Confidence, Decision, Span, Translation, Word
    from fairseq_wumbr.core.errors import WumbrError
    from fairseq_wumbr.core.pool import Hypothesis, Pool
    from fairseq_wumbr.mbr.reranker import Reranker, rerank
    from fairseq_wumbr.mbr.settings import Settings
    from fairseq_wumbr.plugin.generation.translator import Translator
    from fairseq_wumbr.posterior.checkpoint import load_posterior
    from fairseq_wumbr.posterior.foreign import posterior_from_ivon
    from fairseq_wumbr.posterior.gaussian import Posterior

__all__ = [
    "Confidence",
    "Decision",
    "Hypothesis",
    "Pool",
    "Posterior",
    "Reranker",
    "Settings",
    "Span",
    "Translation",
    "Translator",
    "Word",
    "WumbrError",
    "load_posterior",
    "posterior_from_ivon",
    "rerank",
]

_MODULES = {
    "Confidence": "core.decision",
    "Decision": "core.decision",
    "Hypothesis": "core.pool",
    "Pool": "core.pool",
    "Posterior": "posterior.gaussian",
    "Reranker": "mbr.reranker",
    "Settings": "mbr.settings",
    "Span": "core.decision",
    "Translation": "core.decision",
    "Translator": "plugin.generation.translator",
    "Word": "core.decision",
    "WumbrError": "core.errors",
    "load_posterior": "posterior.checkpoint",
    "posterior_from_ivon": "posterior.foreign",
    "rerank": "mbr.reranker",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fairseq_wumbr.core.host_logging import leaving_logging_alone

    with leaving_logging_alone():
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


# `--user-dir` imports this file, and must register our optimizer and task. `wumbr rerank` imports
# it too, and must not wait for fairseq. If fairseq comes later, the start-up hook registers them.
if "fairseq" in sys.modules:
    importlib.import_module("fairseq_wumbr.plugin")
