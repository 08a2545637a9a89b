"""Turns a model's raw output into the text that metrics should see.

It joins subwords, and removes special tokens, language tags, and a chat model's prompt and
reasoning. Ordinary text can contain any of these marks, so an ambiguous one is removed only if a
large enough share of the job's lines has it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from fairseq_wumbr.core.pool import Hypothesis, Pool

# What `--remove-bpe` takes, as fairseq spells it.
SCHEMES = ("subword_nmt", "@@ ", "@@", "sentencepiece")

# How many of a dictionary's first, most frequent symbols we look at to tell its subword scheme.
COMMON_SYMBOLS = 2000

# Each scheme's mark, and the share of lines that must have it. The share is low for schemes that
# mark only the words that they split.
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

# Special tokens that models leave in their output.
_TOKEN = (
    r"(?i:</?(?:s|pad|eos|bos|sos|sos/eos|eot|sep|cls|blank|answer)>)"
    r"|\[(?:PAD|CLS|SEP|EOS|BOS)\]|<[|｜][^<>\s]{1,40}[|｜]>|<(?:(?:extra_id_|unused)\d+|end_of_turn)>"
)
# As M2M-100, OPUS-MT, NLLB, mBART and MADLAD write them. The last are NLLB's three data tags.
_LANGUAGE_TAG = (
    r"__[a-z]{2,3}(?:_[A-Za-z]{2,4})?__|>>[a-z]{2,3}(?:_[A-Z][a-z]{3})?<<|<2[a-z]{2,3}>"
    r"|\[[a-z]{2}_[A-Z]{2}\]|<lang:\w+>|[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}"
    r"|<(?:MINED|MMT_BT|SMT_BT)_DATA>"
)
_THINKING = r"(?:\w{1,20}:)?(?:think|thinking|thought|reasoning)"

_TOKENS = re.compile(rf" ?(?:(?:{_TOKEN}) ?)+")
_LANGUAGE = re.compile(_LANGUAGE_TAG)
_TAG_AT_AN_END = re.compile(rf"^(?:{_LANGUAGE_TAG}) ?|(?<![\w,:]) (?:{_LANGUAGE_TAG})$")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
# In a chat model's text, what comes before the first of these is the prompt, and what comes after
# the second is not part of the answer.
_PROMPT_ENDS = re.compile(
    r"(?:<\|im_start\|>|<start_of_turn>|<\|start_header_id\|>)(?:assistant|model)\b"
    r"(?:<\|end_header_id\|>)?|<\|assistant\|>|\[/INST\]"
)
_ANSWER_ENDS = re.compile(r"(?<=[^>])(?:<\|(?:endoftext|im_end|eot_id)\|>|<end_of_turn>)")
_REASONING_STARTS = re.compile(
    rf"\s*(?:[<◁]{_THINKING}[>▷]|\[THINK\]|<\|channel\|>analysis|<\|begin_of_thought\|>)", re.I
)
_REASONING_ENDS = re.compile(
    rf"(?<![a-z] )(?:[<◁]/{_THINKING}[>▷]|\[/THINK\])"
    r"|<\|channel\|>final<\|message\|>|<\|end_of_thought\|>",
    re.I,
)
# Ordinary text never ends in one of these, so they are removed even from a single line.
_LAST_TOKENS = ("</s>", "<pad>", "<eos>", "<EOS>", "<PAD>", "<end_of_turn>", "|>", "｜>")
# How many lines we sample to find out which marks a job's text has.
_SAMPLE = 200


def scheme_of_lines(lines: Sequence[str]) -> str | None:
    """The subword scheme whose marks are left in these non-blank lines, if any."""
    for scheme, (mark, share) in _MARKS.items():
        found = [pieces for pieces in map(mark.findall, lines) if pieces]
        # A single line may merely talk about such marks, and a single ##word may be a hashtag.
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
    """Whether a dictionary is for GPT-2's BPE, whose pieces fairseq writes as numbers."""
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


@dataclass(frozen=True)
class Cleaner:
    """Removes from hypotheses the kinds of marks that a job's text was found to have.

    These are the subword marks of `scheme`, special `tokens` such as </s>, `language_tags`, and the
    `reasoning` that a chat model writes before its answer.
    """

    scheme: str | None = None
    tokens: bool = False
    language_tags: bool = False
    reasoning: bool = False

    @classmethod
    def for_lines(cls, texts: Sequence[str], remove_bpe: str | None = None) -> "Cleaner":
        """Find out which marks these lines have. `remove_bpe` is the value of `--remove-bpe`."""
        sample = texts[:: len(texts) // _SAMPLE + 1]
        lines = [text for text in dict.fromkeys(sample) if text.strip()]

        def is_common(count: int, share: float) -> bool:
            """A single line among several does not count, since it may talk about the mark."""
            return count > share * len(lines) and (count > 1 or len(lines) < 3)

        marked = list(filter(_may_have_tokens, lines))
        reasons = [_REASONING_ENDS.search(line) or _REASONING_STARTS.match(line) for line in marked]
        reasoning = is_common(sum(map(bool, reasons)), 0.2)
        answers = list(map(cls(reasoning=reasoning)._answer, marked))
        tokens = is_common(sum(map(_shows_tokens, answers)), 0.1)
        lines = list(map(cls(tokens=tokens, reasoning=reasoning).without_tokens, lines))
        language_tags = is_common(sum(bool(_TAG_AT_AN_END.search(line)) for line in lines), 0.75)
        lines = list(map(cls(language_tags=language_tags).without_tokens, lines))
        # The marks found in the text take precedence over the flag, which may name the wrong
        # scheme.
        scheme = None if remove_bpe == "none" else scheme_of_lines(lines) or remove_bpe
        return cls(scheme, tokens, language_tags, reasoning)

    def __or__(self, later: "Cleaner") -> "Cleaner":
        return Cleaner(
            later.scheme or self.scheme,
            later.tokens or self.tokens,
            later.language_tags or self.language_tags,
            later.reasoning or self.reasoning,
        )

    def without_tokens(self, text: str) -> str:
        if _may_have_tokens(text):
            text = self._answer(_COLOUR_CODE.sub("", text))
            if (self.tokens or text.rstrip().endswith(_LAST_TOKENS)) and not _is_markup(text):
                text = _without_tokens(text)
        return _TAG_AT_AN_END.sub("", text) if self.language_tags else text

    def clean(self, hypotheses: Sequence[Hypothesis]) -> Sequence[Hypothesis]:
        """The cleaned hypotheses, or the same object if nothing changes, as is usual."""
        texts = [each.text for each in hypotheses]
        if not (self.scheme or self.language_tags or _may_have_tokens("".join(texts))):
            return hypotheses
        in_pieces = {each.member for each in hypotheses if _is_in_pieces(each.text, self.scheme)}
        # These members only close their reasoning, because the opening tag was in their prompt.
        prompted = {each.member for each in hypotheses if self._only_ends_reasoning(each.text)}
        cleaned = []
        for each in hypotheses:
            text = self.without_tokens(each.text)
            if each.member in prompted and not _REASONING_ENDS.search(each.text):
                text = ""  # it was cut off while it reasoned
            if self.scheme and each.member in in_pieces:
                text = remove_subwords(text, self.scheme)
            cleaned.append(Hypothesis(text, each.member, each.logprob, each.score, each.features))
        return hypotheses if [each.text for each in cleaned] == texts else cleaned

    def _answer(self, text: str) -> str:
        """Remove the prompt and the reasoning that precede a chat model's answer."""
        if self.tokens:
            text = _after_last(_PROMPT_ENDS, text)
        opens = _REASONING_STARTS.match(_TOKENS.sub("", text, 1)) or _REASONING_STARTS.match(text)
        if _REASONING_ENDS.search(text):
            return _after_last(_REASONING_ENDS, text) if opens or self.reasoning else text
        # A model that was cut off while it reasoned gave no answer.
        return "" if opens and self.reasoning else text

    def _only_ends_reasoning(self, text: str) -> bool:
        ends = self.reasoning and _REASONING_ENDS.search(text)
        return bool(ends) and not _REASONING_STARTS.search(text)


@dataclass(frozen=True)
class PoolCleaner:
    """One `Cleaner` each for hypotheses, references and sources, which different tools may write.

    `remove_bpe` is the value of `--remove-bpe`.
    """

    remove_bpe: str | None = None
    hypotheses: Cleaner = Cleaner()
    references: Cleaner = Cleaner()
    sources: Cleaner = Cleaner()

    def seeing(self, pools: Sequence[Pool]) -> "PoolCleaner":
        """A cleaner that removes the marks found so far, and also those found in these pools."""
        sides = (
            (self.hypotheses, [each.text for pool in pools for each in pool.hypotheses]),
            (self.references, [each.text for pool in pools for each in pool.references or ()]),
            (self.sources, [pool.source for pool in pools if pool.source]),
        )
        cleaners = (known | Cleaner.for_lines(texts, self.remove_bpe) for known, texts in sides)
        return PoolCleaner(self.remove_bpe, *cleaners)

    def may_change(self, pools: Sequence[Pool]) -> bool:
        """A quick test that is False if these pools certainly have nothing to remove."""
        if any(each != Cleaner() for each in (self.hypotheses, self.references, self.sources)):
            return True
        lists = [pool.hypotheses for pool in pools] + [pool.references or () for pool in pools]
        text = "".join([each.text for hypotheses in lists for each in hypotheses])
        return any(mark in text for mark in ("<", "\x1b", "◁", "[/", "@@", "▁", " ##", " Ġ", "￭"))

    def clean(self, pool: Pool) -> Pool:
        """The cleaned pool, or the same object if nothing changes.

        A source only has its subwords joined. It keeps its special tokens, which a user may want.
        """
        hypotheses = self.hypotheses.clean(pool.hypotheses)
        references = pool.references and self.references.clean(pool.references)
        source, scheme = pool.source, self.sources.scheme
        if source and scheme and _is_in_pieces(source, scheme):
            source = remove_subwords(source, scheme)
        is_same = hypotheses is pool.hypotheses and references is pool.references
        if is_same and source == pool.source:
            return pool
        return Pool(pool.id, hypotheses, source, references)


def model_tokens(symbols: Sequence[str], counts: Sequence[int]) -> set[int]:
    """The indices of the dictionary symbols that are not text: language tags and GPT-2 fillers."""
    # The other symbols of GPT-2's BPE are numbers, and its decoder fails on a filler.
    has_fillers = is_gpt2_dictionary(symbols)
    found = set()
    for place, (symbol, count) in enumerate(zip(symbols, counts, strict=True)):
        # A language tag is either very frequent or was added to the dictionary without a count. A
        # real word such as __eq__ is neither.
        may_be_tag = (place < 200 or count <= 1) and ("_" in symbol or symbol[:1] in "<>")
        is_filler = has_fillers and symbol.startswith("madeupword")
        if is_filler or (may_be_tag and _LANGUAGE.fullmatch(symbol)):
            found.add(place)
    return found


def is_reasoning_tag(line: str) -> bool:
    """Whether a line has nothing but the tag that opens or closes a model's reasoning."""
    return any(each.fullmatch(line.strip()) for each in (_REASONING_STARTS, _REASONING_ENDS))


def _is_in_pieces(text: str, scheme: str | None) -> bool:
    """Joining SentencePiece's pieces deletes spaces, which a text without its mark must keep."""
    return scheme != "sentencepiece" or "▁" in text


def _may_have_tokens(text: str) -> bool:
    """A quick test that spares most lines the slow patterns."""
    return "<" in text or "[" in text or "◁" in text


def _shows_tokens(text: str) -> bool:
    """Whether a line starts or ends with a special token. One in the middle may be real text."""
    if _PROMPT_ENDS.search(text) or _ANSWER_ENDS.search(text):
        return True
    text = _TAG_AT_AN_END.sub("", text.strip())
    at_an_end = (each.start() == 0 or each.end() == len(text) for each in _TOKENS.finditer(text))
    return any(at_an_end) and not _is_markup(text)


def _is_markup(text: str) -> bool:
    """Whether <s> and </s> are HTML's strike-through tags here, and not special tokens."""
    before, opening, rest = text.partition("<s>")
    struck, closing, after = rest.partition("</s>")
    if not (opening and closing and struck.strip()):
        return False
    return bool(_LANGUAGE.sub("", _TOKENS.sub("", before + after)).strip())


def _without_tokens(text: str) -> str:
    """Remove special tokens and the spaces next to them. Other spaces may indent code, and stay."""
    first, *others = _TOKENS.split(_ANSWER_ENDS.split(text, 1)[0])
    kept = " ".join(part for part in (first, *others) if part.strip())
    return text if kept == text else kept.rstrip().lstrip("\n")


def _after_last(mark: re.Pattern[str], text: str) -> str:
    *before, last = mark.split(text)
    return last.lstrip(" ").lstrip("\r\n").rstrip() if before else text
