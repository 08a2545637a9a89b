"""The report's tables, and the words around them."""

from collections.abc import Callable, Iterator

from fairseq_wumbr.evaluation.options import METRICS
from fairseq_wumbr.report.document import Block, Grid, Heading, Paragraph
from fairseq_wumbr.report.experiment import Experiment, System, Table, TableRow
from fairseq_wumbr.report.results import TOKENISED, Results, Texts

TITLES = {**METRICS, TOKENISED: "Tokenised BLEU"}
EXAMPLES = 3

Column = tuple[str, list[str]]  # a title and its cells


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


def quality(experiment: Experiment, results: Results) -> Iterator[Block]:
    yield Heading("Table 1: quality and cost")
    text = (
        "Beam is the effective beam size, M·N. Comparisons are the utility's, for each sentence. "
        "Times are those of the decoding and reranking commands, start-up included."
    )
    if any(experiment.systems[name].prorated for name in experiment.tabled):
        text += " A time with ≈ holds the row's share of a larger decoding run."
    if TOKENISED in results.scores:
        text += " Tokenised BLEU is on the model's own tokens, as the literature reports it."
    yield Paragraph(text)
    for table in experiment.tables:
        columns = [
            column
            for metric in ("bleu", TOKENISED, "chrf", "comet")
            for column in _scores(experiment, results, table, metric)
        ]
        systems = [experiment.systems[row.system] for row in table.rows]
        yield Heading(table.title, 3)
        yield _grid(table.rows, columns + _costs(systems, results.sentences))


def significance(experiment: Experiment, results: Results) -> Iterator[Block]:
    if not results.p_values["bleu"]:
        return
    yield Heading("Table 2: paired significance")
    yield Paragraph(
        "Each difference is the system's score less its baseline's. The p-values are those of "
        "sacreBLEU's paired bootstrap test, with no correction for the number of tests."
    )
    for table in experiment.tables:
        labels = {row.system: row.label for row in table.rows}
        if rows := [row for row in table.rows if row.baseline not in (None, row.system)]:
            pairs = [(row.system, str(row.baseline)) for row in rows]
            yield Heading(f"{table.title}, at matched numbers of comparisons", 3)
            named = ("Baseline", [labels[baseline] for _, baseline in pairs])
            yield _grid(rows, [named, *_differences(results, pairs)], labels=2)
        if table.plain and (rows := [row for row in table.rows if row.system != table.plain]):
            yield Heading(f"{table.title}, against “{labels[table.plain]}”", 3)
            yield _grid(rows, _differences(results, [(row.system, table.plain) for row in rows]))


def hallucination(experiment: Experiment, results: Results) -> Iterator[Block]:
    yield Heading("Table 3: hallucination")
    if "labse" in results.missing:
        yield Paragraph("This table needs LaBSE scores, and there are none.")
        return
    yield Paragraph(
        "100 times the cosine between the LaBSE embeddings of the source and the output. A "
        "translation that strays from its source scores lower."
    )
    # One grid, with the tables side by side.
    labels = list(dict.fromkeys(row.label for table in experiment.tables for row in table.rows))
    header, columns = ["System"], [labels]
    for table in experiment.tables:
        for title, cells in _scores(experiment, results, table, "labse"):
            by_label = dict(zip((row.label for row in table.rows), cells, strict=True))
            header.append(table.title if title == TITLES["labse"] else "Paper")
            columns.append([by_label.get(label, "") for label in labels])
    yield Grid(header, list(zip(*columns, strict=True)), "l".ljust(len(header), "r"))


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
        yield Grid([f"Line {index + 1:,}", "Text"], rows, "lp")


def signatures(experiment: Experiment, results: Results) -> Iterator[Block]:
    yield Heading("Signatures")
    rows = [(TITLES.get(name, "Test"), text) for name, text in results.signatures.items()]
    # One system of each table shows the utility and the search; the manifest has all the others.
    for table in experiment.tables:
        signed = [(row, experiment.systems[row.system].signature) for row in table.rows]
        shown = [(f"{table.title}: {r.label}", text) for r, text in signed if text and r.example]
        rows += shown[-1:]
    yield Grid(["Of", "Signature"], rows, "lp")


def _grid(rows: list[TableRow], columns: list[Column], labels: int = 1) -> Grid:
    """The first `labels` columns hold text."""
    columns = [("System", [row.label for row in rows]), *columns]
    cells = list(zip(*(cells for _, cells in columns), strict=True))
    return Grid([title for title, _ in columns], cells, ("l" * labels).ljust(len(columns), "r"))


def _scores(experiment: Experiment, results: Results, table: Table, metric: str) -> list[Column]:
    """Ours and the paper's, each if there are any."""
    ours = [results.scores.get(metric, {}).get(row.system) for row in table.rows]
    papers = [experiment.systems[row.system].paper.get(metric) for row in table.rows]
    return [
        (title, ["" if value is None else f"{value:.2f}" for value in values])
        for title, values in ((TITLES[metric], ours), (f"Paper's {TITLES[metric]}", papers))
        if any(value is not None for value in values)
    ]


def _costs(systems: list[System], sentences: int) -> list[Column]:
    def seconds(system: System, value: float) -> str:
        return f"{'≈' * system.prorated}{value:,.0f}"

    formats: dict[str, tuple[str, Callable[[System, float], str]]] = {
        "Beam": ("effective_beam", lambda _, value: f"{value:,}"),
        "Comparisons": ("comparisons", lambda _, value: f"{value / sentences:,.0f}"),
        "Wall s": ("seconds", seconds),
        "CPU s": ("cpu_seconds", seconds),
    }
    columns = []
    for title, (key, show) in formats.items():
        values = [(system, getattr(system, key)) for system in systems]
        if any(cells := ["" if value is None else show(each, value) for each, value in values]):
            columns.append((title, cells))
    return columns


def _differences(results: Results, pairs: list[tuple[str, str]]) -> list[Column]:
    columns = []
    for metric, p_values in results.p_values.items():
        scores = results.scores[metric]
        columns.append((TITLES[metric], [f"{scores[a] - scores[b]:+.2f}" for a, b in pairs]))
        columns.append(("p", [f"{p_values[b][a]:.3f}" for a, b in pairs]))
    return columns
