"""The report's tables of scores. A caption claims only what its table shows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.evaluation.options import METRICS
from fairseq_wumbr.report.document import Block, Cell, Grid, Heading, Paragraph, Strong
from fairseq_wumbr.report.experiment import Experiment, System, Table, TableRow
from fairseq_wumbr.report.results import TOKENISED, Results

TITLES = {**METRICS, TOKENISED: "Tokenised BLEU"}
INTERVALS = "The best score is in bold, and ± is half the width of a 95% bootstrap interval."
COSTS = {
    "Beam": ["Beam is the effective beam size: members times hypotheses."],
    "Comparisons": ["Comparisons are the utility's, for each sentence."],
}

Column = tuple[str, list[Cell]]  # a title and its cells
Group = list[Column]  # columns that belong side by side


def quality(experiment: Experiment, results: Results) -> Iterator[Block]:
    yield Heading("Table 1: quality and cost")
    for number, table in enumerate(experiment.tables, 1):
        systems = [experiment.systems[row.system] for row in table.rows]
        metrics = ("bleu", TOKENISED, "chrf", "comet")
        groups = [_scores(experiment, results, table, metric) for metric in metrics]
        groups.append(_costs(systems, results.sentences))
        scored = [table.caption, INTERVALS if experiment.intervals else ""]
        lexical = [*scored, "BLEU and chrF ignore case."] if experiment.lowercase else scored
        notes = {
            **COSTS,
            "BLEU": lexical,
            "chrF": lexical,
            TITLES[TOKENISED]: [*scored, "Tokenised BLEU is on the model's own tokens."],
        }
        if results.tokenizer != "13a":
            notes["BLEU"] = [*lexical, f"BLEU uses the tokenizer {results.tokenizer}."]
        if "comet" in results.scores:
            notes["COMET"] = [*scored, _neural_method(results, "comet")]
        for metric in metrics:
            notes[f"Paper's {TITLES[metric]}"] = ["The paper's scores are for its own settings."]
        times = ["Times are of decoding and reranking, start-up included."]
        if any(system.prorated for system in systems):
            times.append("A time with ≈ holds the row's share of a larger decoding run.")
        notes["Wall s"] = notes["CPU s"] = times

        subject = f"{experiment.title}: {table.title}, on {results.sentences:,} test sentences."
        yield Heading(table.title, 3)
        grid = _grid(f"quality-{number}", [subject], [_labels(table.rows)], groups)
        yield replace(grid, notes=notes)


def significance(experiment: Experiment, results: Results) -> Iterator[Block]:
    if not results.p_values["bleu"]:
        return
    yield Heading("Table 2: paired significance")
    method = (
        "Brackets hold 95% intervals. The p-values are those of sacreBLEU's paired bootstrap test, "
        "with no correction for the number of tests."
    )
    for number, table in enumerate(experiment.tables, 1):
        labels = {row.system: row.label for row in table.rows}
        opening = f"{experiment.title}: {table.title}. Each system's score less that of"
        if rows := [row for row in table.rows if row.baseline not in (None, row.system)]:
            pairs = [(row.system, str(row.baseline)) for row in rows]
            named: Column = ("Baseline", [labels[baseline] for _, baseline in pairs])
            caption = [f"{opening} its baseline.", _budgets(experiment, pairs, labels), method]
            yield Heading(f"{table.title}, against each row's baseline", 3)
            groups = _differences(results, pairs)
            yield _grid(f"baselines-{number}", caption, [_labels(rows), named], groups)
        if table.plain and (rows := [row for row in table.rows if row.system != table.plain]):
            yield Heading(f"{table.title}, against “{labels[table.plain]}”", 3)
            groups = _differences(results, [(row.system, table.plain) for row in rows])
            caption = [f"{opening} “{labels[table.plain]}”.", method]
            yield _grid(f"gains-{number}", caption, [_labels(rows)], groups)


def hallucination(experiment: Experiment, results: Results) -> Iterator[Block]:
    yield Heading("Table 3: hallucination")
    if "labse" in results.missing:
        yield Paragraph("This table needs LaBSE scores, and there are none.")
        return
    # One grid, with the tables side by side.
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
        _neural_method(results, "labse"),
        INTERVALS if experiment.intervals else "",
    ]
    yield _grid("hallucination", caption, [("System", [*labels])], groups)


def _neural_method(results: Results, metric: str) -> str:
    model = parse_signature(results.signatures[metric])["model"]
    text = f"The {'COMET' if metric == 'comet' else 'embedding'} model is {model}"
    if results.neural_sentences < results.sentences:
        text += f", on {results.neural_sentences:,} evenly spaced sentences"
    return f"{text}."


def _budgets(experiment: Experiment, pairs: list[tuple[str, str]], labels: dict[str, str]) -> str:
    """Which rows make as many comparisons as their baselines, going by what was counted."""
    counts = {name: system.comparisons for name, system in experiment.systems.items()}
    others = [f"“{labels[a]}”" for a, b in pairs if counts[a] is None or counts[a] != counts[b]]
    if len(others) == len(pairs):
        return ""
    but = f", except for {' and '.join(others)}" if others else ""
    return f"The baseline makes as many comparisons{but}."


def _labels(rows: Sequence[TableRow]) -> Column:
    return "System", [row.label for row in rows]


def _grid(name: str, caption: Sequence[str], labels: Group, groups: Sequence[Group]) -> Grid:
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
    """Ours and the paper's, each if there are any."""
    columns: Group = []
    scores = results.scores.get(metric, {})
    shown = {row.system: round(scores[row.system], 2) for row in table.rows if row.system in scores}
    if shown:
        cells: dict[str, Cell] = {name: f"{score:.2f}" for name, score in shown.items()}
        if experiment.intervals:
            for name, score in shown.items():
                text = f"{score:.2f} ± {results.intervals[metric][name]:.2f}"
                cells[name] = Strong(text) if score == max(shown.values()) else text
        columns.append((TITLES[metric], [cells.get(row.system, "") for row in table.rows]))
    papers = [experiment.systems[row.system].paper.get(metric) for row in table.rows]
    if any(value is not None for value in papers):
        published: list[Cell] = ["" if value is None else f"{value:.2f}" for value in papers]
        columns.append((f"Paper's {TITLES[metric]}", published))
    return columns


def _costs(systems: list[System], sentences: int) -> Group:
    def seconds(system: System, value: float) -> str:
        return f"{'≈' if system.prorated else ''}{value:,.0f}"

    formats: dict[str, tuple[str, Callable[[System, float], str]]] = {
        "Beam": ("effective_beam", lambda _, value: f"{value:,}"),
        "Comparisons": ("comparisons", lambda _, value: f"{value / sentences:,.0f}"),
        "Wall s": ("seconds", seconds),
        "CPU s": ("cpu_seconds", seconds),
    }
    columns: Group = []
    for title, (key, show) in formats.items():
        values = [(system, getattr(system, key)) for system in systems]
        cells: list[Cell] = ["" if value is None else show(each, value) for each, value in values]
        if any(cells):
            columns.append((title, cells))
    return columns


def _differences(results: Results, pairs: list[tuple[str, str]]) -> list[Group]:
    groups: list[Group] = []
    for metric, p_values in results.p_values.items():
        scores, gains = results.scores[metric], list[Cell]()
        for system, baseline in pairs:
            low, high = results.difference_intervals[metric][baseline][system]
            gains.append(f"{scores[system] - scores[baseline]:+.2f} [{low:+.2f}, {high:+.2f}]")
        tests: list[Cell] = [f"{p_values[baseline][system]:.3f}" for system, baseline in pairs]
        groups.append([(TITLES[metric], gains), ("p", tests)])
    return groups
