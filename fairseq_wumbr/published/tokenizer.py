"""Turns text into the symbols of an imported model's dictionary, and back.

Text stays text: a `</s>` or a language tag that stands in it is split like any other word.
"""

import re
from collections.abc import Callable
from pathlib import Path

from fairseq_wumbr.core.cleaning import remove_subwords
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.published.imported_model import ImportedModel

UNKNOWN = "<unk>"
# fairseq puts these before the symbols of a dictionary file.
FAIRSEQ_SYMBOLS = ("<s>", "<pad>", "</s>", UNKNOWN)

Split = Callable[[str], list[str]]
Join = Callable[[list[str]], str]

_SEPARATOR = re.compile(r"[ \n\r]")
_LINE_BREAKS = re.compile(r"\s*[\n\r]\s*")


def symbol_of(piece: str) -> str:
    """A dictionary file cannot hold spaces or line breaks, so they are spelled as bytes."""
    return _SEPARATOR.sub(lambda match: f"<0x{ord(match[0]):02X}>", piece)


class Tokenizer:
    """It has the two methods of fairseq's subword encoders. Spaces separate the symbols."""

    def __init__(self, model: ImportedModel, source_lang: str, target_lang: str) -> None:
        settings, path = model.settings, model.tokenizer_file
        self._lower_case = settings.lower_case
        self._not_text = {"", *FAIRSEQ_SYMBOLS, *settings.special_symbols} - {UNKNOWN}
        self._not_text.update(settings.language_tags.values())
        try:
            if settings.tokenizer == "sentencepiece":
                self._split, self._join = _sentencepiece(path)
            elif settings.tokenizer == "tokenizers":
                self._split, self._join = _converted_sentencepiece(path)
            elif settings.tokenizer == "byte_bpe":
                self._split, self._join = _byte_bpe(path)
            else:
                self._split, self._join = _moses_bpe(path, source_lang, target_lang)
        except Exception as error:  # `tokenizers` raises a bare one
            detail = str(error).partition("\n")[0][:200]
            raise WumbrError(f"cannot read {path} ({detail}); run `wumbr import` again") from None

    def symbols(self, text: str) -> list[str]:
        return [
            symbol_of(piece) for piece in self._split(text.lower() if self._lower_case else text)
        ]

    def encode(self, text: str) -> str:
        return " ".join(self.symbols(text))

    def decode(self, symbols: str) -> str:
        """The text, without tags, on one line."""
        text = self._join([each for each in symbols.split(" ") if each not in self._not_text])
        return _LINE_BREAKS.sub(" ", text).strip()


def _join_pieces(pieces: list[str]) -> str:
    return remove_subwords("".join(pieces), "sentencepiece")


def _sentencepiece(path: Path) -> tuple[Split, Join]:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_file=str(path))
    return lambda text: model.encode(text, out_type=str), _join_pieces


def _converted_sentencepiece(path: Path) -> tuple[Split, Join]:
    """For a SentencePiece model that was published only in the format of `tokenizers`."""
    import tokenizers

    model = tokenizers.Tokenizer.from_file(str(path))
    model.encode_special_tokens = True

    def split(text: str) -> list[str]:
        return [model.id_to_token(id) for id in model.encode(text, add_special_tokens=False).ids]

    return split, _join_pieces


def _byte_bpe(path: Path) -> tuple[Split, Join]:
    """GPT-2's BPE. As under fairseq's `--bpe gpt2`, a piece's symbol is its number."""
    import tokenizers

    model = tokenizers.Tokenizer.from_file(str(path))
    model.encode_special_tokens = True

    def split(text: str) -> list[str]:
        return [str(id) for id in model.encode(text, add_special_tokens=False).ids]

    def join(symbols: list[str]) -> str:
        return str(model.decode([int(each) for each in symbols if each.isdecimal()]))

    return split, join


def _moses_bpe(path: Path, source_lang: str, target_lang: str) -> tuple[Split, Join]:
    """The steps with which the WMT19 models' text was prepared."""
    from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer
    from subword_nmt.apply_bpe import BPE

    normalizer = MosesPunctNormalizer(
        source_lang, pre_replace_unicode_punct=True, post_remove_control_chars=True
    )
    tokenizer, detokenizer = MosesTokenizer(source_lang), MosesDetokenizer(target_lang)
    with path.open(encoding="utf-8", newline="\n") as codes:
        bpe = BPE(codes)

    def split(text: str) -> list[str]:
        words = tokenizer.tokenize(normalizer.normalize(text), aggressive_dash_splits=True)
        return list(bpe.segment_tokens(words))

    def join(symbols: list[str]) -> str:
        words = remove_subwords(" ".join(symbols), "subword_nmt").split()
        return str(detokenizer.detokenize(words))

    return split, join
