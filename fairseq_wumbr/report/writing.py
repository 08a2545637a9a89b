"""Puts a report together, and writes it as Markdown, LaTeX and HTML.

Each format has a template beside this file. Whatever a template prints is escaped for its format,
so the text of an experiment never becomes markup.
"""

import base64
import json
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from tabulate import tabulate

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.options import MetricOptions
from fairseq_wumbr.report import latex, tables
from fairseq_wumbr.report.blocks import Block, Bold, Grid, Heading, Paragraph, Picture, one_line
from fairseq_wumbr.report.experiment import Experiment, load_experiment
from fairseq_wumbr.report.figures import figures
from fairseq_wumbr.report.results import Results, Texts, measure, read_texts

RESULTS_VERSION = 1


def write_report(
    manifest: Path,
    output: Path,
    options: MetricOptions,
    neural: Sequence[str],
    neural_sentences: int | None,
) -> list[Path]:
    """Returns the files written. An earlier report stays until all of the new one is ready."""
    experiment = load_experiment(manifest)
    texts = read_texts(experiment, manifest.parent)
    with ExitStack() as stack:
        try:
            output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise WumbrError(f"cannot make {output}: {error.strerror}; change --output") from None
        # One file is opened now, so that an unwritable folder is refused before the long work.
        temporary = {"report.md": stack.enter_context(atomic_path(output / "report.md"))}

        results = measure(experiment, manifest.parent, texts, options, neural, neural_sentences)
        blocks = _arrange(experiment, results, texts)
        files = {
            "report.md": _render("report.md.jinja", blocks, _escape_markdown),
            "report.tex": _render("report.tex.jinja", blocks, latex.escape),
            "tables.tex": _render("tables.tex.jinja", blocks, latex.escape),
            "report.html": _render("report.html.jinja", blocks, one_line),
            "results.json": json.dumps({"version": RESULTS_VERSION, **asdict(results)}).encode(),
        }
        for block in blocks:
            if isinstance(block, Picture):
                files |= {f"{block.name}.svg": block.svg, f"{block.name}.pdf": block.pdf}
        for name, content in files.items():
            path = temporary.get(name) or stack.enter_context(atomic_path(output / name))
            try:
                path.write_bytes(content)
            except OSError as error:
                raise WumbrError(f"cannot write {output / name}: {error.strerror}") from None
    return [output / name for name in files]


def _arrange(experiment: Experiment, results: Results, texts: Texts) -> list[Block]:
    """The parts that the experiment asks for, in the order in which they are shown."""
    blocks = list(tables.introduction(experiment, results))
    if "table1" in experiment.parts:
        blocks += tables.quality(experiment, results)
    if "table2" in experiment.parts:
        blocks += tables.significance(experiment, results)
    if "table3" in experiment.parts:
        blocks += tables.hallucination(experiment, results)
    blocks += figures(experiment, results)
    if "table4" in experiment.parts:
        blocks += tables.examples(experiment, texts)
    if "table5" in experiment.parts:
        blocks += tables.hyperparameters(experiment)
    return [*blocks, *tables.signatures(experiment, results)]


def _render(template: str, blocks: list[Block], escape: Callable[[str], str]) -> bytes:
    """`escape` is applied to every value that is printed. For HTML, Jinja then escapes it too."""
    # LaTeX is full of braces and percent signs, so its templates mark their code in another way.
    marks: dict[str, Any] = {}
    if ".tex" in template:
        marks = {"block_start_string": "<%", "block_end_string": "%>"}
        marks |= {"variable_start_string": "<<", "variable_end_string": ">>"}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        finalize=lambda value: value if isinstance(value, Markup) else escape(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **marks,
    )
    for kind in (Heading, Paragraph, Grid, Picture, Bold):
        # For tests such as `block is Heading`.
        environment.tests[kind.__name__] = lambda value, kind=kind: isinstance(value, kind)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["markdown_table"] = _markdown_table
    return environment.get_template(template).render(blocks=blocks, latex=latex).encode()


def _escape_markdown(text: str) -> str:
    # Some renderers ignore a backslash before these, so they become entities.
    entities = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "~": "&#126;", "$": "&#36;"}
    return re.sub(r"[\\`*_\[\]|#&<>~$]", lambda m: entities.get(m[0], f"\\{m[0]}"), one_line(text))


def _markdown_table(grid: Grid) -> Markup:
    def cell(text: str) -> str:
        return f"**{_escape_markdown(text)}**" if isinstance(text, Bold) else _escape_markdown(text)

    table = tabulate(
        [map(cell, row) for row in grid.rows],
        headers=list(map(cell, grid.header)),
        tablefmt="pipe",
        colalign=["right" if letter == "r" else "left" for letter in grid.alignment],
        disable_numparse=True,
    )
    return Markup(table)
