"""Text that a metric misreads: a model's own tokens, and words with no spaces between them."""

import re
from collections.abc import Iterable

_ANGLED = re.compile(
    r"<(/?(s|pad|eos|bos|sos|sos/eos|blank|mask|think|thinking|reasoning|answer)"
    r"|(start|end)_of_turn|extra_id_\d+|[|｜][^<>\s]{1,40}[|｜])>"
)
_BRACKETED = re.compile(r"\[(PAD|CLS|SEP|MASK|EOS|BOS|/?INST|/?THINK)\]")
# As M2M-100, OPUS-MT, NLLB and mBART write them.
_LANGUAGE = re.compile(
    r"__[a-z]{2,3}__|>>[a-z]{2,3}<<|[a-z]{3}_[A-Z][a-z]{3}\b|[a-z]{2}_[A-Z]{2}\b"
)

# For each script without spaces: its letters, and the tokenizers that split them, the usual first.
_UNSPACED = {
    "Thai, Lao, Khmer or Burmese": (r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]", ("char",)),
    "Japanese": (r"[\u3040-\u30ff]", ("char", "ja-mecab")),
    "Chinese": (r"[\u3400-\u9fff]", ("zh", "char", "ja-mecab")),
}
_SPLIT_ANY_SCRIPT = ("spm", "flores101", "flores200", "spBLEU-1K")
# Text that was segmented into words has fewer characters in each, on average.
_LONG_TOKEN = 8
# So many texts show the script.
SCRIPT_SAMPLE = 100


def find_leftover(texts: Iterable[str]) -> str | None:
    """A warning about special tokens or reasoning in `texts`, if they have any."""
    joined = "\n".join(texts)
    if not (_ANGLED.search(joined) or _BRACKETED.search(joined) or _LANGUAGE.match(joined)):
        return None
    matches = [_LANGUAGE.match(joined), *_ANGLED.finditer(joined), *_BRACKETED.finditer(joined)]
    tokens = list(dict.fromkeys(match[0] for match in matches if match))
    if thinking := next((each for each in tokens if re.search("(?i)think|reason", each)), None):
        return (
            f"the text holds a model's reasoning, marked by {thinking.replace('/', '')}, which is "
            "scored as if it were the answer; remove it first"
        )
    return (
        f"the text holds the special token(s) {' '.join(tokens[:5])}, which are scored as words; "
        "remove them first"
    )


def find_unseen_words(texts: Iterable[str], tokenizer: str) -> str | None:
    """A warning if most of `texts` is in a script that BLEU's `tokenizer` leaves in one piece."""
    texts = [text for text in texts if text.strip()]
    tokens = " ".join(texts).split()
    joined = "".join(tokens)
    if joined.isascii() or tokenizer in _SPLIT_ANY_SCRIPT:
        return None
    is_segmented = len(tokens) >= 2 * len(texts) and len(joined) < _LONG_TOKEN * len(tokens)
    counts = {name: len(re.findall(letters, joined)) for name, (letters, _) in _UNSPACED.items()}
    if is_segmented or 3 * sum(counts.values()) < len(joined):
        return None
    # Japanese has Chinese characters too, so its own need only be a fair part.
    name = next(name for name, count in counts.items() if 5 * count >= sum(counts.values()))
    suited = _UNSPACED[name][1]
    if tokenizer in suited:
        return None
    return (
        f"the text is {name} with no spaces between words, which the tokenizer {tokenizer} cannot "
        f"split, so BLEU finds hardly any matches; give --tokenize {suited[0]}, or use chrF"
    )
