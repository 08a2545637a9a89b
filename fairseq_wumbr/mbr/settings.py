"""The options of an MBR run, and the checks that they fit together.

Each option is declared once, as a field of `Settings`; `utilities/options.py` says what follows
from that. The options of single utilities, such as `comet_model`, are inherited from
`utilities/catalogue.py`.
"""

# ruff: noqa: RUF009 (`option` returns a dataclass field, and not a shared default value)

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.core.scripts import Script, splits_unspaced_words
from fairseq_wumbr.mbr import builtin_rule
from fairseq_wumbr.mbr.feature_catalogue import (
    MODEL_FEATURES,
    SOURCE_FEATURES,
    check_features,
    parse_features,
    with_features_read,
)
from fairseq_wumbr.mbr.option_values import (
    EXACT,
    Approximation,
    check_weights,
    parse_approximation,
    parse_risk,
    parse_weights,
)
from fairseq_wumbr.mbr.rule_settings import find_rule, refuse_contradictions, values_to_adopt
from fairseq_wumbr.utilities.catalogue import (
    UTILITIES,
    UTILITY_OPTIONS,
    BuildOptions,
    Entry,
    Term,
    UtilitySettings,
    depends_on_script,
    entry_of,
    is_function_name,
    options_read_by,
    parse_utility,
)
from fairseq_wumbr.utilities.options import declared_options, option


@dataclass(frozen=True)
class Settings(UtilitySettings):
    """How to choose among hypotheses. Each option is also a flag of `wumbr rerank`.

    `utility` is a name, a mix, `module:callable`, `none`, or the callable itself.
    `member_weights` holds one weight for each member number. `rule` is `builtin`, or a file from
    `wumbr tune`, which also sets the utility, the estimator, the weights and the models.
    `features` are computed for `Decision.features`, in addition to those of the rule.
    """

    utility: str | Callable[..., Any] = option(
        "bleu",
        f"what to compare hypotheses by: {', '.join(UTILITIES)}, mbrs:NAME, a mix such as "
        "bleu:0.5,chrf:0.5, module:callable, or none to rank by model score. Naming one gives "
        "plain MBR, whose default is bleu",
        metavar="NAME",
        signed="always",
    )
    estimator: str = option(
        "pooled",
        "compare each hypothesis with those of all members (pooled, the default), or only with "
        "those of its own member (blocks)",
        choices=("pooled", "blocks"),
        signed="always",
    )
    weighting: str = option(
        "uniform",
        "weigh references equally (uniform, the default) or by their probability (model)",
        choices=("uniform", "model"),
        signed="always",
    )
    member_weights: Sequence[float] | None = option(
        None,
        "one weight for each member; in fairseq's commands, for each checkpoint (default: equal)",
        metavar="W1,W2,...",
        parse=parse_weights,
        signature_key="weights",
    )
    approximate: str = option(
        EXACT,
        "speed up a neural utility on large pools: prune scores fewer pairs, shortlist or "
        "shortlist:K also encodes fewer strings, and aggregate merges bertscore's references "
        "(default: exact)",
        metavar="NAME",
        in_rule=False,
    )
    rule: StrPath | Rule | None = option(
        None,
        f"decide by a rule: a file from `wumbr tune`, or {builtin_rule.NAME} for the built-in one",
        metavar="RULE",
        in_rule=False,
    )
    features: Sequence[str] = option(
        (),
        "compute these features, and keep them in the pool file: "
        f"{', '.join(MODEL_FEATURES)} (while decoding), or any utility or scorer",
        metavar="A,B,...",
        parse=parse_features,
        signed="never",
        in_rule=False,
    )
    word_confidence: bool = option(
        False,
        "add to the pool file how far the references support each word of the output, and the "
        "spans that may be errors",
        switch=True,
        signed="never",
        in_rule=False,
    )
    span_threshold: float | None = option(
        None,
        "the risk, between 0 and 1, from which a word joins an error span; a higher one marks "
        "fewer words (default: the rule's, or 0.4)",
        metavar="RISK",
        parse=parse_risk,
        signed="never",
        in_rule=False,
    )

    #: The script of the job's text, once it is known. It chooses the default tokenizer.
    script: Script | None = field(default=None, kw_only=True)
    #: How errors spell an option: after `--` or `--mbr-`, or as a keyword if this is empty.
    flag_prefix: str = field(default="--", compare=False, kw_only=True)

    @classmethod
    def from_flags(cls, values: Mapping[str, Any], flag_prefix: str) -> "Settings":
        """Read each flag's text, given by the name of its field. None is a flag not given."""
        given = {}
        for name, declared in OPTIONS.items():
            value = values.get(name)
            if isinstance(value, str) and declared.parse is not None:
                value = declared.parse(value, flag_prefix + name.replace("_", "-"))
            if value is not None:
                given[name] = value
        settings = cls(**given, flag_prefix=flag_prefix)
        # A flag that was typed can contradict the rule even if it names the default.
        if settings.fitted_rule is not None:
            refuse_contradictions(settings.fitted_rule, settings, given)
        return settings

    def with_features(self, features: Sequence[str], utility: str | None = None) -> "Settings":
        """A copy with other features, and perhaps another utility.

        Options that the copy no longer reads return to their defaults, or it would refuse them.
        """
        bare = Settings(utility or self.utility, features=features)
        unused = [name for name in UTILITY_OPTIONS if not bare.depends_on(name)]
        defaults = {name: OPTIONS[name].default for name in unused}
        return replace(self, utility=bare.utility, features=features, **defaults)

    def build_options(self, threads: int | None = None, device: str | None = None) -> BuildOptions:
        """What the utilities are built from."""
        values = {name: getattr(self, name) for name in UTILITY_OPTIONS}
        values["tokenize"] = self.tokenizer
        return BuildOptions(
            **values,
            tokenize_flag=self.flag("tokenize"),
            asian=self.splits_unspaced_words,
            threads=threads,
            device=device,
        )

    def flag(self, name: str) -> str:
        """An option's name as the user types it."""
        return self.flag_prefix + name.replace("_", "-") if self.flag_prefix else name

    # The options, parsed.

    @property
    def terms(self) -> tuple[Term, ...]:
        """The utility as a weighted sum. Empty for `none`."""
        return parse_utility(self.utility, self.flag("utility"))

    @property
    def approximation(self) -> Approximation | None:
        return parse_approximation(self.approximate, self.flag("approximate"))

    @property
    def fitted_rule(self) -> Rule | None:
        """The loaded `rule`, if there is one."""
        return self.rule if isinstance(self.rule, Rule) else None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The rule's features, and those that were asked for."""
        names = list(self.features)
        if rule := self.fitted_rule:
            names = [*rule.weights, *rule.predictor.weights, *names]
        return with_features_read(names)

    # What the utility and the features need.

    @property
    def reads_references(self) -> bool:
        """Whether anything compares a candidate with references. Scorers and `none` do not."""
        return self.word_confidence or any(map(_may_read_references, self._terms_in_use))

    @property
    def source_readers(self) -> list[str]:
        """The utilities and features in use that cannot work without the source text."""
        utilities = [name for name, entry in self._entries_in_use.items() if entry.needs_source]
        return utilities + [name for name in self.feature_names if name in SOURCE_FEATURES]

    @property
    def neural_names(self) -> list[str]:
        """The neural utilities and scorers in use. A pool file keeps their values."""
        return [name for name, entry in self._entries_in_use.items() if entry.neural]

    def depends_on(self, option: str) -> bool:
        """Whether a utility in use reads `option`, such as `tokenize`."""
        return any(option in options_read_by(term.name) for term in self._terms_in_use)

    @property
    def _terms_in_use(self) -> list[Term]:
        return [*self.terms, *map(Term, self.feature_names)]

    @property
    def _entries_in_use(self) -> dict[str, Entry]:
        return {term.name: entry for term in self._terms_in_use if (entry := entry_of(term.name))}

    # How the text is split into words.

    @property
    def tokenizer(self) -> str:
        """BLEU's tokenizer: the one that was named, or else the one that the script needs."""
        return self.tokenize or (self.script or Script.SPACED).tokenizer

    @property
    def counts_word_edits(self) -> bool:
        """Whether TER or WER is in use."""
        return any(entry.word_edits for entry in self._entries_in_use.values())

    @property
    def splits_unspaced_words(self) -> bool:
        """Whether TER and WER split words that have no spaces between them."""
        return splits_unspaced_words(self.script or Script.SPACED, self.tokenize)

    @property
    def follows_script(self) -> bool:
        """Whether the script of the text decides how a utility in use splits it."""
        names = (term.name for term in self._terms_in_use)
        return self.tokenize is None and any(map(depends_on_script, names))

    # The checks.

    def __post_init__(self) -> None:
        if self.rule is not None:
            rule = find_rule(self.rule)
            self._set(rule=rule, **values_to_adopt(rule, self))
        if isinstance(self.features, str):
            raise WumbrError(f"{self.flag('features')} must be a list of names, not one string")
        self._set(features=tuple(self.features))
        check_features(self.features, self.flag("features"))
        for name, declared in OPTIONS.items():
            value = getattr(self, name)
            if declared.choices is not None and value not in declared.choices:
                choices = " or ".join(declared.choices)
                raise WumbrError(f"{self.flag(name)} must be {choices}, not {value!r}")
        if self.member_weights is not None:
            self._set(member_weights=tuple(self.member_weights))
            check_weights(self.member_weights, self.flag("member_weights"))
        if self.span_threshold is not None:
            parse_risk(str(self.span_threshold), self.flag("span_threshold"))
            if not self.word_confidence:
                raise WumbrError(
                    f"{self.flag('span_threshold')} needs {self.flag('word_confidence')}; add it"
                )
        if self.rule is None:
            self.refuse_changed(self._options_without_effect())
        if self.approximation:
            self._check_approximation()

    def _set(self, **values: object) -> None:
        """Assign to fields of this frozen dataclass. Only `__post_init__` may."""
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _options_without_effect(self) -> list[str]:
        unused = [name for name in UTILITY_OPTIONS if not self.depends_on(name)]
        # The tokenizer also tells TER and WER how to split words. Naming the usual one is harmless.
        if "tokenize" in unused and (self.counts_word_edits or self.tokenize == "13a"):
            unused.remove("tokenize")
        if not any(map(_may_read_references, self.terms)):
            unused += ["estimator", "approximate"]
        if not self.reads_references:
            unused += ["weighting", "member_weights"]
        return unused

    def refuse_changed(self, unused: Sequence[str]) -> None:
        """Refuse any of the `unused` options that is not at its default, as it would be ignored."""
        for name in unused:
            if getattr(self, name) != OPTIONS[name].default:
                raise WumbrError(
                    f"{self.flag(name)} has no effect with {self.flag('utility')} "
                    f"{self.utility}; drop one of them"
                )

    def _check_approximation(self) -> None:
        if self.rule is not None:
            raise WumbrError(
                f"{self.flag('approximate')} is for plain MBR, but {self.flag('rule')} needs the "
                "exact values of all candidates; drop one of them"
            )
        if self.estimator != "pooled":
            raise WumbrError(
                f"{self.flag('approximate')} needs {self.flag('estimator')} pooled; drop one of "
                "them"
            )


def _may_read_references(term: Term) -> bool:
    """A user's function might, since only importing it shows whether it is a scorer."""
    if entry := entry_of(term.name):
        return not entry.scorer
    return term.function is not None or is_function_name(term.name)


#: The options of MBR itself, without those of single utilities.
MBR_OPTIONS = {
    name: declared
    for name, declared in declared_options(Settings).items()
    if name not in UTILITY_OPTIONS
}
#: Every option, in the order of `--help`.
OPTIONS = MBR_OPTIONS | UTILITY_OPTIONS
RULE_OPTIONS = [name for name, declared in OPTIONS.items() if declared.in_rule]
