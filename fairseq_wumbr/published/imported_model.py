"""The file `wumbr.json`, which says what an imported model needs besides weights and dictionaries.

That is its tokenizer, its language tags and its generation settings. `wumbr preprocess` copies the
file into the data folder, where it is found again for a model that was fine-tuned on that data.
"""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError, spelled

SETTINGS_FILE = "wumbr.json"
VERSION = 1
#: The architecture, as flags of `fairseq-train`.
FLAGS_FILE = "train.flags"
#: The dictionaries serve any language, so they are dict.source.txt and dict.target.txt.
SIDES = ("source", "target")

TokenizerKind = Literal["sentencepiece", "tokenizers", "byte_bpe", "moses_bpe"]
TOKENIZER_FILES: dict[TokenizerKind, str] = {
    "sentencepiece": "sentencepiece.bpe.model",
    "tokenizers": "tokenizer.json",
    "byte_bpe": "tokenizer.json",
    "moses_bpe": "bpecodes",
}

# Where the tokens that are not text go:
#
#   layout          source           the decoder starts with, and writes
#   plain           X </s>           </s>   Y </s>
#   bart            <s> X </s>       </s>   <s> Y </s>
#   tag_first       SRC X </s>       </s>   TGT Y </s>
#   tag_last        X </s> SRC       </s>   TGT Y </s>
#   tag_as_start    X </s> SRC       TGT    Y </s>
Layout = Literal["plain", "bart", "tag_first", "tag_last", "tag_as_start"]

Count = Annotated[int, msgspec.Meta(ge=0)]


class Generation(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The model's own settings of the search, as values of fairseq's flags of these names."""

    beam: Count | None = None
    lenpen: float | None = None
    min_len: Count | None = None
    max_len_b: Count | None = None
    no_repeat_ngram_size: Count | None = None


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The contents of `wumbr.json`."""

    version: int = VERSION
    #: What `wumbr import` was given.
    name: str
    tokenizer: TokenizerKind
    lower_case: bool = False
    layout: Layout
    #: The languages if none are given. A model without `language_tags` has no others.
    source_lang: str | None = None
    target_lang: str | None = None
    #: The symbol that every output must begin with, for a model without `language_tags`.
    forced_first: str | None = None
    max_positions: Count
    generation: Generation = Generation()
    #: For each language's code, its symbol in the dictionaries.
    language_tags: dict[str, str] = {}
    #: The other symbols that are not text, apart from fairseq's own four.
    special_symbols: list[str] = []

    def as_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n"


@dataclass(frozen=True)
class Tags:
    """The symbols that go around the text, for one pair of languages."""

    before_source: list[str]
    #: These come after the source's `</s>`.
    after_source: list[str]
    #: What the decoder reads first, if that is not `</s>`.
    start: str | None
    #: What a target begins with in training.
    before_target: list[str]
    #: What an output is forced to begin with.
    forced: list[str]


@dataclass(frozen=True)
class ImportedModel:
    """A folder that `wumbr import` or `wumbr preprocess` wrote."""

    folder: Path
    settings: Settings

    @property
    def tokenizer_file(self) -> Path:
        return self.folder / TOKENIZER_FILES[self.settings.tokenizer]

    def dictionary_file(self, side: str) -> Path:
        return self.folder / f"dict.{side}.txt"

    def languages(self, source: str | None, target: str | None) -> tuple[str, str]:
        """The pair to translate, given the values of `--source-lang` and `--target-lang`."""
        return self._language("source_lang", source), self._language("target_lang", target)

    def tags(self, source: str, target: str) -> Tags:
        settings = self.settings
        if settings.layout in ("plain", "bart"):
            first = ["<s>"] if settings.layout == "bart" else []
            forced = [settings.forced_first] if settings.forced_first else []
            return Tags(first, [], None, forced or first, forced)
        source, target = settings.language_tags[source], settings.language_tags[target]
        if settings.layout == "tag_first":
            return Tags([source], [], None, [target], [target])
        if settings.layout == "tag_last":
            return Tags([], [source], None, [target], [target])
        return Tags([], [source], target, [], [])

    def _language(self, option: str, given: str | None) -> str:
        settings, flag = self.settings, spelled(option)
        own, codes = getattr(settings, option), list(settings.language_tags)
        if settings.layout == "bart":  # it has no languages, so any name will do for the files
            return given or own or option.removesuffix("_lang")
        if settings.layout == "plain":
            if given not in (None, own):
                raise WumbrError(
                    f"{settings.name} translates only {settings.source_lang} into "
                    f"{settings.target_lang}; drop {flag} {given}"
                )
            return str(own)
        code = given or own
        if code in codes:
            return str(code)
        listed = f"{self.folder / SETTINGS_FILE} lists all {len(codes)}"
        if code is None:
            examples = [_nearest(each, codes)[0] for each in ("en", "de", "fr") if codes]
            raise WumbrError(
                f"{settings.name} is multilingual; give --source-lang and --target-lang in its own "
                f"codes, such as {', '.join(dict.fromkeys(examples))} ({listed})"
            )
        raise WumbrError(
            f"{settings.name} has no {flag} {code}; its nearest codes are "
            f"{', '.join(_nearest(code, codes))} ({listed})"
        )


def find_imported_model(folders: Iterable[StrPath]) -> ImportedModel | None:
    """The first of `folders` that has the settings of an imported model, if any does.

    All that have settings must agree on how text becomes tokens.
    """
    paths = filter(Path.is_file, (Path(folder, SETTINGS_FILE) for folder in folders))
    models = [ImportedModel(path.parent, _read_settings(path)) for path in paths]
    for other in models[1:]:
        for key in ("tokenizer", "lower_case", "layout", "language_tags"):
            if getattr(other.settings, key) != getattr(models[0].settings, key):
                raise WumbrError(
                    f"{models[0].folder / SETTINGS_FILE} and {other.folder / SETTINGS_FILE} differ "
                    f'in "{key}", so they cannot share tokens; give models of one family, and data '
                    "that `wumbr preprocess` made for them"
                )
    return models[0] if models else None


def refuse_missing_settings(folder: StrPath) -> None:
    """Refuse an imported model's dictionaries without its settings, which would lose the tags.

    Such a dictionary is known by its name, and by a count of 0 for every symbol.
    """
    path = Path(folder, f"dict.{SIDES[0]}.txt")
    content = path.read_bytes() if path.is_file() else b""
    if content and content.count(b" 0\n") == content.count(b"\n"):
        raise WumbrError(
            f"{folder} has the dictionaries of an imported model, but not its {SETTINGS_FILE}; "
            "copy that file and the tokenizer's there too"
        )


def _read_settings(path: Path) -> Settings:
    try:
        fields: dict[str, Any] = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        if fields.get("version") != VERSION:
            raise WumbrError(
                f"{path} has the version {fields.get('version')}, and this release reads "
                f"{VERSION}; upgrade fairseq_wumbr, or run `wumbr import` again"
            )
        return msgspec.convert(fields, Settings)
    except (OSError, UnicodeError, msgspec.DecodeError, RecursionError) as error:
        raise WumbrError(
            f"cannot read {path} ({error}); correct it, or run `wumbr import` again"
        ) from None


def _nearest(wrong: str, codes: list[str], count: int = 5) -> list[str]:
    """The codes of the language that `wrong` names, and then those that are spelled like it.

    Spelling alone would mislead: `es` is `spa_Latn`, and `est_Latn` is Estonian.
    """
    import langcodes  # only for a message, so not at start-up

    def language(spelling: str) -> str:
        if not langcodes.tag_is_valid(spelling):
            return spelling
        return langcodes.standardize_tag(spelling, macro=True)

    def likeness(code: str) -> tuple[bool, bool, float, float]:
        whole = [each.lower().replace("-", "_") for each in (wrong, code)]
        one, other = (each.partition("_")[0] for each in whole)
        return (
            language(one) == language(other),
            one.startswith(other) or other.startswith(one),
            difflib.SequenceMatcher(None, one, other).ratio(),
            difflib.SequenceMatcher(None, whole[0], whole[1]).ratio(),
        )

    return sorted(codes, key=likeness, reverse=True)[:count]
