"""What the user says about a file's layout, where its content does not tell."""

from dataclasses import dataclass

from fairseq_wumbr.core.errors import WumbrError, spelled

# What `--separator` takes by name. Anything else is the separator itself.
SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}

# These say nothing without `text_field`.
_WITH_TEXT_FIELD = (
    "id_field",
    "score_field",
    "logprob_field",
    "source_field",
    "records_field",
    "separator",
    "ranked_ids",
)


@dataclass(frozen=True)
class ReadOptions:
    """The fields are flags, which errors name. A `…_field` is a column or a JSON path."""

    format: str | None = None
    text_field: str | None = None
    id_field: str | None = None
    score_field: str | None = None
    logprob_field: str | None = None
    source_field: str | None = None
    records_field: str | None = None
    separator: str | None = None
    ranked_ids: bool = False
    better_scores: str | None = None
    log_base: str | None = None
    keep_skipped: bool = False

    def __post_init__(self) -> None:
        if self.text_field is None:
            for name in _WITH_TEXT_FIELD:
                if getattr(self, name):
                    raise WumbrError(
                        f"{spelled(name)} needs --text-field, to say where the text is"
                    )
            if self.format in ("columns", "json"):
                raise WumbrError(f"--format {self.format} needs --text-field; add it")
        elif self.format not in (None, "columns", "json"):
            raise WumbrError(f"--text-field has no effect with --format {self.format}; drop one")
        if self.ranked_ids and self.id_field is None:
            raise WumbrError("--ranked-ids needs --id-field, to say where the ids are")

    @property
    def of_other_files(self) -> "ReadOptions":
        """Those that also hold for the references and the source, which have their own layout."""
        return ReadOptions(log_base=self.log_base, keep_skipped=self.keep_skipped)
