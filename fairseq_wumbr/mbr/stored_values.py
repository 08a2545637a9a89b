"""Which of the utilities' and scorers' values in a pool file still hold."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from fairseq_wumbr.core.signature import describe, parse_signature
from fairseq_wumbr.formats.combine import Sentence
from fairseq_wumbr.mbr.settings import OPTIONS, Settings
from fairseq_wumbr.mbr.signature import build_signature
from fairseq_wumbr.utilities.catalogue import Entry, entry_of

logger = logging.getLogger(__name__)

# The fields of a signature that an expected utility depends on, beside the utility's own options.
_EXPECTATION = ("estimator", "weighting", "weights")


def without_stale_values(sentences: Iterator[Sentence], settings: Settings) -> Iterator[Sentence]:
    """A value holds only for the texts and the settings that gave it.

    That of a model which the settings do not use goes too: no signature would say whose it is.
    """
    current = parse_signature(build_signature(settings, members=0, samples=0))
    untold = set(settings.costly_names)
    for sentence in sentences:
        pool = sentence.pool
        stale = set()
        for name in {name for each in pool.hypotheses for name in each.features}:
            entry = entry_of(name)
            if entry is None or not (change := _change(name, entry, sentence, current)):
                continue
            stale.add(name)
            if name in untold:
                untold.remove(name)
                logger.info(
                    "%s: computing the stored %s again, since %s", sentence.where, name, change
                )
        if stale:
            hypotheses = [
                replace(each, features={k: v for k, v in each.features.items() if k not in stale})
                for each in pool.hypotheses
            ]
            sentence = replace(sentence, pool=replace(pool, hypotheses=hypotheses))
        yield sentence


def _change(name: str, entry: Entry, sentence: Sentence, current: dict[str, str]) -> str | None:
    """What has changed since the values were stored, if anything has."""
    pool, records = sentence.pool, sentence.records
    keys = [OPTIONS[option].signature_key or option for option in entry.options]
    for record in records:
        stored = parse_signature(record.signature or "")
        for key in keys if entry.scorer else [*keys, *_EXPECTATION]:
            if stored.get(key) != current.get(key):
                return describe({key: (stored.get(key), current.get(key))})
        if record.is_cleaned:
            return "subword marks or special tokens were taken out of the text"
        if pool.source != record.pool.source:
            return "the source has changed"
    if entry.scorer:
        # A score does not depend on the other hypotheses, so it outlives a subset or a union.
        before = {
            (each.text, each.features.get(name)) for r in records for each in r.pool.hypotheses
        }
        same = all((each.text, each.features.get(name)) in before for each in pool.hypotheses)
    else:
        first = records[0].pool
        same = tuple(pool.hypotheses) == tuple(first.hypotheses)
        same = same and tuple(pool.references or ()) == tuple(first.references or ())
    return None if same else "the pool has changed"
