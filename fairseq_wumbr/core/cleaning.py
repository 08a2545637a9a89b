"""Turns a model's output into the text that metrics see: whole words, and none of its own tokens.

Ordinary text can hold any of these marks, so the doubtful ones are judged by the share of a job's
lines that have them.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.core.subwords import remove_subwords, scheme_of_lines

# These might be markup, or words of a text about models, so only a line's ends show what they are.
_EDGE_TOKEN = (
    r"(?i:</?(?:s|pad|eos|bos|sos|sos/eos|eot|sep|cls|blank|mask|answer)>)"
    r"|\[(?:PAD|CLS|SEP|EOS|BOS|/?INST)\]"
)
_SURE_TOKEN = (
    r"(?:<\|im_start\|>|<start_of_turn>)(?:assistant|model)\b|<\|start_header_id\|>assistant\b"
    r"|<[|｜][^<>\s]{1,40}[|｜]>|<(?:(?:start|end)_of_turn|(?:extra_id_|unused)\d+)>"
)
# As M2M-100, OPUS-MT, NLLB, mBART and MADLAD write them.
_LANGUAGE_TAG = (
    r"__[a-z]{2,3}(?:_[A-Za-z]{2,4})?__|>>[a-z]{2,3}(?:_[A-Z][a-z]{3})?<<|<2[a-z]{2,3}>"
    r"|\[[a-z]{2}_[A-Z]{2}\]|<lang:\w+>|(?<!\w)(?:[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2})\b"
)
_THINKING = r"(?:\w{1,20}:)?(?:think|thinking|thought|reasoning)"

_EDGE = re.compile(_EDGE_TOKEN)
_SURE = re.compile(_SURE_TOKEN)
_LANGUAGE = re.compile(_LANGUAGE_TAG)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
_REASONING_STARTS = re.compile(rf"\s*(?:[<◁]{_THINKING}[>▷]|\[THINK\]|<\|channel\|>analysis)", re.I)
_REASONING_ENDS = re.compile(
    rf"[<◁]/{_THINKING}[>▷]|\[/THINK\]|<\|channel\|>final<\|message\|>", re.I
)
# The longest of those tokens, with room to spare.
_TOKEN_CHARACTERS = 24


@dataclass(frozen=True)
class Cleaner:
    """`scheme` names the subword marks to remove, if any.

    With `bare_reasoning`, lines begin with reasoning whose opening tag was part of the prompt.
    """

    scheme: str | None = None
    language_tags: bool = False
    bare_reasoning: bool = False

    @classmethod
    def for_lines(cls, texts: Iterable[str], remove_bpe: str | None = None) -> "Cleaner":
        """For a job of which `texts` are a sample. `remove_bpe` is the user's flag."""
        lines = [text for text in dict.fromkeys(texts) if text.strip()]
        bare_reasoning = 5 * sum(bool(_REASONING_ENDS.search(line)) for line in lines) > len(lines)
        lines = list(map(cls(bare_reasoning=bare_reasoning).without_tokens, lines))
        tagged = sum(_has_at_an_end(_LANGUAGE, line) for line in lines)
        # The text knows its marks better than a flag that is missing or mixed up.
        scheme = None if remove_bpe == "none" else scheme_of_lines(lines) or remove_bpe
        return cls(scheme, 4 * tagged > 3 * len(lines), bare_reasoning)

    def without_tokens(self, text: str) -> str:
        if _may_have_tokens(text):
            text = _without_tokens(self._without_reasoning(text))
        if self.language_tags and _has_at_an_end(_LANGUAGE, text):
            text = _without_tokens(_cut_out(_LANGUAGE, text, most=1))
        return text

    def clean(self, hypotheses: Sequence[Hypothesis]) -> Sequence[Hypothesis]:
        """The same object if nothing changes, which is nearly always, and quick to see."""
        texts = [each.text for each in hypotheses]
        if not (self.scheme or self.language_tags or _may_have_tokens("".join(texts))):
            return hypotheses
        in_pieces = {each.member for each in hypotheses if _is_in_pieces(each.text, self.scheme)}
        cleaned = []
        for each in hypotheses:
            text = self.without_tokens(each.text)
            if self.scheme and each.member in in_pieces:
                text = remove_subwords(text, self.scheme)
            cleaned.append(Hypothesis(text, each.member, each.logprob, each.score, each.features))
        return hypotheses if [each.text for each in cleaned] == texts else cleaned

    def _without_reasoning(self, text: str) -> str:
        opens = _REASONING_STARTS.match(text) or _REASONING_STARTS.match(_without_tokens(text))
        if not (opens or self.bare_reasoning):
            return text
        if ends := list(_REASONING_ENDS.finditer(text)):
            return text[ends[-1].end() :].strip()
        # A model that was cut off while it reasoned gave no answer.
        return "" if opens else text


@dataclass(frozen=True)
class PoolCleaner:
    """Hypotheses, references and sources each have a cleaner, since they may be written apart."""

    hypotheses: Cleaner
    references: Cleaner
    source_scheme: str | None

    @classmethod
    def for_pools(cls, pools: Sequence[Pool], remove_bpe: str | None = None) -> "PoolCleaner":
        """For a job of which `pools` are the first."""
        hypotheses = [text for pool in pools for text in sample_of(pool.hypotheses)]
        references = [text for pool in pools for text in sample_of(pool.references or ())]
        sources = Cleaner.for_lines((pool.source or "" for pool in pools), remove_bpe)
        return cls(
            Cleaner.for_lines(hypotheses, remove_bpe),
            Cleaner.for_lines(references, remove_bpe),
            sources.scheme,
        )

    def clean(self, pool: Pool) -> Pool:
        """The same object if nothing changes. A source keeps its tokens, which a user may want."""
        hypotheses = self.hypotheses.clean(pool.hypotheses)
        references = pool.references and self.references.clean(pool.references)
        source = pool.source
        if source and self.source_scheme and _is_in_pieces(source, self.source_scheme):
            source = remove_subwords(source, self.source_scheme)
        is_same = hypotheses is pool.hypotheses and references is pool.references
        if is_same and source == pool.source:
            return pool
        return Pool(pool.id, hypotheses, source, references)


def sample_of(hypotheses: Sequence[Hypothesis]) -> list[str]:
    """A few texts, from all over the list."""
    return [each.text for each in hypotheses[:: max(1, len(hypotheses) // 4)]]


def model_tokens(symbols: Sequence[str], counts: Sequence[int]) -> set[int]:
    """The places in a dictionary of what stands for no text: language tags, masks and fillers."""
    found = set()
    for place, (symbol, count) in enumerate(zip(symbols, counts, strict=True)):
        # A tag is in every sentence, or was added uncounted. A word such as __eq__ is neither.
        may_be_tag = (place < 200 or count <= 1) and ("_" in symbol or symbol[:1] in "<>")
        is_filler = symbol.startswith("madeupword") or symbol == "<mask>"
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
    """Many times quicker than any of the patterns."""
    return "<" in text or "[" in text or "◁" in text


def _without_tokens(text: str) -> str:
    text = _cut_out(_SURE, _COLOUR_CODE.sub("", text))
    # HTML strikes a part of a line through with <s> and </s>.
    before, opening, after = text.partition("<s>")
    struck, closing, after = after.partition("</s>")
    around = _LANGUAGE.sub("", _EDGE.sub("", before + after))
    if opening and closing and struck.strip() and around.strip():
        return text
    return _cut_out(_EDGE, text) if _has_at_an_end(_EDGE, text) else text


def _has_at_an_end(token: re.Pattern[str], text: str) -> bool:
    text = text.strip()
    last = token.finditer(text, max(0, len(text) - _TOKEN_CHARACTERS))
    return bool(token.match(text)) or any(match.end() == len(text) for match in last)


def _cut_out(token: re.Pattern[str], text: str, most: int = 0) -> str:
    parts = token.split(text, most)
    return text if len(parts) == 1 else " ".join(filter(None, map(str.strip, parts)))
