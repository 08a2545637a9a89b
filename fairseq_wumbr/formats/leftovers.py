"""Text that a metric misreads: a model's own tokens, and words with no spaces between them."""

import re
from collections.abc import Iterable

_ANGLED = re.compile(
    r"[<◁](/?(s|pad|eos|bos|sos|sos/eos|eot|eot_id|sep|cls|blank|mask|answer"
    r"|(\w+:)?(think|thinking|thought|reasoning))"
    r"|(start|end)_of_turn|(extra_id_|unused)\d+|0x[0-9A-F]{2}|[|｜][^<>\s]{1,40}[|｜])[>▷]",
    re.IGNORECASE,
)
_BRACKETED = re.compile(r"\[(PAD|CLS|SEP|MASK|EOS|BOS|/?INST|/?THINK)\]")
# As M2M-100, OPUS-MT, NLLB, mBART and MADLAD write them.
_LANGUAGE = re.compile(
    r"__[a-z]{2,3}__|>>[a-z]{2,3}<<|[a-z]{3}_[A-Z][a-z]{3}\b|[a-z]{2}_[A-Z]{2}\b|<2[a-z]{2,3}>"
)
_REASONING = re.compile("think|thought|reason", re.IGNORECASE)

# For each script without spaces: its letters, and the tokenizers that split them, the usual first.
_UNSPACED = {
    "Thai, Lao, Khmer or Burmese": (r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]", ("char",)),
    "Japanese": (r"[\u3040-\u30ff]", ("char", "ja-mecab")),
    "Chinese": (r"[\u3400-\u9fff]", ("zh", "char", "ja-mecab")),
}
_SPLIT_ANY_SCRIPT = ("spm", "flores101", "flores200", "spBLEU-1K")
# Text that was segmented into words has fewer characters in each, on average.
_LONG_TOKEN = 8
# So many sources show what the texts of a file are like.
SAMPLE = 100


def find_leftover(texts: Iterable[str]) -> str | None:
    """A warning about special tokens or reasoning in `texts`, if they have any."""
    joined = "\n".join(texts)
    if "\x1b[" in joined:
        return "the text holds a terminal's colour codes, which are scored too; remove them first"
    matches = [_LANGUAGE.match(joined)]
    # Looking for one character is many times quicker than either search.
    if "<" in joined or "◁" in joined:
        matches += _ANGLED.finditer(joined)
    if "[" in joined:
        matches += _BRACKETED.finditer(joined)
    tokens = list(dict.fromkeys(match[0] for match in matches if match))
    if not tokens:
        return None
    if thinking := next(filter(_REASONING.search, tokens), None):
        return (
            f"the text holds a model's reasoning, marked by {thinking.replace('/', '')}, which is "
            "scored as if it were the answer; remove it first"
        )
    return (
        f"the text holds the special token(s) {' '.join(tokens[:5])}, which are scored as words; "
        "remove them first"
    )


def find_unspaced_script(texts: Iterable[str]) -> str | None:
    """The script of most of `texts`, if it has no spaces between words and nobody added any."""
    texts = [text for text in texts if text.strip()]
    tokens = " ".join(texts).split()
    joined = "".join(tokens)
    if joined.isascii():
        return None
    is_segmented = len(tokens) >= 2 * len(texts) and len(joined) < _LONG_TOKEN * len(tokens)
    counts = {name: len(re.findall(letters, joined)) for name, (letters, _) in _UNSPACED.items()}
    if is_segmented or 3 * sum(counts.values()) < len(joined):
        return None
    # Japanese has Chinese characters too, so its own need only be a fair part.
    return next(name for name, count in counts.items() if 5 * count >= sum(counts.values()))


def find_unseen_words(texts: Iterable[str], tokenizer: str) -> str | None:
    """A warning if most of `texts` is in a script that BLEU's `tokenizer` leaves in one piece."""
    name = find_unspaced_script(texts)
    if name is None or tokenizer in (*_SPLIT_ANY_SCRIPT, *_UNSPACED[name][1]):
        return None
    return (
        f"the text is {name} with no spaces between words, which the tokenizer {tokenizer} cannot "
        f"split, so BLEU finds hardly any matches; give --tokenize {_UNSPACED[name][1][0]}, or use "
        "chrF"
    )
