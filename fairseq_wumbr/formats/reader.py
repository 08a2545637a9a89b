"""Stored hypotheses in any format, as records in id order."""

from collections.abc import Iterator
from dataclasses import dataclass

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.detect import open_input
from fairseq_wumbr.formats.fairseq_log import parse_fairseq_log
from fairseq_wumbr.formats.lines import display_name
from fairseq_wumbr.formats.nbest import parse_nbest
from fairseq_wumbr.formats.order import in_id_order
from fairseq_wumbr.formats.plain_text import parse_plain_text
from fairseq_wumbr.formats.pool_file import parse_pool_file
from fairseq_wumbr.formats.record import Record


@dataclass(frozen=True)
class Input:
    """An open file whose format is known."""

    name: str
    format: str
    lines: Iterator[str]

    @classmethod
    def open(cls, path: StrPath, format: str | None = None) -> "Input":
        return cls(display_name(path), *open_input(path, format))

    def records(
        self, size: int = 1, flag: str = "-n", named_scores: bool = False
    ) -> Iterator[Record]:
        """Sentences 0, 1, 2, … once. Plain text has `size` lines for each, as set by `flag`.

        With `named_scores`, those of an n-best list are kept as features.
        """
        if self.format == "text":
            records = parse_plain_text(self.lines, self.name, size, flag)
        elif self.format == "pool":
            records = (record for record, _ in parse_pool_file(self.lines, self.name))
        elif self.format == "fairseq":
            records = parse_fairseq_log(self.lines, self.name)
        else:
            records = parse_nbest(self.lines, self.name, named_scores)
        record = None
        for record in in_id_order(records):
            yield record
        if record is None:
            raise WumbrError(
                f"{self.name} holds no hypotheses in the {self.format} format; check the file, "
                "or name another --format"
            )
