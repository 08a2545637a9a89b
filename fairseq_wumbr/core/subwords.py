"""Subword markers: noticing them, since utilities should see words, and removing them."""

import re
from collections.abc import Iterable

# The spellings that fairseq's --remove-bpe takes for the two common schemes.
SCHEMES = ("subword_nmt", "@@ ", "@@", "sentencepiece")

_MARKER = re.compile(r"@@(?= |$)|▁|Ġ(?=[a-z])|(?<= )##(?=\w)")


def find_subword_marker(texts: Iterable[str]) -> str | None:
    """The first marker of subword-nmt, SentencePiece, GPT-2 or WordPiece left in `texts`."""
    match = _MARKER.search(" ".join(texts))
    return match[0] if match else None


def remove_subwords(text: str, scheme: str) -> str:
    """Join the pieces of each word, as fairseq's `--remove-bpe SCHEME` does."""
    if scheme == "sentencepiece":
        return text.replace(" ", "").replace("▁", " ").strip()
    return f"{text} ".replace("@@ ", "").rstrip()
