"""Subword markers: noticing them, since utilities should see words, and removing them."""

import re
from collections.abc import Iterable, Sequence

# The spellings that fairseq's --remove-bpe takes for the two common schemes.
SCHEMES = ("subword_nmt", "@@ ", "@@", "sentencepiece")

# So many of a dictionary's first symbols, which are its most frequent, show its scheme.
COMMON_SYMBOLS = 2000

_MARKER = re.compile(r"@@(?= |$)|▁|Ġ(?=[a-z])|(?<= )##(?=\w)")


def find_subword_marker(texts: Iterable[str]) -> str | None:
    """The first marker of subword-nmt, SentencePiece, GPT-2 or WordPiece left in `texts`."""
    match = _MARKER.search(" ".join(texts))
    return match[0] if match else None


def scheme_of(symbols: Sequence[str]) -> str | None:
    """`sentencepiece` or `subword_nmt` for a dictionary with their markers, and otherwise None."""
    common = symbols[:COMMON_SYMBOLS]
    word_starts = sum(symbol.startswith("▁") for symbol in common)
    word_parts = sum(symbol.endswith("@@") and symbol != "@@" for symbol in common)
    if not word_starts and not word_parts:
        return None
    return "sentencepiece" if word_starts > word_parts else "subword_nmt"


def has_moses_escapes(symbols: Sequence[str]) -> bool:
    """Whether a dictionary has what only Moses's tokenizer writes."""
    return any(each.startswith(("&apos;", "&quot;", "@-@")) for each in symbols[:COMMON_SYMBOLS])


def remove_subwords(text: str, scheme: str) -> str:
    """Join the pieces of each word, as fairseq's `--remove-bpe SCHEME` does."""
    if scheme == "sentencepiece":
        return text.replace(" ", "").replace("▁", " ").strip()
    return f"{text} ".replace("@@ ", "").rstrip()
