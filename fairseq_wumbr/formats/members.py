"""Gives the members of several files one numbering."""

from collections.abc import Sequence

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.formats.record import Record


class MemberNumbers:
    """Numbers members across files. A file has as many as its first record shows."""

    def __init__(self) -> None:
        self._widths: list[int] = []

    def renumber(self, records: Sequence[Record]) -> list[Pool]:
        if len(records) == 1:
            return [records[0].pool]
        widths = [max(each.member for each in record.pool.hypotheses) + 1 for record in records]
        self._widths = self._widths or widths
        pools, offset = [], 0
        for record, width, allowed in zip(records, widths, self._widths, strict=True):
            if width > allowed:
                raise WumbrError(
                    f"{record.where}: member {width - 1} is not in the file's first record; to "
                    "combine files, give each the same members throughout"
                )
            pool = record.pool
            references = pool.references and _shifted(pool.references, offset)
            pools.append(Pool(pool.id, _shifted(pool.hypotheses, offset), None, references))
            offset += allowed
        return pools


def _shifted(hypotheses: Sequence[Hypothesis], offset: int) -> list[Hypothesis]:
    # `dataclasses.replace` is several times slower, and this runs for every hypothesis.
    return [
        Hypothesis(each.text, each.member + offset, each.logprob, each.score, each.features)
        for each in hypotheses
    ]
