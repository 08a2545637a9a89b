"""The built-in utilities and scorers, each declared once.

Nothing heavy is imported until one is built.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from fairseq_wumbr.core.errors import WumbrError

if TYPE_CHECKING:
    from fairseq_wumbr.utilities.embedding import SentenceEncoder
    from fairseq_wumbr.utilities.protocol import Scorer, Utility

DEFAULT_COMET_MODEL = "Unbabel/wmt22-comet-da"
DEFAULT_QE_MODEL = "Unbabel/wmt22-cometkiwi-da"
DEFAULT_EMBEDDING_MODEL = "sentence-transformers/LaBSE"
DEFAULT_BERTSCORE_MODEL = "google-bert/bert-base-multilingual-cased"
MBRS_PREFIX = "mbrs:"


@dataclass(frozen=True)
class BuildOptions:
    """What a utility may need. `tokenize_flag` is how a message spells that option.
    With `asian`, TER and WER split words that have no spaces between them.

    What is built from one set of options is kept in `built`, so no model is loaded twice.
    """

    tokenize: str = "13a"
    tokenize_flag: str = "--tokenize"
    comet_model: str = DEFAULT_COMET_MODEL
    threads: int | None = None
    device: str | None = None
    cometqe_model: str = DEFAULT_QE_MODEL
    embedding_model: str = DEFAULT_EMBEDDING_MODEL
    bertscore_model: str = DEFAULT_BERTSCORE_MODEL
    mbrs_config: str | None = None
    neural_precision: str = "float32"
    asian: bool = False
    built: dict[str, Utility | Scorer] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def sentence_encoder(self) -> SentenceEncoder:
        from fairseq_wumbr.utilities.embedding import SentenceEncoder

        return SentenceEncoder(self.embedding_model, self.device, self.neural_precision)


@dataclass(frozen=True)
class Entry:
    """`options` names the settings that change its values. A `scorer` reads no references.

    The values of a `costly` one are kept in the pool file, so they are computed once.
    """

    build: Callable[[BuildOptions], Utility | Scorer]
    options: tuple[str, ...] = ()
    needs_source: bool = False
    costly: bool = False
    scorer: bool = False


def _bleu(options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.lexical import Bleu

    return Bleu(options.tokenize, options.threads, options.tokenize_flag)


def _chrf(options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.lexical import Chrf

    return Chrf(words=False, threads=options.threads)


def _chrf_plus_plus(options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.lexical import Chrf

    return Chrf(words=True, threads=options.threads)


def _edit_rate(name: str, options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.edit_rates import EDIT_RATES

    return EDIT_RATES[name](options.threads, options.asian)


def _exact(_options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.lexical import ExactMatch

    return ExactMatch()


def _comet(options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.comet import Comet

    return Comet(options.comet_model, options.device, options.neural_precision)


def _cometqe(options: BuildOptions) -> Scorer:
    from fairseq_wumbr.utilities.comet import CometQe

    return CometQe(options.cometqe_model, options.device, options.neural_precision)


def _bertscore(options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.bertscore import BertScore

    return BertScore(options.bertscore_model, options.device, options.neural_precision)


def _embedding(options: BuildOptions) -> Utility:
    from fairseq_wumbr.utilities.embedding import Embedding

    return Embedding(options.sentence_encoder)


def _similarity(options: BuildOptions) -> Scorer:
    from fairseq_wumbr.utilities.embedding import Similarity

    return Similarity(options.sentence_encoder)


def _mbrs(name: str, options: BuildOptions) -> Utility | Scorer:
    from fairseq_wumbr.utilities.mbrs_metrics import load_mbrs

    return load_mbrs(name, options.mbrs_config, options.device, options.neural_precision)


def _neural(build: Callable[[BuildOptions], Utility | Scorer], option: str, **kind: bool) -> Entry:
    return Entry(build, options=(option, "neural_precision"), costly=True, **kind)


UTILITIES = {
    "bleu": Entry(_bleu, options=("tokenize",)),
    "chrf": Entry(_chrf),
    "chrf++": Entry(_chrf_plus_plus),
    "comet": _neural(_comet, "comet_model", needs_source=True),
    "exact": Entry(_exact),
    "ter": Entry(partial(_edit_rate, "ter")),
    "wer": Entry(partial(_edit_rate, "wer")),
    "cer": Entry(partial(_edit_rate, "cer")),
    "embedding": _neural(_embedding, "embedding_model"),
    "bertscore": _neural(_bertscore, "bertscore_model"),
    "similarity": _neural(_similarity, "embedding_model", needs_source=True, scorer=True),
    "cometqe": _neural(_cometqe, "cometqe_model", needs_source=True, scorer=True),
}


# The options that belong to one utility or another.
UTILITY_OPTIONS = (
    "tokenize",
    "comet_model",
    "embedding_model",
    "bertscore_model",
    "cometqe_model",
    "mbrs_config",
    "neural_precision",
)


def entry_of(name: str) -> Entry | None:
    """Of a name in `UTILITIES`, or of `mbrs:NAME`."""
    if not name.startswith(MBRS_PREFIX):
        return UTILITIES.get(name)
    metric = name.removeprefix(MBRS_PREFIX)
    return _neural(
        partial(_mbrs, metric),
        "mbrs_config",
        needs_source=metric in ("comet", "cometkiwi", "xcomet"),
        scorer=metric == "cometkiwi",
    )


# The grammar of utility names: `chrf`, `bleu:0.5,chrf:0.5`, `module:callable`, `none`.


_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_FUNCTION = re.compile(f"{_DOTTED}:{_DOTTED}")


@dataclass(frozen=True)
class Term:
    """One utility of a mix. `function` is set when the caller passed the callable itself."""

    name: str
    weight: float = 1.0
    function: Callable[..., Any] | None = None


def is_function_name(name: str) -> bool:
    """Whether `name` has the form `module:callable`."""
    return _FUNCTION.fullmatch(name) is not None


def is_users_function(name: str) -> bool:
    """Whether using `name` imports the user's code. `mbrs:NAME` only has the same form."""
    return is_function_name(name) and entry_of(name) is None


def parse_utility(utility: str | Callable[..., Any], flag: str) -> tuple[Term, ...]:
    """The terms of a utility, sorted by name; none for `none`. Errors name `flag`."""
    if callable(utility):
        named = utility if hasattr(utility, "__qualname__") else type(utility)
        return (Term(f"{named.__module__}:{named.__qualname__}", function=utility),)
    if utility == "none":
        return ()
    terms = [_parse_term(text.strip(), flag) for text in utility.split(",")]
    if len({term.name for term in terms}) < len(terms):
        raise WumbrError(f"{flag} {utility} names a utility twice; give each once")
    if not any(term.weight for term in terms):
        raise WumbrError(f"{flag} {utility} is always zero; give a weight that is not")
    return tuple(sorted(terms, key=lambda term: term.name))


def _parse_term(text: str, flag: str) -> Term:
    name, colon, weight = text.rpartition(":")
    # A user's module may be called as one of our utilities is, as in `embedding:cosine`.
    if not colon or (is_function_name(text) and (name not in UTILITIES or _number(weight) is None)):
        name, weight = text, "1"
    if not (name in UTILITIES or is_function_name(name)):
        raise WumbrError(
            f"{flag}: unknown utility {text!r}; use {', '.join(UTILITIES)}, mbrs:NAME, a mix such "
            "as bleu:0.5,chrf:0.5, module:callable, or none"
        )
    value = _number(weight)
    if value is None or not math.isfinite(value):
        raise WumbrError(f"{flag}: the weight in {text!r} must be a finite number")
    return Term(name, value)


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
