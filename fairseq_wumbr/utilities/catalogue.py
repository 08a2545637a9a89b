"""The built-in utilities, each declared once. Nothing heavy is imported until one is built."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fairseq_wumbr.utilities.protocol import Utility

DEFAULT_COMET_MODEL = "Unbabel/wmt22-comet-da"


@dataclass(frozen=True)
class BuildOptions:
    """What a utility may need. `tokenize_flag` is how a message spells that option."""

    tokenize: str = "13a"
    tokenize_flag: str = "--tokenize"
    comet_model: str = DEFAULT_COMET_MODEL
    threads: int | None = None
    device: str | None = None


@dataclass(frozen=True)
class Entry:
    """`options` names the settings that change this utility's values.

    The expected values of a `costly` one are kept in the pool file, so they are computed once.
    """

    build: Callable[[BuildOptions], Utility]
    options: tuple[str, ...] = ()
    needs_source: bool = False
    costly: bool = False


def _bleu(options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.lexical import Bleu

    return Bleu(options.tokenize, options.threads, options.tokenize_flag)


def _chrf(options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.lexical import Chrf

    return Chrf(words=False, threads=options.threads)


def _chrf_plus_plus(options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.lexical import Chrf

    return Chrf(words=True, threads=options.threads)


def _comet(options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.comet import Comet

    return Comet(options.comet_model, options.device)


def _edit_rate(name: str, options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.edit_rates import EDIT_RATES

    return EDIT_RATES[name](options.threads)


def _exact(_options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.lexical import ExactMatch

    return ExactMatch()


UTILITIES = {
    "bleu": Entry(_bleu, options=("tokenize",)),
    "chrf": Entry(_chrf),
    "chrf++": Entry(_chrf_plus_plus),
    "comet": Entry(_comet, options=("comet_model",), needs_source=True, costly=True),
    "exact": Entry(_exact),
    "ter": Entry(partial(_edit_rate, "ter")),
    "wer": Entry(partial(_edit_rate, "wer")),
    "cer": Entry(partial(_edit_rate, "cer")),
}
