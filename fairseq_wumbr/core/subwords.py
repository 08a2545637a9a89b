"""Subword markers: noticing them, since utilities should see words, and removing them."""

import re
from collections.abc import Sequence
from contextlib import suppress

# What `--remove-bpe` takes, as fairseq spells it.
SCHEMES = ("subword_nmt", "@@ ", "@@", "sentencepiece")

# So many of a dictionary's first symbols, which are its most frequent, show its scheme.
COMMON_SYMBOLS = 2000

# Each scheme's mark, and the share of lines that shows it. Some mark only the rarer words.
_MARKS = {
    "sentencepiece": (re.compile(r"^▁(?![▁-█])\S*| ▁\w\S*(?= .*▁\w)"), 0.2),
    "subword_nmt": (re.compile(r"[^\s@]@@ \S+"), 0.05),
    "wordpiece": (re.compile(r"\w ##\w+"), 0.05),
    "opennmt": (re.compile(r"\S￭ \S+|\S ￭\S+"), 0.05),
    "word_ends": (re.compile(r"\w</w>(?: \S+|$)"), 0.5),
}
_BYTE_PIECES = re.compile(r"(?:<0x[0-9A-F]{2}>)+")
# GPT-2 spells each byte as a visible character: itself if it is one, or else one from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_GPT2_BYTES = {256 + place: byte for place, byte in enumerate(_HIDDEN)}


def scheme_of_lines(lines: Sequence[str]) -> str | None:
    """The subword scheme whose marks are left in these lines, if any. None of them is blank."""
    for scheme, (mark, share) in _MARKS.items():
        found = [pieces for pieces in map(mark.findall, lines) if pieces]
        # One line among several may be about such marks, and one word may be a hashtag.
        kinds = len({piece for pieces in found for piece in pieces})
        is_rare = (len(found) < 2 and len(lines) > 3) or (scheme == "wordpiece" and kinds < 2)
        if len(found) > share * len(lines) and not is_rare:
            return scheme
    # GPT-2 begins nearly every word with Ġ, and Maltese only a few.
    words = " ".join(lines).split()
    marks = sum(word.startswith("Ġ") for word in words)
    return "gpt2" if marks > max(2, 0.4 * len(words)) else None


def scheme_of(symbols: Sequence[str]) -> str | None:
    """`sentencepiece` or `subword_nmt` for a dictionary with their markers, and otherwise None."""
    common = symbols[:COMMON_SYMBOLS]
    word_starts = sum(symbol.startswith("▁") for symbol in common)
    word_parts = sum(symbol.endswith("@@") and symbol != "@@" for symbol in common)
    if not word_starts and not word_parts:
        return None
    return "sentencepiece" if word_starts > word_parts else "subword_nmt"


def is_gpt2_dictionary(symbols: Sequence[str]) -> bool:
    """fairseq writes GPT-2's pieces as their numbers."""
    common = symbols[:COMMON_SYMBOLS]
    return 2 * sum(map(str.isdecimal, common)) > len(common)


def has_moses_escapes(symbols: Sequence[str]) -> bool:
    """Whether a dictionary has what only Moses's tokenizer writes."""
    return any(each.startswith(("&apos;", "&quot;", "@-@")) for each in symbols[:COMMON_SYMBOLS])


def remove_subwords(text: str, scheme: str) -> str:
    """Join the pieces of each word, as fairseq's `--remove-bpe SCHEME` does."""
    if scheme == "wordpiece":
        return text.replace(" ##", "")
    if scheme == "opennmt":
        return re.sub(" ?￭ ?", "", text)
    if scheme == "word_ends":
        return text.replace(" ", "").replace("</w>", " ").strip() if "</w>" in text else text
    if scheme == "gpt2":
        with suppress(UnicodeEncodeError):  # a line with other characters is words already
            spelled = text.replace(" ", "").translate(_GPT2_BYTES).encode("latin-1")
            return spelled.decode(errors="replace").strip()
        return text
    if scheme != "sentencepiece":
        return f"{text} ".replace("@@ ", "").rstrip()
    return decode_byte_pieces(text.replace(" ", "").replace("▁", " ").strip())


def decode_byte_pieces(text: str) -> str:
    """SentencePiece spells a character that it lacks as bytes, such as `<0xC3><0xA9>`."""

    def character(match: re.Match[str]) -> str:
        return bytes.fromhex(re.sub("<0x|>", "", match[0])).decode(errors="replace")

    return _BYTE_PIECES.sub(character, text)
