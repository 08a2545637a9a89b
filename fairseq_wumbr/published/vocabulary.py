"""Reads a published tokenizer: its symbols in the order of their ids, its tags and its files.

Each of transformers' tokenizer classes numbers the symbols in its own way, and has a reader here.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.published.architecture import Architecture
from fairseq_wumbr.published.imported_model import TOKENIZER_FILES, Layout, TokenizerKind
from fairseq_wumbr.published.repository import Repository
from fairseq_wumbr.published.tokenizer import FAIRSEQ_SYMBOLS, symbol_of

# The languages in the order of their ids, which the models' files do not always give.
MBART_LANGUAGES = """
    ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV
    my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN
"""
MBART50_LANGUAGES = f"""{MBART_LANGUAGES}
    af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX
    sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI
"""
M2M_LANGUAGES = {
    "m2m100": """
        af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu
        ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr
        ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr
        uk ur uz vi wo xh yi yo zh zu
    """,
    "wmt21": "en ha is ja cs ru zh de",
}
# mBART's and NLLB's tags are their codes. A fine-tuned model may have added some.
_LANGUAGE_CODE = re.compile(r"[a-z]{2,3}_[A-Za-z]{2,4}")
_FILLER = re.compile(r"madeupword\d+")

SENTENCEPIECE_FILE = TOKENIZER_FILES["sentencepiece"]
TOKENIZERS_FILE = TOKENIZER_FILES["tokenizers"]


@dataclass(frozen=True)
class Vocabulary:
    """`source` and `target` are the dictionaries' symbols by id, with fairseq's own four first."""

    source: list[str]
    target: list[str]
    tokenizer: TokenizerKind
    layout: Layout
    #: The tokenizer's files for the folder, by name.
    files: dict[str, bytes]
    #: The symbols that are not text.
    special: set[str]
    #: For each language's code, its symbol.
    language_tags: dict[str, str] = field(default_factory=dict)
    #: The only pair of languages, if the model has just one.
    languages: tuple[str, str] | None = None
    lower_case: bool = False


@dataclass(frozen=True)
class _Files:
    """A tokenizer's files. `options` is its `tokenizer_config.json`, over the model's config."""

    repository: Repository
    options: dict[str, Any]

    def pieces_by_id(self, file: str) -> dict[int, str]:
        return {id: piece for piece, id in self.repository.table(file).items()}

    def added_tokens(self) -> dict[int, tuple[str, bool]]:
        """The tokens outside the subword model by id, each with whether it is special."""
        special = self.special_tokens()
        added = {
            id: (token, token in special)
            for token, id in self.repository.optional_table("added_tokens.json").items()
        }
        for id, token in (self.options.get("added_tokens_decoder") or {}).items():
            added[int(id)] = token["content"], token["special"] or token["content"] in special
        return added

    def special_tokens(self) -> list[str]:
        """The `additional_special_tokens`, which are mostly language tags."""
        tokens = self.repository.optional_table("special_tokens_map.json")
        name = "additional_special_tokens"
        listed = self.options.get(name) or tokens.get(name) or []
        return [each if isinstance(each, str) else each["content"] for each in listed]


def read_vocabulary(
    repository: Repository, config: dict[str, Any], architecture: Architecture
) -> Vocabulary:
    """The vocabulary, with a symbol for each row of the embedding tables."""
    options = repository.optional_table("tokenizer_config.json")
    readers = READERS[architecture.model_type]
    name = options.get("tokenizer_class") or config.get("tokenizer_class") or next(iter(readers))
    reader = readers.get(str(name).removesuffix("Fast"))
    if reader is None or options.get("auto_map"):
        raise WumbrError(
            f"{repository.name} has {'its own code for ' if reader else ''}the tokenizer {name}; "
            f"for such a model, `wumbr import` takes only transformers' {' or '.join(readers)}"
        )
    try:
        vocabulary = reader(_Files(repository, {"langs": config.get("langs")} | options))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise repository.damaged("the tokenizer's files", repr(error)) from None
    source = _fitted(repository, vocabulary.source, vocabulary, architecture.src_vocab_size)
    target = _fitted(repository, vocabulary.target, vocabulary, architecture.tgt_vocab_size)
    present = {*source, *target}
    fillers = {symbol for symbol in present if _FILLER.fullmatch(symbol)}
    tags = vocabulary.language_tags.values()
    special = ((vocabulary.special & present) | fillers) - {*FAIRSEQ_SYMBOLS, *tags}
    return replace(vocabulary, source=source, target=target, special=special)


def _fitted(
    repository: Repository, symbols: list[str], vocabulary: Vocabulary, rows: int
) -> list[str]:
    """Distinct `symbols` for a table of `rows`. A row that no token uses gets a filler."""
    if tuple(symbols[:4]) != FAIRSEQ_SYMBOLS:
        raise WumbrError(
            f"the vocabulary of {repository.name} begins with {' '.join(symbols[:4])}, and "
            f"fairseq's with {' '.join(FAIRSEQ_SYMBOLS)}, so it cannot be imported"
        )
    # Some models have dropped the row of <mask>, which only pre-training needs.
    dispensable = {"", *vocabulary.special} - set(vocabulary.language_tags.values())
    if set(symbols[rows:]) - dispensable:
        raise WumbrError(
            f"the tokenizer of {repository.name} has {len(symbols):,} tokens, and its config.json "
            f"only {rows:,}; give the tokenizer that the model was trained with"
        )
    fitted = [*map(symbol_of, symbols[:rows]), *[""] * (rows - len(symbols))]
    taken, seen = set(fitted), {""}
    names = (f"madeupword{number:04d}" for number in range(2 * rows))
    fillers = (name for name in names if name not in taken)
    for id, symbol in enumerate(fitted):
        if symbol in seen:
            fitted[id] = next(fillers)
        seen.add(symbol)
    return fitted


def _in_order(pieces: dict[int, str]) -> list[str]:
    """The pieces as a list, with an empty one for each id that is left out."""
    if not all(0 <= id < 2 * len(pieces) for id in pieces):
        raise ValueError("the ids of the tokens are not consecutive")
    return [pieces.get(id, "") for id in range(max(pieces) + 1)]


# BART


def _read_bart(files: _Files) -> Vocabulary:
    import tokenizers

    repository = files.repository
    if repository.find(TOKENIZERS_FILE):
        tokenizer = _load_tokenizers(repository, repository.table(TOKENIZERS_FILE))
    else:
        merges = _merges(files, "merges.txt")
        tokenizer = tokenizers.Tokenizer(
            tokenizers.models.BPE(repository.table("vocab.json"), merges)
        )
        tokenizer.add_special_tokens([*FAIRSEQ_SYMBOLS, "<mask>"])
    for _, (token, is_special) in sorted(files.added_tokens().items()):
        if token not in {each.content for each in tokenizer.get_added_tokens_decoder().values()}:
            (tokenizer.add_special_tokens if is_special else tokenizer.add_tokens)([token])
    # transformers goes by this option, whatever tokenizer.json says.
    prefix_space = bool(files.options.get("add_prefix_space"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()

    ids = tokenizer.get_vocab()
    special = {
        each.content for each in tokenizer.get_added_tokens_decoder().values() if each.special
    }
    symbols = _in_order({id: piece if piece in special else str(id) for piece, id in ids.items()})
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    written = {
        TOKENIZERS_FILE: tokenizer.to_str().encode(),
        # For stock fairseq's --bpe gpt2.
        "encoder.json": json.dumps(dict(sorted(ids.items(), key=lambda each: each[1]))).encode(),
        "vocab.bpe": _codes(merges),
    }
    return Vocabulary(symbols, symbols, "byte_bpe", "bart", written, special)


def _load_tokenizers(repository: Repository, content: dict[str, Any]) -> Any:
    """A tokenizer that neither cuts nor pads, as one that was saved after training may do."""
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_str(
            json.dumps(content | {"truncation": None, "padding": None})
        )
    except Exception as error:  # the library raises a bare one
        raise repository.damaged(TOKENIZERS_FILE, error) from None


def _merges(files: _Files, file: str) -> list[tuple[str, str]]:
    """The pairs in a file of BPE merges. A count may follow each."""
    merges = []
    for number, line in enumerate(read_lines(files.repository.path(file)), 1):
        if not line.strip(" ") or (number == 1 and line.startswith("#version")):
            continue
        fields = line.strip(" ").split(" ")
        if len(fields) not in (2, 3):
            raise files.repository.damaged(file, f"line {number} is not a pair of pieces")
        merges.append((fields[0], fields[1]))
    if not merges:
        raise files.repository.damaged(file, "it is empty")
    return merges


def _codes(merges: Iterable[Sequence[str]]) -> bytes:
    lines = ["#version: 0.2", *(" ".join(pair) for pair in merges)]
    return "".join(f"{line}\n" for line in lines).encode()


# mBART, mBART-50 and NLLB: fairseq's four symbols, SentencePiece's others, and then the tags


def _read_mbart(files: _Files) -> Vocabulary:
    vocabulary = _read_pieces_and_tags(files, MBART_LANGUAGES.split(), "tag_as_start")
    # Only fairseq's task for mBART can train with a tag as the start, and it spells tags so.
    tags = {code: f"[{code}]" for code in vocabulary.language_tags}
    symbols = [tags.get(symbol, symbol) for symbol in vocabulary.source]
    return replace(vocabulary, source=symbols, target=symbols, language_tags=tags)


def _read_mbart50(files: _Files) -> Vocabulary:
    return _read_pieces_and_tags(files, MBART50_LANGUAGES.split(), "tag_first")


def _read_nllb(files: _Files) -> Vocabulary:
    layout: Layout = "tag_last" if files.options.get("legacy_behaviour") else "tag_first"
    languages = [token for token in files.special_tokens() if _LANGUAGE_CODE.fullmatch(token)]
    return _read_pieces_and_tags(files, languages, layout)


def _read_pieces_and_tags(files: _Files, languages: list[str], layout: Layout) -> Vocabulary:
    """We prefer SentencePiece's own file, which training used and which loads much faster.

    But transformers prefers tokenizer.json, so that has the last word on the ids.
    """
    repository = files.repository
    has_converted = repository.find(TOKENIZERS_FILE) is not None
    pieces = []
    if repository.find(SENTENCEPIECE_FILE) or not has_converted:
        pieces = [*FAIRSEQ_SYMBOLS, *_sentencepiece_pieces(repository)[3:]]

    added = files.added_tokens()
    if has_converted:
        converted = repository.table(TOKENIZERS_FILE)
        stored = converted["model"]["vocab"]
        if isinstance(stored, dict):  # BPE has ids by piece, and a unigram model lists scores
            by_id = {id: piece for piece, id in stored.items()}
        else:
            by_id = {id: piece for id, (piece, _) in enumerate(stored)}
        added |= {
            each["id"]: (each["content"], each["special"]) for each in converted["added_tokens"]
        }
    else:
        by_id = dict(enumerate([*pieces, *languages, "<mask>"]))
    symbols = _in_order(by_id | {id: token for id, (token, _) in added.items()})

    codes = [each for each in symbols[len(pieces) :] if _LANGUAGE_CODE.fullmatch(each)]
    special = {*FAIRSEQ_SYMBOLS, "<mask>", *languages}
    special |= {token for token, is_special in added.values() if is_special}
    tags = {code: code for code in codes if pieces or code in special}
    if not tags:
        raise ValueError("they list no languages")
    special.update(tags)

    other_words = set(symbols[len(pieces) :]) - special - {""}
    if pieces and symbols[: len(pieces)] == pieces and not other_words:
        written = {SENTENCEPIECE_FILE: repository.path(SENTENCEPIECE_FILE).read_bytes()}
        return Vocabulary(symbols, symbols, "sentencepiece", layout, written, special, tags)
    if not has_converted:
        raise _added_words(repository, other_words)
    if not isinstance(stored, dict):
        # A unigram model would find the special tokens in a user's text. It never sees a space, so
        # one in their names prevents that.
        scores = [[f" {piece}" if piece in special else piece, score] for piece, score in stored]
        converted["model"]["vocab"] = scores
    written = {TOKENIZERS_FILE: _load_tokenizers(repository, converted).to_str().encode()}
    return Vocabulary(symbols, symbols, "tokenizers", layout, written, special, tags)


def _sentencepiece_pieces(repository: Repository) -> list[str]:
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_file=str(repository.path(SENTENCEPIECE_FILE)))
        return list(model.id_to_piece(list(range(len(model)))))
    except (OSError, RuntimeError) as error:
        raise repository.damaged(SENTENCEPIECE_FILE, error) from None


def _added_words(repository: Repository, words: Iterable[str]) -> WumbrError:
    return WumbrError(
        f"the tokenizer of {repository.name} has added tokens that its subword model cannot "
        f"produce, such as {min(words, default='')!r}, so it cannot be imported"
    )


def _added_special_tokens(files: _Files, own: dict[int, str]) -> dict[int, str]:
    """The added tokens by id, for a tokenizer that can add only special ones to its `own`."""
    added = {id: each for id, each in files.added_tokens().items() if id not in own}
    if words := [token for token, is_special in added.values() if not is_special]:
        raise _added_words(files.repository, words)
    return {id: token for id, (token, _) in added.items()}


# M2M-100: a vocabulary with its own order, and then the tags


def _read_m2m(files: _Files) -> Vocabulary:
    _sentencepiece_pieces(files.repository)  # finds a damaged file now, and not when translating
    by_id = files.pieces_by_id("vocab.json")
    codes = M2M_LANGUAGES[files.options.get("language_codes", "m2m100")].split()
    tags = {code: f"__{code}__" for code in codes}
    by_id |= dict(enumerate(tags.values(), len(by_id)))
    added = _added_special_tokens(files, by_id)
    for token in added.values():
        if token not in tags.values() and (match := re.fullmatch(r"__(\w+)__", token)):
            tags[match[1]] = token
    symbols = _in_order(by_id | added)
    written = {SENTENCEPIECE_FILE: files.repository.path(SENTENCEPIECE_FILE).read_bytes()}
    special = {*tags.values(), *added.values()}
    return Vocabulary(symbols, symbols, "sentencepiece", "tag_first", written, special, tags)


# FSMT: two vocabularies, and Moses before BPE


def _read_fsmt(files: _Files) -> Vocabulary:
    def symbols(pieces: dict[int, str]) -> list[str]:
        """transformers marks the last piece of a word, and fairseq all the others."""
        marked = {
            id: piece.removesuffix("</w>") if piece.endswith("</w>") else f"{piece}@@"
            for id, piece in pieces.items()
        }
        own = {id: piece for id, piece in pieces.items() if piece in FAIRSEQ_SYMBOLS}
        return _in_order(marked | own)

    source, target = map(files.pieces_by_id, ("vocab-src.json", "vocab-tgt.json"))
    _added_special_tokens(files, source)
    source_lang, target_lang = files.options["langs"]
    return Vocabulary(
        symbols(source),
        symbols(target),
        "moses_bpe",
        "plain",
        {TOKENIZER_FILES["moses_bpe"]: _codes(_merges(files, "merges.txt"))},
        special=set(),
        languages=(str(source_lang), str(target_lang)),
        lower_case=bool(files.options.get("do_lower_case")),
    )


# For each `model_type`, its tokenizer classes. The first is the one if the files name none.
READERS: dict[str, dict[str, Callable[[_Files], Vocabulary]]] = {
    "bart": {"BartTokenizer": _read_bart, "RobertaTokenizer": _read_bart},
    "mbart": {"MBartTokenizer": _read_mbart, "MBart50Tokenizer": _read_mbart50},
    "m2m_100": {"M2M100Tokenizer": _read_m2m, "NllbTokenizer": _read_nllb},
    "fsmt": {"FSMTTokenizer": _read_fsmt},
}
