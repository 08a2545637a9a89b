"""The choices that define an MBR run. Imports nothing heavy, so that `--help` is quick.

Each is declared once, as a field of `Settings`. The flags of `wumbr` and of fairseq's commands,
and the signature, are derived from those declarations.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.core.scripts import Script, splits_unspaced_words
from fairseq_wumbr.formats.fitted_files import load_rule
from fairseq_wumbr.mbr import builtin_rule
from fairseq_wumbr.mbr.feature_names import (
    MODEL_FEATURES,
    SOURCE_FEATURES,
    check_features,
    parse_features,
)
from fairseq_wumbr.utilities.catalogue import (
    DEFAULT_BERTSCORE_MODEL,
    DEFAULT_COMET_MODEL,
    DEFAULT_EMBEDDING_MODEL,
    DEFAULT_QE_MODEL,
    UTILITIES,
    UTILITY_OPTIONS,
    BuildOptions,
    Entry,
    Term,
    entry_of,
    is_function_name,
    is_users_function,
    parse_utility,
)

# The approximations, each declared once. Imports nothing heavy, so that `--help` is quick.


EXACT = "exact"
# Each with its default size, which `approximation.py` explains.
SIZES = {"prune": 8, "shortlist": 128, "aggregate": 64}
MAX_SIZE = 1024


@dataclass(frozen=True)
class Approximation:
    name: str
    size: int

    def __str__(self) -> str:
        return f"{self.name}:{self.size}"


def parse_approximation(text: str, flag: str) -> Approximation | None:
    """Read `prune` or `shortlist:64`; None for `exact`."""
    if text == EXACT:
        return None
    name, colon, size = str(text).partition(":")
    if name in SIZES and not colon:
        return Approximation(name, SIZES[name])
    if name in SIZES and size.isdecimal() and len(size) < 10 and 2 <= int(size) <= MAX_SIZE:
        return Approximation(name, int(size))
    raise WumbrError(
        f"{flag} takes {EXACT}, {', '.join(SIZES)}, and a size from 2 to {MAX_SIZE} as in "
        f"shortlist:64, not {text!r}"
    )


# ruff: noqa: RUF009


@dataclass(frozen=True)
class Option:
    """How a setting appears as a flag. `parse(text, flag)` reads a value that is no string.

    A `switch` takes no value. A rule stores the settings that are `in_rule`, since its weights
    hold only under them. A signature leaves out the default of one that is `signed_if_changed`.
    """

    help: str
    metavar: str | None = None
    choices: tuple[str, ...] | None = None
    parse: Callable[[str, str], Any] | None = None
    signature_key: str | None = None
    switch: bool = False
    in_rule: bool = True
    signed_if_changed: bool = False


def parse_weights(text: str, flag: str) -> tuple[float, ...]:
    """Read `W1,W2,…` as given to `flag`."""
    try:
        return tuple(float(weight) for weight in text.split(","))
    except ValueError:
        raise WumbrError(f"{flag} takes numbers with commas between them, not {text!r}") from None


def check_weights(weights: Sequence[float], flag: str) -> None:
    if not (all(weight >= 0 for weight in weights) and 0 < sum(weights) < math.inf):
        raise WumbrError(f"{flag} must be finite, not negative and not all zero")


def _unequal_shares(weights: Sequence[float] | None, flag: str) -> list[float]:
    """Empty for equal weights, which mean the same as none."""
    if weights is None:
        return []
    check_weights(weights, flag)
    return [weight / sum(weights) for weight in weights] if len(set(weights)) > 1 else []


def _spelled_value(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(f"{each:g}" for each in value)
    return "not set" if value is None else str(value)


def _reads_references(term: Term) -> bool:
    """A user's function counts as a utility, since its kind shows only once it is imported."""
    if entry := entry_of(term.name):
        return not entry.scorer
    return term.function is not None or is_function_name(term.name)


def find_rule(rule: StrPath | Rule) -> Rule:
    """From a file, or by the name of the built-in one."""
    if isinstance(rule, Rule):
        return rule
    return builtin_rule.BUILT_IN_RULE if rule == builtin_rule.NAME else load_rule(rule)


def rule_functions(rule: Rule) -> list[str]:
    """The `module:callable` names among a rule's features, and in its utility."""
    terms = parse_utility(rule.settings.get("utility", "none"), f"{rule.origin}: the utility")
    names = [*rule.weights, *rule.predictor.weights, *(term.name for term in terms)]
    return [name for name in names if is_users_function(name)]


def _set_by(rule: Rule) -> Sequence[str]:
    """A fitted rule holds only under all the settings of its dev set."""
    return list(rule.settings) if rule.built_in else RULE_OPTIONS


def _option(default: object, help: str, **details: Any) -> Any:
    return field(default=default, metadata={"option": Option(help, **details)})


@dataclass(frozen=True)
class Settings:
    """How to choose among hypotheses.

    `utility` is a name, a mix, `module:callable`, `none`, or the callable itself.
    `member_weights` holds one weight for each member number. `flag_prefix` is how the caller
    spells these settings in errors: `--`, `--mbr-`, or the empty string for keyword arguments.

    `rule` is a file from `wumbr tune`, which also sets the utility, the estimator, the weights and
    the models, or `builtin`. `features` are computed for `Decision.features`, beside the rule's.
    `script` is that of the job's text, once it is known. It chooses the default tokenizer.
    """

    utility: str | Callable[..., Any] = _option(
        "bleu",
        f"{', '.join(UTILITIES)}, mbrs:NAME, a mix such as bleu:0.5,chrf:0.5, module:callable, or "
        "none to rank by model score. Naming one gives plain MBR, whose default is bleu",
        metavar="NAME",
    )
    estimator: str = _option(
        "pooled",
        "compare across members (pooled, the default) or only within them (blocks)",
        choices=("pooled", "blocks"),
    )
    weighting: str = _option(
        "uniform",
        "weigh references equally (uniform, the default) or by their probability (model)",
        choices=("uniform", "model"),
    )
    member_weights: Sequence[float] | None = _option(
        None,
        "one for each member; in fairseq's commands, for each checkpoint (default: equal)",
        metavar="W1,W2,...",
        parse=parse_weights,
    )
    tokenize: str | None = _option(
        None,
        "sacreBLEU's tokenizer for BLEU (default: 13a, or the one that the text's script needs)",
        metavar="NAME",
        signature_key="tok",
    )
    comet_model: str = _option(
        DEFAULT_COMET_MODEL,
        f"a hub name or a local checkpoint (default: {DEFAULT_COMET_MODEL})",
        metavar="MODEL",
        signature_key="comet",
    )
    flag_prefix: str = field(default="--", compare=False)
    rule: StrPath | Rule | None = _option(
        None,
        f"decide by this rule from `wumbr tune`, or by the one called {builtin_rule.NAME}",
        metavar="RULE",
        in_rule=False,
    )
    features: Sequence[str] = _option(
        (),
        "compute these features, and keep them in the pool file: "
        f"{', '.join(MODEL_FEATURES)} (while decoding), or any utility or scorer",
        metavar="A,B,...",
        parse=parse_features,
        in_rule=False,
    )
    word_confidence: bool = _option(
        False,
        "add to the pool file how far the references support each word of the output",
        switch=True,
        in_rule=False,
    )
    embedding_model: str = _option(
        DEFAULT_EMBEDDING_MODEL,
        "for embedding and similarity: a sentence-transformers model's hub name or folder "
        f"(default: {DEFAULT_EMBEDDING_MODEL})",
        metavar="MODEL",
        signature_key="embedding",
    )
    bertscore_model: str = _option(
        DEFAULT_BERTSCORE_MODEL,
        "an encoder's hub name or folder, and :LAYER unless it is a usual one "
        f"(default: {DEFAULT_BERTSCORE_MODEL})",
        metavar="MODEL",
        signature_key="bertscore",
    )
    cometqe_model: str = _option(
        DEFAULT_QE_MODEL,
        f"a COMET model that can score without references (default: {DEFAULT_QE_MODEL})",
        metavar="MODEL",
        signature_key="cometqe",
    )
    mbrs_config: str | None = _option(
        None,
        "for mbrs:NAME, the fields of that metric's Config",
        metavar="KEY=VALUE,...",
        signature_key="mbrs",
    )
    neural_precision: str = _option(
        "float32",
        "of the encoders of neural utilities and scorers (default: float32)",
        choices=("float32", "bfloat16", "float16"),
        signature_key="neural",
        signed_if_changed=True,
    )
    approximate: str = _option(
        EXACT,
        "for a costly utility on large pools: prune scores fewer pairs, shortlist or "
        "shortlist:K also encodes fewer strings, and aggregate merges bertscore's references "
        "(default: exact)",
        metavar="NAME",
        in_rule=False,
    )
    script: Script | None = field(default=None, kw_only=True)

    @classmethod
    def from_flags(cls, values: Mapping[str, Any], flag_prefix: str) -> "Settings":
        """From each option's text, by the name of its field. None stands for a flag not given."""
        given = {}
        for name, option in OPTIONS.items():
            value = values.get(name)
            if isinstance(value, str) and option.parse is not None:
                value = option.parse(value, flag_prefix + name.replace("_", "-"))
            if value is not None:
                given[name] = value
        settings = cls(**given, flag_prefix=flag_prefix)
        # A flag that was typed counts even if it names the default.
        settings._refuse_other_than_rule(given)
        return settings

    def __post_init__(self) -> None:
        if self.rule is not None:
            self._adopt_rule(find_rule(self.rule))
        if isinstance(self.features, str):
            raise WumbrError(f"{self.flag('features')} must be a list of names, not one string")
        object.__setattr__(self, "features", tuple(self.features))
        check_features(self.features, self.flag("features"))
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if option.choices is not None and value not in option.choices:
                choices = " or ".join(option.choices)
                raise WumbrError(f"{self.flag(name)} must be {choices}, not {value!r}")
        if self.member_weights is not None:
            weights = tuple(self.member_weights)
            check_weights(weights, self.flag("member_weights"))
            object.__setattr__(self, "member_weights", weights)
        if self.rule is None:
            self._refuse_unused()
        if self.approximation:
            self._check_approximation()

    def _adopt_rule(self, rule: Rule) -> None:
        if unknown := rule.settings.keys() - set(RULE_OPTIONS):
            raise WumbrError(
                f"{rule.origin} has the setting {min(unknown)}, which this release lacks; upgrade "
                "fairseq_wumbr"
            )
        self._check_settings_of(rule)
        self._refuse_unnamed_functions(rule)
        own = {name: getattr(self, name) for name in _set_by(rule)}
        changed = {
            name: value
            for name, value in own.items()
            if value is not None and (name == "member_weights" or value != getattr(Settings, name))
        }
        object.__setattr__(self, "rule", rule)
        for name in own:
            object.__setattr__(self, name, rule.settings.get(name, getattr(Settings, name)))
        self._refuse_other_than_rule(changed)

    def _check_settings_of(self, rule: Rule) -> None:
        """So that an error names the rule's file, and not a flag that nobody gave."""
        for name, value in rule.settings.items():
            label, choices = f'{rule.origin}: the setting "{name}"', OPTIONS[name].choices
            if choices is not None and value not in choices:
                raise WumbrError(f"{label} must be {' or '.join(choices)}, not {value!r}")
            if name == "utility":
                parse_utility(value, label)
            elif name == "member_weights":
                check_weights(value, label)

    def _refuse_unnamed_functions(self, rule: Rule) -> None:
        """Importing a module runs its code, so a file alone may not ask for that."""
        named = [*self.features, *(term.name for term in self.terms)]
        for name in rule_functions(rule):
            if name not in named:
                raise WumbrError(
                    f"{rule.origin} would import and call the Python function {name}; if you trust "
                    f"it, name it in {self.flag('features')} too"
                )

    def _refuse_other_than_rule(self, given: Mapping[str, Any]) -> None:
        if self.fitted_rule is None:
            return
        for name in filter(given.__contains__, _set_by(self.fitted_rule)):
            fitted = getattr(self, name)
            if not self._means_the_same(name, given[name], fitted):
                raise WumbrError(
                    f"{self.fitted_rule.origin} was fitted with {self.flag(name)} "
                    f"{_spelled_value(fitted)}, and not {_spelled_value(given[name])}; drop "
                    f"{self.flag(name)}, since the rule sets it"
                )

    def _means_the_same(self, name: str, first: Any, second: Any) -> bool:
        """Whether these are two spellings of one setting."""
        flag = self.flag(name)
        if name == "utility":
            return parse_utility(first, flag) == parse_utility(second, flag)
        if name != "member_weights":
            return bool(first == second)
        one, other = _unequal_shares(first, flag), _unequal_shares(second, flag)
        # A rule may have taken them from a signature, which keeps six digits.
        return len(one) == len(other) and all(
            math.isclose(a, b, rel_tol=1e-5) for a, b in zip(one, other, strict=True)
        )

    def _check_approximation(self) -> None:
        if self.rule is not None:
            raise WumbrError(
                f"{self.flag('approximate')} is for plain MBR, and {self.flag('rule')} weighs the "
                "exact values of all candidates; drop one of them"
            )
        if self.estimator != "pooled":
            raise WumbrError(
                f"{self.flag('approximate')} needs {self.flag('estimator')} pooled; drop one of "
                "them"
            )

    def _refuse_unused(self) -> None:
        unused = [name for name in UTILITY_OPTIONS if not self.depends_on(name)]
        if "tokenize" in unused and (self.counts_word_edits or self.tokenize == "13a"):
            unused.remove("tokenize")
        if not any(map(_reads_references, self.terms)):
            unused += ["estimator", "approximate"]
        if not self.reads_references:
            unused += ["weighting", "member_weights"]
        self.refuse_changed(unused)

    def refuse_changed(self, unused: Sequence[str]) -> None:
        """`unused` names the settings that have no effect."""
        for name in unused:
            if getattr(self, name) != getattr(Settings, name):
                raise WumbrError(
                    f"{self.flag(name)} has no effect with {self.flag('utility')} "
                    f"{self.utility}; drop one of them"
                )

    @property
    def terms(self) -> tuple[Term, ...]:
        """The utility as a weighted sum; empty for `none`."""
        return parse_utility(self.utility, self.flag("utility"))

    @property
    def approximation(self) -> Approximation | None:
        return parse_approximation(self.approximate, self.flag("approximate"))

    @property
    def fitted_rule(self) -> Rule | None:
        """`rule`, which has been loaded by now."""
        return self.rule if isinstance(self.rule, Rule) else None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The rule's features, and those that were asked for."""
        names = list(self.features)
        if rule := self.fitted_rule:
            names = [*rule.weights, *rule.predictor.weights, *names]
        return tuple(dict.fromkeys(names))

    @property
    def reads_references(self) -> bool:
        """False where the choice is by model score or by scorers, and nothing else is asked for."""
        return self.word_confidence or any(map(_reads_references, self._used))

    @property
    def tokenizer(self) -> str:
        """BLEU's."""
        return self.tokenize or (self.script or Script.SPACED).tokenizer

    @property
    def counts_word_edits(self) -> bool:
        return self.uses("ter") or self.uses("wer")

    @property
    def splits_unspaced_words(self) -> bool:
        """For TER and WER."""
        return splits_unspaced_words(self.script or Script.SPACED, self.tokenize)

    @property
    def follows_script(self) -> bool:
        """Whether the script of the text decides how a utility in use splits it."""
        return self.tokenize is None and (self.counts_word_edits or self.depends_on("tokenize"))

    def uses(self, utility: str) -> bool:
        return any(term.name == utility for term in self._used)

    def depends_on(self, option: str) -> bool:
        """Whether a utility in use reads `option`, such as `tokenize`."""
        return any(option in entry.options for entry in self._entries().values())

    @property
    def source_readers(self) -> list[str]:
        """The utilities and features in use that cannot work without the source text."""
        utilities = [name for name, entry in self._entries().items() if entry.needs_source]
        return utilities + [name for name in self.feature_names if name in SOURCE_FEATURES]

    @property
    def costly_names(self) -> list[str]:
        """The utilities and scorers in use whose values a pool file keeps."""
        return [name for name, entry in self._entries().items() if entry.costly]

    @property
    def _used(self) -> list[Term]:
        return [*self.terms, *map(Term, self.feature_names)]

    def _entries(self) -> dict[str, Entry]:
        return {term.name: entry for term in self._used if (entry := entry_of(term.name))}

    def with_features(self, features: Sequence[str], utility: str | None = None) -> "Settings":
        """A copy for other features, or another utility too, less the options they do not read."""
        bare = Settings(utility or self.utility, features=features)
        unused = [name for name in UTILITY_OPTIONS if not bare.depends_on(name)]
        defaults = {name: getattr(Settings, name) for name in unused}
        return replace(self, utility=bare.utility, features=features, **defaults)

    def build_options(self, threads: int | None = None, device: str | None = None) -> BuildOptions:
        own = {name: getattr(self, name) for name in UTILITY_OPTIONS}
        own |= {"tokenize": self.tokenizer, "asian": self.splits_unspaced_words}
        flag = self.flag("tokenize")
        return BuildOptions(tokenize_flag=flag, threads=threads, device=device, **own)

    def flag(self, name: str) -> str:
        """A setting's name as the user types it."""
        return self.flag_prefix + name.replace("_", "-") if self.flag_prefix else name


OPTIONS: dict[str, Option] = {
    each.name: each.metadata["option"] for each in fields(Settings) if "option" in each.metadata
}
RULE_OPTIONS = [name for name, option in OPTIONS.items() if option.in_rule]
