"""Warns of input that can be reranked, but hardly gives what the user is after."""

import logging
from collections.abc import Iterator

from fairseq_wumbr.core.subwords import find_subword_marker
from fairseq_wumbr.formats.combine import Sentence
from fairseq_wumbr.formats.frames import find_frame
from fairseq_wumbr.formats.inputs import InputOptions
from fairseq_wumbr.formats.leftovers import (
    SAMPLE,
    find_leftover,
    find_unseen_words,
    find_unspaced_script,
)
from fairseq_wumbr.formats.record import warn_of_skipped
from fairseq_wumbr.mbr.settings import Settings

logger = logging.getLogger(__name__)

# These utilities take whatever lies between spaces for a word.
_SPLIT_AT_SPACES = ("ter", "wer")


def with_warnings(
    sentences: Iterator[Sentence], options: InputOptions, settings: Settings
) -> Iterator[Sentence]:
    """Each warning comes once."""
    texts = _TextWarnings(settings)
    first, has_choice = None, False
    for sentence in with_skips_counted(sentences):
        if not sentence.skipped:
            first = first or sentence
            texts.read(sentence)
            has_choice = has_choice or len({each.text for each in sentence.pool.hypotheses}) > 1
        yield sentence
    texts.check_sample()
    if first is not None and not has_choice:
        _warn_of_no_choice(first, options)


def with_skips_counted(sentences: Iterator[Sentence]) -> Iterator[Sentence]:
    skipped = []
    for sentence in sentences:
        if sentence.skipped:
            skipped.append(sentence.where)
        yield sentence
    warn_of_skipped(skipped, "each gets an empty line, and takes no part in the rest")


class _TextWarnings:
    def __init__(self, settings: Settings):
        self._reads_source = bool(settings.source_readers)
        self._tokenizer = settings.tokenize if settings.depends_on("tokenize") else None
        self._marker: str | None = None
        self._leftover: str | None = None
        self._splitters = [term.name for term in settings.terms if term.name in _SPLIT_AT_SPACES]
        self._files = "", ""
        self._firsts: list[str] = []
        self._lasts: list[str] = []
        self._sampling = True

    def read(self, sentence: Sentence) -> None:
        pool = sentence.pool
        # The ends of the lists stand for the rest, which would take as long to scan as to score.
        ends = [pool.hypotheses[0], pool.hypotheses[-1], *(pool.references or ())[:1]]
        texts = [each.text for each in ends]
        if self._reads_source:
            texts.append(pool.source or "")
        if self._marker is None and (marker := find_subword_marker(texts)):
            self._marker = marker
            logger.warning(
                "%s: the text has the subword marker %s, so the utility compares pieces and not "
                "words; see --remove-bpe",
                sentence.where,
                marker,
            )
        if self._leftover is None:
            every = (*pool.hypotheses, *(pool.references or ()))
            self._leftover = find_leftover([each.text for each in every])
            if self._leftover:
                logger.warning("%s: %s", sentence.where, self._leftover)
        if self._sampling:
            self._files = sentence.records[0].file, sentence.records[-1].file
            self._firsts.append(texts[0])
            self._lasts.append(texts[1])
            if len(self._firsts) == SAMPLE:
                self.check_sample()

    def check_sample(self) -> None:
        """What it takes several sources to see. Their first and last texts may be of two files."""
        if not self._sampling:
            return
        self._sampling = False
        (first_file, last_file), firsts, lasts = self._files, self._firsts, self._lasts
        for file, texts in ((first_file, firsts), (last_file, lasts)):
            if self._leftover is None and (frame := find_frame(texts)):
                logger.warning("%s: %s", file, frame)
                break
        if self._tokenizer and (message := find_unseen_words(firsts + lasts, self._tokenizer)):
            logger.warning("%s: %s", first_file, message)
        if self._splitters and (script := find_unspaced_script(firsts + lasts)):
            logger.warning(
                "%s: the text is %s with no spaces between words, so %s sees a sentence as one "
                "word; give --utility cer or chrf",
                first_file,
                script,
                self._splitters[0],
            )


def _warn_of_no_choice(first: Sentence, options: InputOptions) -> None:
    advice = "give several files, or a search that returns several hypotheses"
    if len(first.pool.hypotheses) > 1:
        advice = "check that the files, or the lines of each source, are not copies"
    elif first.provenance.get("input") in ("text", "columns", "json") and options.n is None:
        advice = "give -n, the number of lines for each source, or several files"
    logger.warning("there is nothing to choose from: no source has two different texts; %s", advice)
