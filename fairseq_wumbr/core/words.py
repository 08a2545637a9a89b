"""Splits text into words, also where a script puts no spaces between them."""

import regex

from fairseq_wumbr.core.scripts import UNSPACED

# A run of letters and digits, or else any one character with its accents.
_WORD = regex.compile(rf"[^\W{UNSPACED}]+|(?=\S)\X")
_SPACED_WORD = regex.compile(rf"[^\s{UNSPACED}]+|\S")
_LONG_WORD = regex.compile(rf"[^\W{UNSPACED}]{{4,}}|[{UNSPACED}]")
_LONG_SPACED_WORD = regex.compile(rf"[^\W{UNSPACED}]{{4,}}")
# Without spaces, a word is taken to be two Chinese characters, or four letters or syllables.
_WORD_SIZED = regex.compile(rf"\p{{Han}}{{2}}|(?:(?!\p{{Han}})(?=[{UNSPACED}])\X){{4}}")


def split_words(text: str) -> list[str]:
    """Each punctuation mark is a word, and so is each character of Chinese, Japanese or Thai."""
    return _WORD.findall(text)


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where each of `split_words(text)` starts and ends."""
    return [match.span() for match in _WORD.finditer(text)]


def count_words(text: str) -> int:
    """Words between spaces. Each character counts as one in a script that has no spaces."""
    return len(text.split()) if text.isascii() else len(_SPACED_WORD.findall(text))


def count_repeats(text: str) -> int:
    """How often a word comes again, in any case. Short ones such as "the" do so rightly.

    A word counts from four letters on, and so does each character of a script without spaces.
    """
    words = _LONG_WORD.findall(text.lower())
    return len(words) - len(set(words))


def count_word_repeats(text: str) -> int:
    """As `count_repeats`, but without spaces it takes a stretch as long as a word to count.

    Single characters come again all the time, so counting them would favour short outputs.
    """
    words = _LONG_SPACED_WORD.findall(text.lower())
    repeats = len(words) - len(set(words))
    if text.isascii():
        return repeats
    seen, counted_up_to = set(), 0
    for match in _WORD_SIZED.finditer(text, overlapped=True):
        if match[0] in seen and match.start() >= counted_up_to:
            repeats, counted_up_to = repeats + 1, match.end()
        seen.add(match[0])
    return repeats


def is_long_word(word: str) -> bool:
    """Whether `count_repeats` would count it."""
    return _LONG_WORD.fullmatch(word) is not None
