"""Puts a report together and writes its files."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.options import MetricOptions
from fairseq_wumbr.report import sections, tables
from fairseq_wumbr.report.document import Picture
from fairseq_wumbr.report.experiment import load_experiment
from fairseq_wumbr.report.figures import figures
from fairseq_wumbr.report.latex import tables_to_paste, to_latex
from fairseq_wumbr.report.markdown import to_markdown
from fairseq_wumbr.report.page import to_html
from fairseq_wumbr.report.results import measure, read_texts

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
        # Made now, so that a folder we cannot write to is refused before the long work.
        temporary = {"report.md": stack.enter_context(atomic_path(output / "report.md"))}

        results = measure(experiment, manifest.parent, texts, options, neural, neural_sentences)
        blocks = [
            *sections.introduction(experiment, results),
            *tables.quality(experiment, results),
            *tables.significance(experiment, results),
            *tables.hallucination(experiment, results),
            *figures(experiment, results),
            *sections.examples(experiment, texts),
            *sections.hyperparameters(experiment),
            *sections.signatures(experiment, results),
        ]
        files = {
            "report.md": to_markdown(blocks).encode(),
            "report.tex": to_latex(blocks).encode(),
            "tables.tex": tables_to_paste(blocks).encode(),
            "report.html": to_html(blocks).encode(),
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
