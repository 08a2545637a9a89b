"""Works out from a model's dictionary how raw text becomes its tokens.

The dictionary shows whether the training text was split into subwords, tokenised by Moses or
lower-cased. Text that is prepared in another way gives fluent nonsense, so a subword model is used
only if it has the dictionary's symbols.
"""

import logging
import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from tempfile import NamedTemporaryFile
from typing import Any

from torch import Tensor

from fairseq_wumbr.core.cleaning import COMMON_SYMBOLS, has_moses_escapes, scheme_of
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import read_lines

logger = logging.getLogger(__name__)

FILE_NAMES = {"sentencepiece": ("*.model", "*.spm"), "subword_nmt": ("*code*",)}
TITLES = {"sentencepiece": "SentencePiece model", "subword_nmt": "file of BPE codes"}
# A subword model must have this share of the dictionary's common symbols. The rest may be tags.
LEAST_COVERAGE = 0.9
# We choose a file by ourselves only if this share of its pieces occurs in the dictionaries. That
# rules out a larger model of the same text, which would also have all the dictionary's symbols.
LEAST_USE = 0.75
_PIECES_TO_TRY = 500

_SPECIAL = re.compile(r"<.+>|__.+__|\[.+\]|madeupword\d+")
_WORD_WITH_COMMA = re.compile(r"[^\W\d],$")


def find_subword_model(
    symbols: Sequence[str], target_symbols: Sequence[str], folders: Sequence[Path]
) -> Path | None:
    """The file in `folders`, or in their parents, that made the source dictionary's `symbols`."""
    scheme = scheme_of(symbols)
    if scheme is None:
        return None
    all_symbols = "\n".join((*symbols, *target_symbols))
    for places in (folders, [folder.absolute().parent for folder in folders]):
        paths = {path for p in places for name in FILE_NAMES[scheme] for path in p.glob(name)}
        shares = {}
        for path in sorted(filter(Path.is_file, paths)):
            pieces = _pieces(path, scheme)
            if _covers(pieces, symbols):
                tried = sorted(pieces)[:: len(pieces) // _PIECES_TO_TRY + 1]
                shares[path] = fmean(piece in all_symbols for piece in tried)
        if shares and max(shares.values()) >= LEAST_USE:
            found = max(shares, key=shares.__getitem__)
            logger.info("splitting words with %s", found)
            return found
    raise WumbrError(
        f"the source dictionary holds subwords, but no {TITLES[scheme]} in {folders[0]} made them; "
        "copy it there, or name it with --subword-model (in Python, subword_model)"
    )


def subword_settings(path: Path, symbols: Sequence[str], files: ExitStack) -> Namespace:
    """The settings for fairseq's `build_bpe`. They may name a temporary file in `files`."""
    scheme = scheme_of(symbols) or "sentencepiece"
    if not path.is_file():
        raise WumbrError(f"there is no subword model {path}; check the path")
    if not _covers(_pieces(path, scheme), symbols):
        raise WumbrError(
            f"{path} is not the {TITLES[scheme]} that made the source dictionary, most of whose "
            "symbols it should have; name the one that the model was trained with"
        )
    if scheme == "sentencepiece":
        return Namespace(bpe=scheme, sentencepiece_model=str(path))
    lines = list(read_lines(path))
    # fastBPE's codes have a count after each merge, and otherwise mean what version 0.2's do.
    if len(lines[0].split(" ")) == 3:
        lines = ["#version: 0.2", *(line.rpartition(" ")[0] for line in lines)]
    codes = files.enter_context(NamedTemporaryFile("w", encoding="utf-8"))  # noqa: SIM115
    codes.writelines(f"{line}\n" for line in lines if line)
    codes.flush()
    return Namespace(bpe=scheme, bpe_codes=codes.name, bpe_separator="@@")


def check_encoder(bpe: Any, dictionary: Any) -> None:
    """Refuse a `--sentencepiece-model` that did not make the dictionary.

    Either side may have more than the other: a dictionary may be trimmed, or serve two languages
    that each have their own pieces. `dictionary` is the source's, or None for speech.
    """
    if dictionary is None or not hasattr(bpe, "sp"):
        return
    pieces = _model_pieces(bpe.sp)
    used = sum(piece in dictionary.indices for piece in pieces)
    if used < LEAST_USE * len(pieces) and not _covers(pieces, dictionary.symbols):
        raise WumbrError(
            f"--sentencepiece-model did not make the source dictionary, which has only {used:,} of "
            f"its {len(pieces):,} pieces; name the one that the model was trained with"
        )


def check_split(sources: Sequence[Any], dictionary: Any) -> None:
    """Refuse `sources` that are mostly unknown words, because they were not split into pieces."""
    if dictionary is None or not all(isinstance(source, Tensor) for source in sources):
        return
    tokens = [token for source in sources for token in source.tolist() if token != dictionary.eos()]
    unknown = tokens.count(dictionary.unk())
    if unknown < max(2, len(tokens) / 2) or any("▁" in dictionary[token] for token in tokens):
        return
    if scheme_of(dictionary.symbols) == "sentencepiece":
        raise WumbrError(
            "raw text cannot be read by a model that expects SentencePiece; split it with --bpe "
            "sentencepiece --sentencepiece-model FILE, or use `wumbr translate`"
        )


def moses_settings(
    symbols: Sequence[str], languages: tuple[str, str] | None, is_by_frequency: bool = True
) -> Namespace | None:
    """The settings for fairseq's `build_tokenizer`, if the training text was tokenised."""
    if not (has_moses_escapes(symbols) or (is_by_frequency and _splits_commas(symbols))):
        return None
    if languages is None:
        raise WumbrError(
            "the model's text was tokenised by Moses, which must know the languages; give "
            "--source-lang and --target-lang"
        )
    logger.info("tokenising with Moses, as the dictionary shows that training did")
    common = {symbol.removeprefix("▁") for symbol in symbols[:COMMON_SYMBOLS]}
    return Namespace(
        tokenizer="moses",
        source_lang=languages[0],
        target_lang=languages[1],
        moses_no_dash_splits="@-@" not in symbols and not {"▁@", "▁@-@"} & set(symbols[:200]),
        moses_no_escape='"' in common and "&quot;" not in common,
    )


def is_lower_cased(symbols: Sequence[str]) -> bool:
    """Whether every capital letter would be an unknown word."""
    text = "".join(symbol for symbol in symbols if not _SPECIAL.fullmatch(symbol))
    return text.islower()


def _splits_commas(symbols: Sequence[str]) -> bool:
    """Whether commas stood apart from their words. `symbols` come by falling frequency."""
    common = symbols[:COMMON_SYMBOLS]
    if scheme_of(symbols) == "sentencepiece":
        return next((symbol for symbol in common if symbol in (",", "▁,")), None) == "▁,"
    has_words = any(len(symbol) > 1 and symbol.isalpha() for symbol in common)
    return has_words and "," in common and not any(map(_WORD_WITH_COMMA.search, common))


def _covers(pieces: set[str], symbols: Sequence[str]) -> bool:
    """Whether `pieces` has most of the common `symbols`. BPE codes list no single characters."""
    bare = (symbol.removesuffix("@@") for symbol in symbols[:COMMON_SYMBOLS])
    wanted = {symbol for symbol in bare if len(symbol) > 1 and not _SPECIAL.fullmatch(symbol)}
    return bool(pieces) and len(wanted & pieces) >= LEAST_COVERAGE * len(wanted)


def _pieces(path: Path, scheme: str) -> set[str]:
    """The subwords that the file can produce. There are none if it is no subword model."""
    if scheme == "subword_nmt":
        try:
            merges = [line.split(" ") for line in read_lines(path)]
        except WumbrError:
            return set()
        return {"".join(merge[:2]).removesuffix("</w>") for merge in merges if 1 < len(merge) < 4}
    import sentencepiece

    try:
        model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        return set()
    return _model_pieces(model)


def _model_pieces(model: Any) -> set[str]:
    pieces = map(model.id_to_piece, range(len(model)))
    return {piece for piece in pieces if not _SPECIAL.fullmatch(piece)}
