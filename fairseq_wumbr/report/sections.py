"""The parts of the report that are text: its opening, examples, settings and signatures."""

from collections.abc import Iterator

from fairseq_wumbr.report.document import Block, Grid, Heading, Paragraph
from fairseq_wumbr.report.experiment import Experiment
from fairseq_wumbr.report.results import Results, Texts
from fairseq_wumbr.report.tables import TITLES

EXAMPLES = 3


def introduction(experiment: Experiment, results: Results) -> Iterator[Block]:
    yield Heading(experiment.title, 1)
    yield Paragraph(" ".join([f"{results.sentences:,} test sentences.", *experiment.notes]))
    for metric, reason in results.missing.items():
        yield Paragraph(f"There are no {TITLES[metric]} scores: {reason.rstrip('.')}.")
    scored = [TITLES[metric] for metric in ("comet", "labse") if metric in results.scores]
    if scored and results.neural_sentences < results.sentences:
        yield Paragraph(
            f"Scores of {' and '.join(scored)} are over {results.neural_sentences:,} evenly spaced "
            "sentences, not over the whole test set."
        )
    if results.warnings:
        yield Heading("Warnings")
        yield from map(Paragraph, results.warnings)


def examples(experiment: Experiment, texts: Texts) -> Iterator[Block]:
    shown = {
        f"{table.title}: {row.label}": texts.outputs[row.system]
        for table in experiment.tables
        for row in table.rows
        if row.example
    }
    if not shown:
        return
    everywhere = range(len(texts.sources))
    disputed = [i for i in everywhere if len({outputs[i] for outputs in shown.values()}) > 1]
    among = disputed or everywhere
    yield Heading("Table 4: examples")
    yield Paragraph(
        f"The systems below differ on {len(disputed):,} sentences. The examples are taken at even "
        "intervals, without regard to which system does best."
    )
    middles = ((2 * part + 1) * len(among) // (2 * EXAMPLES) for part in range(EXAMPLES))
    for index in dict.fromkeys(among[middle] for middle in middles):
        rows = [("Source", texts.sources[index]), ("Reference", texts.references[index])]
        rows += [(label, outputs[index]) for label, outputs in shown.items()]
        caption = f"Translations of line {index + 1:,} of the test set."
        yield Grid(f"example-{index + 1}", caption, [f"Line {index + 1:,}", "Text"], rows, "lp")


def hyperparameters(experiment: Experiment) -> Iterator[Block]:
    if rows := list(experiment.hyperparameters.items()):
        yield Heading("Table 5: hyperparameters")
        caption = f"{experiment.title}: hyperparameters."
        yield Grid("hyperparameters", caption, ["Of", "Settings"], rows, "lp")


def signatures(experiment: Experiment, results: Results) -> Iterator[Block]:
    yield Heading("Signatures")
    rows = [(TITLES.get(name, "Test"), text) for name, text in results.signatures.items()]
    # One system of each table shows the utility and the search; the manifest has all the others.
    for table in experiment.tables:
        signed = [(row, experiment.systems[row.system].signature) for row in table.rows]
        shown = [(f"{table.title}: {r.label}", text) for r, text in signed if text and r.example]
        rows += shown[-1:]
    caption = "The settings and versions behind the scores."
    yield Grid("signatures", caption, ["Of", "Signature"], rows, "lp")
