"""`--remove-bpe`: joins the subword pieces in a pool that was read from a file."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.core.subwords import remove_subwords

logger = logging.getLogger(__name__)


class SubwordJoiner:
    """Joins the pieces in a pool.

    SentencePiece's rule deletes every space, so a member or a source that has no ▁ at all is
    already words, and stays as it is.
    """

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        self._warned = False

    def remove(self, pool: Pool, where: str) -> Pool:
        source = pool.source
        if source and self._applies(source):
            source = remove_subwords(source, self._scheme)
        references = pool.references and self._joined(pool.references, where)
        return Pool(pool.id, self._joined(pool.hypotheses, where), source, references)

    def _applies(self, text: str) -> bool:
        return self._scheme != "sentencepiece" or "▁" in text

    def _joined(self, hypotheses: Sequence[Hypothesis], where: str) -> list[Hypothesis]:
        split = {h.member for h in hypotheses if self._applies(h.text)}
        if not self._warned and any(h.member not in split and " " in h.text for h in hypotheses):
            self._warned = True
            logger.warning("%s: --remove-bpe leaves the spaces in lists that have no ▁", where)
        return [
            replace(h, text=remove_subwords(h.text, self._scheme)) if h.member in split else h
            for h in hypotheses
        ]
