"""Detects a text's writing system, and splits text into words with or without spaces.

The writing system, or script, decides which tokenizer a metric needs.
"""

import re
from collections import Counter
from collections.abc import Iterable
from enum import Enum

import regex

# The letters of the scripts that put no spaces between words, other than Chinese and Japanese.
OTHER_UNSPACED = (
    r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Yi}\p{Tai_Le}\p{New_Tai_Lue}\p{Tai_Tham}"
    r"\p{Tai_Viet}\p{Balinese}\p{Javanese}"
)
UNSPACED = rf"\p{{Han}}\p{{Hiragana}}\p{{Katakana}}{OTHER_UNSPACED}"

_LETTER = regex.compile(r"[\p{L}\p{M}]")
_HAN = regex.compile(r"\p{Han}")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_HANGUL = regex.compile(r"\p{Hangul}")
_OTHER = regex.compile(f"[{OTHER_UNSPACED}]")
_ANY = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]")
_SPACED_WORD = regex.compile(rf"[^\W\d{UNSPACED}\p{{Hangul}}]+")
_SPACE_AFTER_LETTER = regex.compile(f"(?<=[{UNSPACED}]) ")
_UNSPACED_LETTER = regex.compile(f"[{UNSPACED}]")

# A run of letters and digits, or else any one character with its accents.
_WORD = regex.compile(rf"[^\W{UNSPACED}]+|(?=\S)\X")
_SPACED_TOKEN = regex.compile(rf"[^\s{UNSPACED}]+|\S")
_LONG_WORD = regex.compile(rf"[^\W{UNSPACED}]{{4,}}|[{UNSPACED}]")
_LONG_SPACED_TOKEN = regex.compile(rf"[^\W{UNSPACED}]{{4,}}")
# Without spaces, a word is taken to be two Chinese characters, or four letters or syllables.
_WORD_SIZED = regex.compile(rf"\p{{Han}}{{2}}|(?:(?!\p{{Han}})(?=[{UNSPACED}])\X){{4}}")


class Script(Enum):
    """The groups of scripts that need different tokenizers. The values are used in messages."""

    SPACED = "a script with spaces"
    CHINESE = "Chinese"
    JAPANESE = "Japanese"
    KOREAN = "Korean"
    OTHER = "a script without spaces"

    @property
    def tokenizer(self) -> str:
        """The tokenizer that sacreBLEU picks for the language, or `char` if it has none."""
        return _TOKENIZERS[self]

    @property
    def is_unspaced(self) -> bool:
        return self not in (Script.SPACED, Script.KOREAN)

    def serves(self, other: "Script") -> bool:
        """Whether this script's tokenizer also finds the words of `other`."""
        if self is Script.OTHER or other in (self, Script.SPACED):
            return True
        # A line of Japanese may well have only Chinese characters.
        return self is Script.JAPANESE and other is Script.CHINESE


_TOKENIZERS = {
    Script.SPACED: "13a",
    Script.CHINESE: "zh",
    Script.JAPANESE: "ja-mecab",
    Script.KOREAN: "ko-mecab",
    Script.OTHER: "char",
}
_LANGUAGES = {
    Script.CHINESE: "zh zho chi cn cmn yue wuu lzh hans hant",
    Script.JAPANESE: "ja jp jpn",
    Script.KOREAN: "ko kor",
    Script.OTHER: "th tha lo lao km khm my mya bur shn bo bod tib dz dzo",
}


def script_of(texts: Iterable[str], share: float = 0.15) -> Script:
    """The script of a job's lines.

    A script with a special tokenizer wins if only `share` of the lines have it, because those
    tokenizers split Latin text too. Text that is already segmented into words counts as spaced.
    """
    lines = [text for text in texts if _LETTER.search(text)]
    found = Counter(map(_script_of_line, lines))
    special = len(lines) - found[Script.SPACED]
    if not special or special < share * len(lines):
        return Script.SPACED
    if 2 * found[Script.KOREAN] > special:
        return Script.KOREAN
    if 4 * found[Script.OTHER] >= special:
        return Script.SPACED if _is_segmented(lines, word_length=7) else Script.OTHER
    if _is_segmented(lines, word_length=2.5):
        return Script.SPACED
    return Script.JAPANESE if 4 * found[Script.JAPANESE] >= special else Script.CHINESE


def script_of_scored(references: Iterable[str], outputs: Iterable[str]) -> Script:
    """The script to evaluate with, which is that of the references.

    References that are segmented into words count as spaced only if the outputs are too.
    """
    references = list(references)
    script = script_of(references)
    if script is Script.SPACED and script_of(outputs).is_unspaced:
        return script_of(_SPACE_AFTER_LETTER.sub("", text) for text in references)
    return script


def script_of_language(code: str) -> Script | None:
    """The script of a code such as `zh`, `ja_XX` or `tha_Thai`, if it needs its own tokenizer."""
    language = re.split("[-_]", code.lower())[0]
    return next((each for each, codes in _LANGUAGES.items() if language in codes.split()), None)


def script_of_dictionary(symbols: Iterable[str], counts: Iterable[int]) -> Script | None:
    """The script of most of the text that a dictionary was counted on. None if it mixes several."""
    found: Counter[Script] = Counter()
    for symbol, count in zip(symbols, counts, strict=True):
        if _LETTER.search(symbol):
            found[_script_of_line(symbol)] += max(count, 1)
    special = found.total() - found[Script.SPACED]
    if 10 * special <= found.total():
        return Script.SPACED
    if 4 * special < 3 * found.total():
        return None
    # Many Japanese symbols are Chinese characters. If a tenth have kana, count those as Japanese.
    if 10 * found[Script.JAPANESE] > special and found[Script.CHINESE] < 4 * found[Script.JAPANESE]:
        found[Script.JAPANESE] += found.pop(Script.CHINESE, 0)
    script, count = found.most_common(1)[0]
    return script if 4 * count >= 3 * special else None


def splits_unspaced_words(script: Script, tokenize: str | None) -> bool:
    """Whether TER and WER split words that have no spaces between them.

    `tokenize` is the tokenizer that the user named for BLEU, if any.
    """
    return tokenize != "none" and (script.is_unspaced or tokenize in ("zh", "ja-mecab"))


def _script_of_line(text: str) -> Script:
    if text.isascii() or not _ANY.search(text):
        return Script.SPACED
    han, kana, hangul, other = (len(each.findall(text)) for each in (_HAN, _KANA, _HANGUL, _OTHER))
    # A mixed line goes to the script with more words. We count a Chinese, Japanese or Korean
    # character as one word, and a letter of Thai and the like as a quarter of one.
    if han + kana + hangul + other / 4 < len(_SPACED_WORD.findall(text)):
        return Script.SPACED
    if max(hangul, other) > han + kana:
        return Script.KOREAN if hangul > other else Script.OTHER
    return Script.JAPANESE if 8 * kana > han else Script.CHINESE


def _is_segmented(lines: list[str], word_length: float) -> bool:
    """Whether there are spaces at least every `word_length` characters, on average."""
    lines = [line for line in lines if _UNSPACED_LETTER.search(line)]
    words = [word for line in lines for word in line.split() if _UNSPACED_LETTER.search(word)]
    return len(words) >= 2 * len(lines) and sum(map(len, words)) < word_length * len(words)


def split_words(text: str) -> list[str]:
    """Split into words. Each punctuation mark and each character of an unspaced script is one."""
    return _WORD.findall(text)


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where each of `split_words(text)` starts and ends."""
    return [match.span() for match in _WORD.finditer(text)]


def count_words(text: str) -> int:
    """Words between spaces. Each character counts as one in a script that has no spaces."""
    return len(text.split()) if text.isascii() else len(_SPACED_TOKEN.findall(text))


def count_repeats(text: str) -> int:
    """Count the repeated words in a text, ignoring case.

    Only words of four letters or more count, since short ones such as "the" repeat normally. In a
    script without spaces, each character counts as a word.
    """
    words = _LONG_WORD.findall(text.lower())
    return len(words) - len(set(words))


def count_word_repeats(text: str) -> int:
    """Like `count_repeats`, but in a script without spaces only word-sized runs count.

    Single characters repeat all the time, so counting them would favour short outputs.
    """
    words = _LONG_SPACED_TOKEN.findall(text.lower())
    repeats = len(words) - len(set(words))
    if text.isascii():
        return repeats
    seen, counted_up_to = set(), 0
    for match in _WORD_SIZED.finditer(text, overlapped=True):
        if match[0] in seen and match.start() >= counted_up_to:
            repeats, counted_up_to = repeats + 1, match.end()
        seen.add(match[0])
    return repeats


def is_unspaced_character(word: str) -> bool:
    """Whether this word of `split_words` is a character of a script without spaces."""
    return _UNSPACED_LETTER.match(word) is not None


def is_long_word(word: str) -> bool:
    """Whether `count_repeats` would count it."""
    return _LONG_WORD.fullmatch(word) is not None
