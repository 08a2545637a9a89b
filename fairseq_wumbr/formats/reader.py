"""Stored hypotheses in any format, as records in id order."""

from collections.abc import Iterator
from dataclasses import dataclass

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.columns import parse_columns
from fairseq_wumbr.formats.detect import open_input
from fairseq_wumbr.formats.fairseq_log import MISSING_ID_ADVICE, parse_fairseq_log
from fairseq_wumbr.formats.guess import Wanted
from fairseq_wumbr.formats.json_records import parse_json
from fairseq_wumbr.formats.lines import display_name
from fairseq_wumbr.formats.nbest import parse_nbest
from fairseq_wumbr.formats.order import in_id_order
from fairseq_wumbr.formats.plain_text import parse_plain_text
from fairseq_wumbr.formats.pool_file import parse_pool_file
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.formats.rows import gather_rows


@dataclass(frozen=True)
class Input:
    """An open file whose format is known."""

    name: str
    format: str
    lines: Iterator[str]
    options: ReadOptions

    @classmethod
    def open(
        cls, path: StrPath, options: ReadOptions | None = None, wanted: Wanted | None = None
    ) -> "Input":
        """`wanted` helps to guess the options for a file that is refused without them."""
        options = options or ReadOptions()
        return cls(display_name(path), *open_input(path, options, wanted or Wanted()), options)

    @property
    def is_counted(self) -> bool:
        """Whether the user may say how many hypotheses each source has."""
        return self.format in ("text", "columns", "json")

    def records(
        self, size: int = 1, flag: str = "-n", named_scores: bool = False
    ) -> Iterator[Record]:
        """Sentences 0, 1, 2, … once. Plain text has `size` lines for each, as set by `flag`.

        With `named_scores`, those of an n-best list are kept as features.
        """
        lines, name, options = self.lines, self.name, self.options
        if self.format == "text":
            records = parse_plain_text(lines, name, size, flag)
        elif self.format == "pool":
            parsed = parse_pool_file(lines, name, options.flag("format"))
            records = in_id_order((record for record, _ in parsed), one_shard=options.one_shard)
        elif self.format == "fairseq":
            unordered = parse_fairseq_log(lines, name, options)
            records = in_id_order(unordered, MISSING_ID_ADVICE, options.one_shard)
        elif self.format == "nbest":
            records = in_id_order(parse_nbest(lines, name, named_scores, options.better_scores))
        else:
            parse = parse_json if self.format == "json" else parse_columns
            records = gather_rows(
                parse(lines, name, options), name, self.format, options, size, flag
            )
        record = None
        for record in records:
            yield record
        if record is None:
            raise WumbrError(
                f"{name} holds no hypotheses in the {self.format} format; check the file, "
                f"or name another {options.flag('format')}"
            )
