"""experiment.json: an experiment's systems, and where the report shows each.

docs/reproduce.md describes the format. Paths in it are relative to the file.
"""

import json
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import read_lines

VERSION = 1
MANIFEST = "experiment.json"
MAX_BYTES = 2_000_000
MAX_SENTENCES = 50_000  # what the significance test can resample


@dataclass(frozen=True)
class System:
    output: str
    pool: str | None = None  # with confidence scores, for a curve of quality against coverage
    tokenised: str | None = None
    signature: str | None = None
    comparisons: int | None = None  # over the whole test set
    effective_beam: int | None = None
    seconds: float | None = None
    cpu_seconds: float | None = None
    prorated: bool = False  # the times hold a share of a larger run's
    paper: dict[str, float] = field(default_factory=dict)  # published scores, by metric


@dataclass(frozen=True)
class TableRow:
    label: str
    system: str
    baseline: str | None = None  # another row's system, with as many comparisons
    example: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[TableRow]
    plain: str | None = None  # the row's system that is a search without MBR
    caption: str = ""  # how its systems were made


@dataclass(frozen=True)
class Point:
    """A point of Figure 1 or 3, or a curve of Figure 2."""

    panel: str
    series: str
    system: str
    greedy: str | None = None  # Figure 1; without it there is one member, and no diversity
    note: str | None = None  # Figure 1
    axis: str = ""  # Figure 3
    x: int = 1  # Figure 3


@dataclass(frozen=True)
class Experiment:
    title: str
    source: str
    reference: str
    systems: dict[str, System]
    tables: list[Table]
    notes: list[str] = field(default_factory=list)
    lowercase: bool = False
    tokenised_reference: str | None = None
    greedy: dict[str, str] = field(default_factory=dict)  # pool files, one output for each member
    diversity: list[Point] = field(default_factory=list)
    coverage: list[Point] = field(default_factory=list)
    scaling: list[Point] = field(default_factory=list)
    captions: dict[str, str] = field(default_factory=dict)  # how each figure's systems were made
    tokenize: str = "13a"
    warnings: list[str] = field(default_factory=list)
    hyperparameters: dict[str, str] = field(default_factory=dict)
    intervals: bool = False  # without them, a score's cell is a bare number, as scripts expect

    @property
    def tabled(self) -> list[str]:
        return list(dict.fromkeys(row.system for table in self.tables for row in table.rows))


def find_manifest(folder: Path) -> Path:
    """`folder` is an experiment, or the work folder of a pipeline."""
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
    try:
        content = json.loads("\n".join(read_lines(path, MAX_BYTES)))
        json.dumps(content, ensure_ascii=False).encode()
    except (RecursionError, ValueError) as error:
        raise WumbrError(f"{path} is not valid JSON ({error}); write it again") from None
    if not isinstance(content, dict) or content.get("version") != VERSION:
        raise WumbrError(f'{path} must have "version": {VERSION}, which this release reads')
    try:
        experiment = _convert(content, Experiment, "")
        _check_names(experiment)
    except TypeError as error:
        raise WumbrError(f"{path}: {error}; mend the file") from None
    return experiment


def _convert(value: Any, kind: Any, where: str) -> Any:
    """JSON as the annotated type. Unknown keys are ignored, as in a pool file."""
    if isinstance(kind, UnionType):
        return None if value is None else _convert(value, get_args(kind)[0], where)
    given, shape = type(value), dict if is_dataclass(kind) else get_origin(kind) or kind
    if given not in ((int, float) if shape is float else (shape,)):
        names = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
        raise TypeError(f"{where[1:]} must be {names.get(shape, 'a number')}")
    if is_dataclass(kind):
        hints, found = get_type_hints(kind), {}
        for each in fields(kind):
            inner = f"{where}.{each.name}"
            if each.name in value:
                found[each.name] = _convert(value[each.name], hints[each.name], inner)
            elif each.default is MISSING and each.default_factory is MISSING:
                raise TypeError(f"{inner[1:]} is missing")
        return kind(**found)  # type: ignore[operator]
    if shape is list:
        return [_convert(item, get_args(kind)[0], f"{where}[{i}]") for i, item in enumerate(value)]
    if shape is dict:
        return {k: _convert(item, get_args(kind)[1], f"{where}.{k}") for k, item in value.items()}
    if shape in (int, float) and not 0 <= value < 1e18:
        raise TypeError(f"{where[1:]} must be finite and not negative")
    return value


def _check_names(experiment: Experiment) -> None:
    from sacrebleu.metrics import BLEU  # here, so that `wumbr report --help` is quick

    if not (experiment.tables and all(table.rows for table in experiment.tables)):
        raise TypeError("there must be a table, and every table needs a row")
    points = [*experiment.diversity, *experiment.coverage, *experiment.scaling]
    for name in [*experiment.tabled, *(point.system for point in points)]:
        if name not in experiment.systems:
            raise TypeError(f'"systems" has no {name}')
    for table in experiment.tables:
        own = {None, *(row.system for row in table.rows)}
        for baseline in [table.plain, *(row.baseline for row in table.rows)]:
            if baseline not in own:
                raise TypeError(f"the baseline {baseline} is not a row of {table.title}")
    if experiment.tokenize not in BLEU.TOKENIZERS:
        raise TypeError(f'"tokenize" must be one of {", ".join(BLEU.TOKENIZERS)}')
    for point in experiment.diversity:
        if point.greedy is not None and point.greedy not in experiment.greedy:
            raise TypeError(f'"greedy" has no {point.greedy}')
    for point in experiment.coverage:
        if experiment.systems[point.system].pool is None:
            raise TypeError(f'{point.system} needs a "pool" for its curve')
    if any(point.x < 1 for point in experiment.scaling):
        raise TypeError('every "x" must be 1 or more')
