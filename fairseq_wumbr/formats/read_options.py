"""The options that say how to read a file, for when its content does not show that."""

from dataclasses import dataclass

from fairseq_wumbr.core.errors import WumbrError, spelled

# What `--separator` takes by name. Anything else is the separator itself.
SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}

# The options that have a separate flag for the references.
REFERENCE_FLAGS = {
    "format": "--reference-format",
    "text_field": "--reference-field",
    "id_field": "--reference-id-field",
    "separator": "--reference-separator",
}

# These options have no effect without `text_field`.
_WITH_TEXT_FIELD = (
    "id_field",
    "score_field",
    "logprob_field",
    "source_field",
    "member_field",
    "records_field",
    "separator",
    "ranked_ids",
)


@dataclass(frozen=True)
class ReadOptions:
    """Most fields are flags of the same name. A `…_field` is a column or a JSON path."""

    format: str | None = None
    text_field: str | None = None
    id_field: str | None = None
    score_field: str | None = None
    logprob_field: str | None = None
    source_field: str | None = None
    member_field: str | None = None
    # The only names that `member_field` may hold, in the order of a rule's members.
    member_names: tuple[str, ...] = ()
    # These three may also be paths in a pool file's records.
    scores_field: str | None = None
    spans_field: str | None = None
    document_field: str | None = None
    records_field: str | None = None
    separator: str | None = None
    ranked_ids: bool = False
    better_scores: str | None = None
    log_base: str | None = None
    keep_skipped: bool = False
    for_references: bool = False
    # Set by a command whose output need not have a line for each source of the whole job.
    one_shard: bool = False
    remove_bpe: str | None = None
    force: bool = False
    # Set for a file that goes with the hypotheses and has no flags of its own, such as the source.
    beside: bool = False
    # Set for such a file if the hypotheses have `--format text`, so that it is read verbatim too.
    takes_any_text: bool = False

    def __post_init__(self) -> None:
        text_flag, format_flag = self.flag("text_field"), self.flag("format")
        if self.text_field is None:
            for name in _WITH_TEXT_FIELD:
                if getattr(self, name):
                    raise WumbrError(
                        f"{self.flag(name)} needs {text_flag}, to say where the text is"
                    )
            if self.format in ("columns", "json"):
                raise WumbrError(f"{format_flag} {self.format} needs {text_flag}; add it")
        elif self.format not in (None, "columns", "json"):
            raise WumbrError(
                f"{text_flag} has no effect with {format_flag} {self.format}; drop one"
            )
        if self.ranked_ids and self.id_field is None:
            raise WumbrError("--ranked-ids needs --id-field, to say where the ids are")

    @property
    def label_fields(self) -> list[str]:
        """Those of the options for scores, spans and documents that are set."""
        names = ("scores_field", "spans_field", "document_field")
        return [name for name in names if getattr(self, name)]

    def flag(self, name: str) -> str:
        """The flag that sets the option `name` for this file."""
        return REFERENCE_FLAGS.get(name, spelled(name)) if self.for_references else spelled(name)

    def spell(self, advice: str) -> str:
        """Fill in the flags that `advice` names in braces, such as `{text_field}`."""
        spelled_out = advice.format_map({name: self.flag(name) for name in REFERENCE_FLAGS})
        if self.beside and spelled_out != advice:
            return (
                f"convert it first with `wumbr rerank FILE --output POOL`, and {spelled_out} there"
            )
        return spelled_out

    @property
    def is_verbatim(self) -> bool:
        """Whether the user asked for each line of plain text as it stands."""
        return self.format == "text" or self.takes_any_text

    @property
    def of_other_files(self) -> "ReadOptions":
        """The options for the files that go with the hypotheses: pseudo-references and sources."""
        return ReadOptions(
            log_base=self.log_base,
            keep_skipped=self.keep_skipped,
            remove_bpe=self.remove_bpe,
            force=self.force,
            beside=True,
            takes_any_text=self.is_verbatim,
        )
