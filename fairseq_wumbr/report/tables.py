"""The report's tables and its introduction. A caption claims only what its table shows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.evaluation.options import METRICS
from fairseq_wumbr.report.blocks import Block, Bold, Grid, Heading, Paragraph
from fairseq_wumbr.report.experiment import Experiment, System, Table, TableRow
from fairseq_wumbr.report.results import AUTHORS_BLEU, NEURAL, TOKENISED_BLEU, Results, Texts

TITLES = {**METRICS, AUTHORS_BLEU: "BLEU, authors' way", TOKENISED_BLEU: "Tokenised BLEU"}
# A published score stands only beside our column of the same metric, scored in the same way.
PUBLISHED_BESIDE = {AUTHORS_BLEU: "bleu", "comet": "comet", "labse": "labse"}
INTERVALS = "The best score is in bold, and ± is half the width of a 95% bootstrap interval."
EXAMPLES = 3

Column = tuple[str, list[str]]  # a title and its cells
Group = list[Column]  # columns that must stay side by side


def introduction(experiment: Experiment, results: Results) -> Iterator[Block]:
    yield Heading(experiment.title, 1)
    yield Paragraph(" ".join([f"{results.sentences:,} test sentences.", *experiment.notes]))
    for metric, reason in results.missing.items():
        yield Paragraph(f"There are no {TITLES[metric]} scores: {reason.rstrip('.')}.")
    scored = [TITLES[metric] for metric in NEURAL if metric in results.scores]
    if scored and results.neural_sentences < results.sentences:
        yield Paragraph(
            f"Scores of {' and '.join(scored)} are over {results.neural_sentences:,} evenly spaced "
            "sentences, not over the whole test set."
        )
    if results.warnings:
        yield Heading("Warnings")
        yield from map(Paragraph, results.warnings)


def quality(experiment: Experiment, results: Results) -> Iterator[Block]:
    yield Heading("Table 1: quality and cost")
    for number, table in enumerate(experiment.tables, 1):
        systems = [experiment.systems[row.system] for row in table.rows]
        metrics = ("bleu", AUTHORS_BLEU, TOKENISED_BLEU, "chrf", "comet")
        groups = [_scores(experiment, results, table, metric) for metric in metrics]
        groups.append(_costs(systems, results.sentences))
        subject = f"{experiment.title}: {table.title}, on {results.sentences:,} test sentences."
        grid = _grid(f"quality-{number}", [subject, experiment.recipe], _labels(table.rows), groups)
        yield Heading(table.title, 3)
        yield replace(grid, notes=_column_notes(experiment, results, table))


def _column_notes(experiment: Experiment, results: Results, table: Table) -> dict[str, list[str]]:
    """What the caption of Table 1 says about each column."""
    scored = [table.caption, INTERVALS]
    lexical = [*scored, "BLEU and chrF ignore case."] if experiment.lowercase else scored
    times = ["Times are of decoding and reranking, start-up included."]
    if any(experiment.systems[row.system].prorated for row in table.rows):
        times.append("A time with ≈ holds the row's share of a larger decoding run.")
    notes = {
        "BLEU": lexical,
        "chrF": lexical,
        TITLES[AUTHORS_BLEU]: [
            *scored,
            "The paper's authors give Moses tokens to sacreBLEU's default tokenizer, so the "
            "paper's BLEU compares only with the column that is scored their way.",
        ],
        TITLES[TOKENISED_BLEU]: [*scored, "Tokenised BLEU is on the model's own tokens."],
        "Beam": ["Beam is the effective beam size: members times hypotheses."],
        "Comparisons": ["Comparisons are the utility's, for each sentence."],
        "Wall s": times,
        "CPU s": times,
    }
    if results.tokenizer != "13a":
        notes["BLEU"] = [*lexical, f"BLEU uses the tokenizer {results.tokenizer}."]
    if "comet" in results.scores:
        notes["COMET"] = [*scored, _neural_method(experiment, results, "comet")]
    return notes


def significance(experiment: Experiment, results: Results) -> Iterator[Block]:
    if not results.p_values.get("bleu"):
        return
    yield Heading("Table 2: paired significance")
    method = (
        "Brackets hold 95% intervals. The p-values are those of sacreBLEU's paired bootstrap test, "
        f"with no correction for the number of tests. {experiment.recipe}".strip()
    )
    for number, table in enumerate(experiment.tables, 1):
        labels = {row.system: row.label for row in table.rows}
        opening = f"{experiment.title}: {table.title}. Each system's score less that of"
        if rows := [row for row in table.rows if row.baseline not in (None, row.system)]:
            pairs = [(row.system, str(row.baseline)) for row in rows]
            named = [*_labels(rows), ("Baseline", [labels[baseline] for _, baseline in pairs])]
            caption = [f"{opening} its baseline.", _budgets(experiment, pairs, labels), method]
            yield Heading(f"{table.title}, against each row's baseline", 3)
            yield _grid(f"baselines-{number}", caption, named, _differences(results, pairs))
        if table.plain and (rows := [row for row in table.rows if row.system != table.plain]):
            groups = _differences(results, [(row.system, table.plain) for row in rows])
            caption = [f"{opening} “{labels[table.plain]}”.", method]
            yield Heading(f"{table.title}, against “{labels[table.plain]}”", 3)
            yield _grid(f"gains-{number}", caption, _labels(rows), groups)


def hallucination(experiment: Experiment, results: Results) -> Iterator[Block]:
    """One table, with a column for each search."""
    yield Heading("Table 3: hallucination")
    if "labse" not in results.scores:
        yield Paragraph("This table needs LaBSE scores, and there are none.")
        return
    labels = list(dict.fromkeys(row.label for table in experiment.tables for row in table.rows))
    groups: list[Group] = []
    for table in experiment.tables:
        groups.append([])
        for title, cells in _scores(experiment, results, table, "labse"):
            by_label = dict(zip((row.label for row in table.rows), cells, strict=True))
            own_title = table.title if title == TITLES["labse"] else "Paper"
            groups[-1].append((own_title, [by_label.get(label, "") for label in labels]))
    caption = [
        f"{experiment.title}: 100 times the cosine between the embeddings of the source and the "
        "output. A translation that strays from its source scores lower.",
        _neural_method(experiment, results, "labse"),
        INTERVALS,
        experiment.recipe,
    ]
    yield _grid("hallucination", caption, [("System", labels)], groups)


def examples(experiment: Experiment, texts: Texts) -> Iterator[Block]:
    shown = {
        f"{table.title}: {row.label}": texts.outputs[row.system]
        for table in experiment.tables
        for row in table.rows
        if row.example
    }
    if not shown:
        return
    lines = range(len(texts.sources))
    disputed = [i for i in lines if len({outputs[i] for outputs in shown.values()}) > 1]
    among = disputed or lines
    yield Heading("Table 4: examples")
    yield Paragraph(
        f"The systems below differ on {len(disputed):,} sentences. The examples are taken at even "
        "intervals, without regard to which system does best."
    )
    middles = ((2 * part + 1) * len(among) // (2 * EXAMPLES) for part in range(EXAMPLES))
    for index in dict.fromkeys(among[middle] for middle in middles):
        rows = [("Source", texts.sources[index]), ("Reference", texts.references[index])]
        rows += [(label, outputs[index]) for label, outputs in shown.items()]
        caption = f"Translations of line {index + 1:,} of the test set. {experiment.recipe}".strip()
        yield Grid(f"example-{index + 1}", caption, [f"Line {index + 1:,}", "Text"], rows, "lp")


def hyperparameters(experiment: Experiment) -> Iterator[Block]:
    if rows := list(experiment.hyperparameters.items()):
        yield Heading("Table 5: hyperparameters")
        caption = f"{experiment.title}: hyperparameters. {experiment.recipe}".strip()
        yield Grid("hyperparameters", caption, ["Of", "Settings"], rows, "lp")


def signatures(experiment: Experiment, results: Results) -> Iterator[Block]:
    rows = [(TITLES.get(name, "Test"), text) for name, text in results.signatures.items()]
    # One system of each table shows the utility and the search. experiment.json has the others.
    for table in experiment.tables:
        signed = [(row, experiment.systems[row.system].signature) for row in table.rows]
        shown = [(f"{table.title}: {r.label}", text) for r, text in signed if text and r.example]
        rows += shown[-1:]
    if rows:
        yield Heading("Signatures")
        caption = "The settings and versions behind the scores."
        yield Grid("signatures", caption, ["Of", "Signature"], rows, "lp")


def _neural_method(experiment: Experiment, results: Results, metric: str) -> str:
    model = parse_signature(results.signatures[metric])["model"]
    text = f"The {'COMET' if metric == 'comet' else 'embedding'} model is {model}"
    if results.neural_sentences < results.sentences:
        text += f", on {results.neural_sentences:,} evenly spaced sentences"
    if experiment.lowercase:
        text += ", with all text in lower case"
    return f"{text}."


def _budgets(experiment: Experiment, pairs: list[tuple[str, str]], labels: dict[str, str]) -> str:
    """A sentence on which rows were counted to make as many comparisons as their baselines."""
    counts = {name: system.comparisons for name, system in experiment.systems.items()}
    others = [f"“{labels[a]}”" for a, b in pairs if counts[a] is None or counts[a] != counts[b]]
    if len(others) == len(pairs):
        return ""
    exceptions = f", except for {' and '.join(others)}" if others else ""
    return f"The baseline makes as many comparisons{exceptions}."


def _labels(rows: Sequence[TableRow]) -> Group:
    return [("System", [row.label for row in rows])]


def _grid(name: str, caption: Sequence[str], labels: Group, groups: Sequence[Group]) -> Grid:
    """The columns of labels, and then each group of numbers."""
    columns, cuts = list(labels), []
    for group in filter(None, groups):
        cuts.append(len(columns))
        columns += group
    return Grid(
        name=name,
        subject=" ".join(filter(None, caption)),
        header=[title for title, _ in columns],
        rows=list(zip(*(cells for _, cells in columns), strict=True)),
        alignment=("l" * len(labels)).ljust(len(columns), "r"),
        cuts=cuts,
    )


def _scores(experiment: Experiment, results: Results, table: Table, metric: str) -> Group:
    """A column of our scores, if there are any, and beside it the paper's."""
    scores = results.scores.get(metric, {})
    shown = {row.system: round(scores[row.system], 2) for row in table.rows if row.system in scores}
    if not shown:
        return []
    cells = {}
    for name, score in shown.items():
        text = f"{score:.2f} ± {results.intervals[metric][name]:.2f}"
        cells[name] = Bold(text) if score == max(shown.values()) else text
    columns = [(TITLES[metric], [cells.get(row.system, "") for row in table.rows])]

    if key := PUBLISHED_BESIDE.get(metric):
        values = [experiment.systems[row.system].paper.get(key) for row in table.rows]
        published = ["" if value is None else f"{value:.2f}" for value in values]
        if any(published):
            columns.append((f"Paper's {TITLES[key]}", published))
    return columns


def _costs(systems: list[System], sentences: int) -> Group:
    def number(value: float | None, divisor: int = 1, approximate: bool = False) -> str:
        return "" if value is None else f"{'≈' if approximate else ''}{value / divisor:,.0f}"

    columns = [
        ("Beam", [number(each.effective_beam) for each in systems]),
        ("Comparisons", [number(each.comparisons, sentences) for each in systems]),
        ("Wall s", [number(each.seconds, approximate=each.prorated) for each in systems]),
        ("CPU s", [number(each.cpu_seconds, approximate=each.prorated) for each in systems]),
    ]
    return [(title, cells) for title, cells in columns if any(cells)]


def _differences(results: Results, pairs: list[tuple[str, str]]) -> list[Group]:
    """For each metric, the gain of each (system, baseline) pair, and its p-value."""
    groups = []
    for metric, p_values in results.p_values.items():
        scores, gains = results.scores[metric], []
        for system, baseline in pairs:
            low, high = results.difference_intervals[metric][baseline][system]
            gains.append(f"{scores[system] - scores[baseline]:+.2f} [{low:+.2f}, {high:+.2f}]")
        tests = [f"{p_values[baseline][system]:.3f}" for system, baseline in pairs]
        groups.append([(TITLES[metric], gains), ("p", tests)])
    return groups
