"""The built-in utilities and scorers: their options, their names, and how each is built.

A utility's module is imported only when it is built, so that `--help` stays quick.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.options import declared_options, option

if TYPE_CHECKING:
    from fairseq_wumbr.utilities.embedding import SentenceEncoder
    from fairseq_wumbr.utilities.protocol import Scorer, Utility

DEFAULT_COMET_MODEL = "Unbabel/wmt22-comet-da"
DEFAULT_QE_MODEL = "Unbabel/wmt22-cometkiwi-da"
DEFAULT_EMBEDDING_MODEL = "sentence-transformers/LaBSE"
DEFAULT_BERTSCORE_MODEL = "google-bert/bert-base-multilingual-cased"
MBRS_PREFIX = "mbrs:"
#: In an option's `read_by`, this stands for every utility that runs a neural model.
ALL_NEURAL = "all neural utilities"


@dataclass(frozen=True, kw_only=True)
class UtilitySettings:
    """The options of the utilities. `Settings` inherits them, so a new one needs only its field."""

    tokenize: str | None = option(
        None,
        "sacreBLEU's tokenizer for BLEU (default: 13a, or the one that the text's script needs)",
        metavar="NAME",
        read_by=("bleu",),
        signed="always",
        signature_key="tok",
    )
    comet_model: str = option(
        DEFAULT_COMET_MODEL,
        f"the model for comet: a hub name or a local checkpoint (default: {DEFAULT_COMET_MODEL})",
        metavar="MODEL",
        read_by=("comet",),
        signed="always",
        signature_key="comet",
    )
    embedding_model: str = option(
        DEFAULT_EMBEDDING_MODEL,
        "the sentence-transformers model for embedding and similarity: a hub name or a folder "
        f"(default: {DEFAULT_EMBEDDING_MODEL})",
        metavar="MODEL",
        read_by=("embedding", "similarity"),
        signed="always",
        signature_key="embedding",
    )
    bertscore_model: str = option(
        DEFAULT_BERTSCORE_MODEL,
        "the encoder for bertscore: a hub name or a folder. Add :LAYER to choose its layer, which "
        f"is required except for the common BERT models (default: {DEFAULT_BERTSCORE_MODEL})",
        metavar="MODEL",
        read_by=("bertscore",),
        signed="always",
        signature_key="bertscore",
    )
    cometqe_model: str = option(
        DEFAULT_QE_MODEL,
        "the model for cometqe: a COMET model that can score without references "
        f"(default: {DEFAULT_QE_MODEL}, which is gated: accept its licence on the Hugging Face "
        "hub, and log in)",
        metavar="MODEL",
        read_by=("cometqe",),
        signed="always",
        signature_key="cometqe",
    )
    mbrs_config: str | None = option(
        None,
        "the settings for mbrs:NAME, named as in that metric's Config class",
        metavar="KEY=VALUE,...",
        read_by=("mbrs",),
        signature_key="mbrs",
    )
    neural_precision: str = option(
        "float32",
        "the precision in which neural utilities and scorers run their encoders (default: float32)",
        choices=("float32", "bfloat16", "float16"),
        read_by=(ALL_NEURAL,),
        signature_key="neural",
    )


UTILITY_OPTIONS = declared_options(UtilitySettings)


@dataclass(frozen=True, kw_only=True)
class BuildOptions(UtilitySettings):
    """What utilities are built from: their options, and what one run has settled on."""

    #: The tokenizer that the user named, or else the one that the text's script needs.
    tokenize: str = "13a"
    #: How an error spells that option.
    tokenize_flag: str = "--tokenize"
    #: Whether TER and WER split words that have no spaces between them.
    asian: bool = False
    threads: int | None = None
    device: str | None = None
    #: What has been built from these options, by name, so that no model is loaded twice.
    built: dict[str, Utility | Scorer] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def sentence_encoder(self) -> SentenceEncoder:
        """The model that `embedding` and `similarity` share."""
        from fairseq_wumbr.utilities.embedding import SentenceEncoder

        return SentenceEncoder(self.embedding_model, self.device, self.neural_precision)


@dataclass(frozen=True)
class Entry:
    """How to build a utility, and what must be known about it before it is built."""

    build: Callable[[BuildOptions], Utility | Scorer]
    needs_source: bool = False
    #: It runs a neural model. That is slow, so a pool file keeps its values for later runs.
    neural: bool = False
    #: It is a `Scorer`, which reads no references.
    scorer: bool = False
    #: It counts edits of words, and so reads `BuildOptions.asian`.
    word_edits: bool = False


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


UTILITIES = {
    "bleu": Entry(_bleu),
    "chrf": Entry(_chrf),
    "chrf++": Entry(_chrf_plus_plus),
    "comet": Entry(_comet, neural=True, needs_source=True),
    "exact": Entry(_exact),
    "ter": Entry(partial(_edit_rate, "ter"), word_edits=True),
    "wer": Entry(partial(_edit_rate, "wer"), word_edits=True),
    "cer": Entry(partial(_edit_rate, "cer")),
    "embedding": Entry(_embedding, neural=True),
    "bertscore": Entry(_bertscore, neural=True),
    "similarity": Entry(_similarity, neural=True, needs_source=True, scorer=True),
    "cometqe": Entry(_cometqe, neural=True, needs_source=True, scorer=True),
}


def entry_of(name: str) -> Entry | None:
    """The entry for a name in `UTILITIES` or for `mbrs:NAME`. None for any other name."""
    if not name.startswith(MBRS_PREFIX):
        return UTILITIES.get(name)
    metric = name.removeprefix(MBRS_PREFIX)
    return Entry(
        partial(_mbrs, metric),
        neural=True,
        needs_source=metric in ("comet", "cometkiwi", "xcomet"),
        scorer=metric == "cometkiwi",
    )


@lru_cache(maxsize=256)
def options_read_by(name: str) -> tuple[str, ...]:
    """The options that change the values of the utility or scorer `name`."""
    entry = entry_of(name)
    if entry is None:
        return ()
    readers = {"mbrs" if name.startswith(MBRS_PREFIX) else name}
    if entry.neural:
        readers.add(ALL_NEURAL)
    return tuple(key for key, each in UTILITY_OPTIONS.items() if readers.intersection(each.read_by))


def depends_on_script(name: str) -> bool:
    """Whether the utility `name` splits text into words in a way that depends on its script."""
    entry = entry_of(name)
    return entry is not None and (entry.word_edits or "tokenize" in options_read_by(name))


# How users write a utility: `chrf`, the mix `bleu:0.5,chrf:0.5`, `module:callable`, or `none`.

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
    """Whether using `name` imports the user's code. `mbrs:NAME` looks alike, but does not."""
    return is_function_name(name) and entry_of(name) is None


def parse_utility(utility: str | Callable[..., Any], flag: str) -> tuple[Term, ...]:
    """The terms of a utility, sorted by name. `none` has no terms. Errors name `flag`."""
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
    # A user's module may share its name with a built-in utility, as in `embedding:cosine`.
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
