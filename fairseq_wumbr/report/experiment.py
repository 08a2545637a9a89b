"""experiment.json lists an experiment's systems, and says where the report shows each.

docs/pipelines.md describes the format. Paths are relative to the file, and unknown keys are
ignored.
"""

from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import read_lines

VERSION = 1
MANIFEST = "experiment.json"
MAX_BYTES = 2_000_000
MAX_SENTENCES = 50_000  # the most that the significance test resamples

Part = Literal["table1", "table2", "table3", "table4", "table5", "figure1", "figure2", "figure3"]
PARTS: tuple[Part, ...] = get_args(Part)

Count = Annotated[int, Meta(ge=0, lt=10**18)]
Amount = Annotated[float, Meta(ge=0, lt=1e18)]


class System(Struct):
    """One way to translate the test set."""

    output: str
    pool: str | None = None  # a pool file with confidence scores, for Figure 2
    tokenised: str | None = None  # the output in Moses tokens
    signature: str | None = None
    comparisons: Count | None = None  # over the whole test set
    effective_beam: Count | None = None
    seconds: Amount | None = None
    cpu_seconds: Amount | None = None
    prorated: bool = False  # the times include this system's share of a larger decoding run
    paper: dict[str, Amount] = {}  # the published scores, by metric


class TableRow(Struct):
    label: str
    system: str
    baseline: str | None = None  # the system of another row, which this one is tested against
    example: bool = False  # whether Table 4 shows its translations


class Table(Struct):
    title: str
    rows: Annotated[list[TableRow], Meta(min_length=1)]
    plain: str | None = None  # the system of a row without MBR, which all are tested against
    caption: str = ""  # how the systems were made


class Point(Struct):
    """A point of Figure 1 or 3, or a curve of Figure 2."""

    panel: str
    series: str
    system: str
    greedy: str | None = None  # Figure 1: a key of `Experiment.greedy`, or None for one member
    note: str | None = None  # Figure 1: shown beside the point
    axis: str = ""  # Figure 3: the title of the x axis
    x: Annotated[int, Meta(ge=1, lt=10**18)] = 1  # Figure 3


class Experiment(Struct):
    version: int
    title: str
    source: str
    reference: str
    systems: dict[str, System]
    tables: list[Table]
    parts: tuple[Part, ...] = PARTS  # the tables and figures to show
    recipe: str = ""  # a sentence on how the models were trained, for every caption
    notes: list[str] = []
    warnings: list[str] = []
    hyperparameters: dict[str, str] = {}
    lowercase: bool = False  # whether the metrics ignore case
    tokenize: str = "13a"  # sacreBLEU's tokenizer
    tokenised_reference: str | None = None
    greedy: dict[str, str] = {}  # pool files with the greedy output of each member
    diversity: list[Point] = []  # Figure 1
    coverage: list[Point] = []  # Figure 2
    scaling: list[Point] = []  # Figure 3
    captions: dict[str, str] = {}  # under the three names above, how the systems were made

    @property
    def tabled(self) -> list[str]:
        """The systems that have a row in a table."""
        return list(dict.fromkeys(row.system for table in self.tables for row in table.rows))


class _Versioned(Struct):
    version: object = None


def find_manifest(folder: Path) -> Path:
    """`folder` holds an experiment, or is the work folder of a pipeline."""
    for path in (folder / MANIFEST, folder / "experiment" / MANIFEST):
        if path.is_file():
            return path
    raise WumbrError(
        f"{folder} has no {MANIFEST}; name the work folder of a pipeline in examples/, once it has "
        "finished the stage `experiment`"
    )


def load_experiment(path: Path) -> Experiment:
    if path.stat().st_size > MAX_BYTES:
        raise WumbrError(f"{path} is over the limit of {MAX_BYTES:,} bytes; split the experiment")
    text = "\n".join(read_lines(path, MAX_BYTES))
    try:
        if msgspec.json.decode(text, type=_Versioned).version != VERSION:
            raise WumbrError(f'{path} must have "version": {VERSION}, which this release reads')
        experiment = msgspec.json.decode(text, type=Experiment)
        _check_names(experiment)
    except msgspec.ValidationError as error:
        raise WumbrError(f"{path}: {error}; correct the file") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise WumbrError(f"{path} is not valid JSON ({error}); write it again") from None
    return experiment


def _check_names(experiment: Experiment) -> None:
    """Every name that the file uses must be defined in it."""
    from sacrebleu.metrics import BLEU  # imported here, so that `wumbr report --help` is quick

    invalid = msgspec.ValidationError
    if "table1" in experiment.parts and not experiment.tables:
        raise invalid('"tables" is empty')
    points = [*experiment.diversity, *experiment.coverage, *experiment.scaling]
    for name in [*experiment.tabled, *(point.system for point in points)]:
        if name not in experiment.systems:
            raise invalid(f'"systems" has no {name}')
    for table in experiment.tables:
        rows = {row.system for row in table.rows}
        for baseline in [table.plain, *(row.baseline for row in table.rows)]:
            if baseline is not None and baseline not in rows:
                raise invalid(f"the baseline {baseline} is not a row of {table.title}")
    if experiment.tokenize not in BLEU.TOKENIZERS:
        raise invalid(f'"tokenize" must be one of {", ".join(BLEU.TOKENIZERS)}')
    for point in experiment.diversity:
        if point.greedy is not None and point.greedy not in experiment.greedy:
            raise invalid(f'"greedy" has no {point.greedy}')
    for point in experiment.coverage:
        if experiment.systems[point.system].pool is None:
            raise invalid(f'{point.system} needs a "pool" for its curve')
