"""The design of the experiment: which systems there are, and where the report shows each.

A decoding is one run of fairseq-generate, which gives a pool of hypotheses. A selection is one way
to choose from a pool, so many selections can share one. The report calls each selection a system.
"""

import math
from dataclasses import dataclass, replace

from captions import RULE_REFERENCES, search_title, table_caption
from settings import Settings

from fairseq_wumbr.mbr.builtin_rule import BEAM as BUILT_IN_BEAM
from fairseq_wumbr.report.experiment import Point, Table, TableRow

PLAIN_BEAM = 5  # fairseq's default
# With these flags a beam search is not plain, and gives no log-probabilities to the built-in rule.
RESCORING = ("--diverse-beam-groups", "--diversity-rate", "--lm-path", "--match-source-len")
# The labels of the posteriors that are one set of weights, and of ensembles that the paper lacks.
SINGLE = {"mean": "best mean", "adam": "Adam", "average": "averaged epochs", "long": "long run"}
ENSEMBLES = {"adams": "Adam ensemble", "cycles": "Adam cycles"}
# Each way to choose from a pool, and what it adds to a system's name.
SUFFIXES = {"pooled": "", "blocks": "-blocks", "none": "-top", "rule": "-rule", "builtin": ""}


@dataclass(frozen=True)
class Decoding:
    search: str  # sampling, beam, or builtin for the search of the built-in rule
    posterior: str  # one of SINGLE or ENSEMBLES, or unimodal, snapshot or mixture
    aggregation: str  # seq or tok
    members: int
    samples: int
    temperature: float = 1
    references: int = 0  # so many samples are drawn as pseudo-references for a tuned rule
    dev: bool = False  # decodes the sentences that a rule is tuned on, not the test set

    @property
    def searches(self) -> int:
        return self.members if self.aggregation == "seq" else 1

    @property
    def name(self) -> str:
        parts = [self.search]
        if self.posterior not in SINGLE:
            parts.append(self.aggregation)
        parts += [self.posterior, f"M{self.members}", f"N{self.samples}"]
        if self.temperature != 1:
            parts.append(f"T{self.temperature:g}")
        if self.references:
            parts.append(f"R{self.references}")
        if self.dev:
            parts.append("dev")
        return "-".join(parts)


@dataclass(frozen=True)
class Selection:
    pool: Decoding
    used: Decoding  # the part of the pool that is used: its first members, and their first samples
    estimator: str = "pooled"  # a key of SUFFIXES; none takes the search's own first choice

    @property
    def name(self) -> str:
        return self.used.name + SUFFIXES[self.estimator]

    @property
    def dev(self) -> Decoding:
        """The decoding that its rule is tuned on."""
        return replace(self.used, dev=True)

    @property
    def label(self) -> str:
        used = self.used
        single = SINGLE.get(used.posterior)
        name = single or ENSEMBLES.get(used.posterior, f"{used.aggregation}, {used.posterior}")
        ways = {"none": "no MBR", "rule": "tuned rule", "builtin": "built-in rule"}
        if self.estimator in ways:
            return f"{name}, {ways[self.estimator]}"
        if single:
            return f"{name}, N = {used.samples}"
        return f"{name}, {self.estimator}" if used.aggregation == "seq" else name


def whole(pool: Decoding, estimator: str = "pooled") -> Selection:
    return Selection(pool, pool, estimator)


def top(system: Selection) -> Selection:
    """The same search without MBR."""
    return replace(system, estimator="none")


Row = tuple[Selection, Selection | None]  # a system, and the baseline that it is tested against


class Design:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._m, self._n = settings.members, settings.samples
        self.systems: dict[str, Selection] = {}
        self.greedy: dict[str, Decoding] = {}  # for the diversity in Figure 1
        self.tables = [self._table(search) for search in settings.searches]
        self.diversity = self._figure1() if 1 in settings.figures else []
        self.coverage = self._figure2() if 2 in settings.figures else []
        self.scaling = self._figure3() if 3 in settings.figures else []

    @property
    def pools(self) -> dict[str, Decoding]:
        """Every decoding, by its name."""
        pools = [system.pool for system in self.systems.values()]
        pools += [system.dev for system in self.systems.values() if system.estimator == "rule"]
        return {pool.name: pool for pool in pools} | self.greedy

    def _add(self, system: Selection) -> str:
        """Record a system, and return its name. If two pools offer it, the first is used."""
        return self.systems.setdefault(system.name, system).name

    def _mean(self, search: str, samples: int) -> Selection:
        used = Decoding(search, "mean", "seq", 1, samples)
        # Part of a set of samples is a smaller set, but the top of a wide beam is no narrow beam.
        if search == "sampling":
            return Selection(replace(used, samples=max(samples, self._m * self._n)), used)
        return whole(used)

    def _ensemble(
        self, search: str, posterior: str, aggregation: str, temperature: float = 1
    ) -> Selection:
        """M members with N hypotheses each. Under seq it has the authors' estimator, blocks."""
        pool = Decoding(search, posterior, aggregation, self._m, self._n, temperature)
        return whole(pool, "blocks" if aggregation == "seq" else "pooled")

    # Table 1

    def _table(self, search: str) -> Table:
        rows = self._papers_rows(search)
        rows += self._extra_rows(search, [system for system, _ in rows])
        labels = {system.name: system.label for system, _ in rows}
        # What a user would run without the paper, and what we advise.
        beam = Decoding("beam", "mean", "seq", 1, PLAIN_BEAM)
        beams = [beam]
        if any(word.startswith(RESCORING) for word in self._settings.decode_flags):
            beams = []
        elif "mixture" in self._settings.posteriors and "tok" in self._settings.aggregations:
            beams.append(replace(beam, posterior="mixture", aggregation="tok", members=self._m))
        for pool in beams:
            plain = whole(pool, "none")
            ours = whole(replace(pool, search="builtin", samples=BUILT_IN_BEAM), "builtin")
            if plain.name not in labels:  # it is there already if N is 5
                rows.append((plain, None))
                labels[plain.name] = plain.label.replace("no MBR", "plain beam search")
            rows.append((ours, plain))
            labels[ours.name] = ours.label

        mean, shown, table_rows = self._mean(search, self._n), set(), []
        for system, baseline in rows:
            shown |= {system.estimator, system.used.posterior, system.used.aggregation}
            is_papers = system.used.members > 1 and system == self._ensemble(
                search, system.used.posterior, system.used.aggregation
            )
            example = is_papers or system in (mean, top(mean)) or system.estimator == "rule"
            against = self._add(baseline) if baseline else None
            table_rows.append(TableRow(labels[system.name], self._add(system), against, example))
        return Table(
            title=search_title(self._settings, search),
            rows=table_rows,
            plain=top(mean).name if search == "beam" else None,
            caption=table_caption(self._settings, search, shown),
        )

    def _papers_rows(self, search: str) -> list[Row]:
        """A row's baseline makes as many comparisons: N² (tok), M·N² (blocks), (M·N)² (pooled)."""
        settings, m, n = self._settings, self._m, self._n
        widths = {"tok": n, "blocks": round(math.sqrt(m) * n), "pooled": m * n}
        means = {budget: self._mean(search, width) for budget, width in widths.items()}
        rows: list[Row] = []
        if settings.adam_members:
            rows += _with_top(whole(Decoding(search, "adam", "seq", 1, n)), means["tok"])
        if search == "beam":
            rows.append((top(means["tok"]), None))
        rows += [(mean, None) for mean in dict.fromkeys(means.values())]
        for aggregation in settings.aggregations:
            for posterior in settings.posteriors:
                system = self._ensemble(search, posterior, aggregation)
                if aggregation == "seq":
                    rows += [(replace(system, estimator=e), means[e]) for e in ("blocks", "pooled")]
                elif posterior == "mixture":
                    rows += _with_top(system, means["tok"])
                elif posterior == "unimodal":
                    rows.append((system, means["tok"]))
        return rows

    def _extra_rows(self, search: str, tabled: list[Selection]) -> list[Row]:
        settings, n = self._settings, self._n
        mean, mixture = self._mean(search, n), self._ensemble(search, "mixture", "tok")
        adam = whole(Decoding(search, "adam", "seq", 1, n))
        # The Adam ensemble and the long run cost as much to train as the mixture.
        rival = mixture if mixture in tabled else mean
        extras = {
            "average": (Decoding(search, "average", "seq", 1, n), mean),
            "long_run": (Decoding(search, "long", "seq", 1, n), rival),
            "adam_ensemble": (Decoding(search, "adams", "tok", settings.adam_members, n), rival),
            "cycles": (Decoding(search, "cycles", "tok", self._m, n), adam),
        }
        rows: list[Row] = []
        for extra, (pool, baseline) in extras.items():
            if settings.has_extra(extra):
                rows += _with_top(whole(pool), baseline)
        if settings.has_extra("rule") and search == "sampling":
            rows.append((replace(mean, estimator="rule"), mean))
        elif settings.has_extra("rule"):
            for system in dict.fromkeys([mean, rival]):
                pool = replace(system.pool, references=RULE_REFERENCES * n)
                rows.append((whole(pool, "rule"), top(system)))
        return rows

    # The figures

    def _temperatures(self, search: str) -> list[float]:
        swept = search in self._settings.sweep_searches
        return sorted({1, *self._settings.temperatures}) if swept else [1]

    def _curves(self, search: str) -> dict[str, Selection]:
        """The paper's five systems, which Figures 2 and 3 follow, by their labels."""
        curves = {"best mean": self._mean(search, self._n)}
        for aggregation in self._settings.aggregations:
            for posterior in self._settings.posteriors:
                if posterior != "snapshot":
                    system = self._ensemble(search, posterior, aggregation)
                    curves[f"{aggregation}, {posterior}"] = system
        return curves

    def _figure1(self) -> list[Point]:
        """Quality at token level, against the diversity of the members' greedy outputs."""
        points = []
        for search in self._settings.sweep_searches:
            panel = f"{search_title(self._settings, search)}, token level"
            points.append(Point(panel, "best mean", self._add(self._mean(search, self._n))))
            for posterior in self._settings.posteriors:
                for temperature in self._temperatures(search) if posterior == "unimodal" else [1]:
                    system = self._ensemble(search, posterior, "tok", temperature)
                    greedy = replace(system.pool, search="beam", aggregation="seq", samples=1)
                    self.greedy[greedy.name] = greedy
                    note = f"T = {temperature:g}" if posterior == "unimodal" else None
                    points.append(Point(panel, posterior, self._add(system), greedy.name, note))
        return points

    def _figure2(self) -> list[Point]:
        """Quality against coverage, and a panel for the unimodal posterior's temperature."""
        settings, points = self._settings, []
        for search in settings.searches:
            for series, system in self._curves(search).items():
                points.append(Point(search_title(settings, search), series, self._add(system)))
        temperatures = self._temperatures("beam") if "beam" in settings.searches else []
        if len(temperatures) > 1 and "unimodal" in settings.posteriors:
            panel = f"{search_title(settings, 'beam')}: seq, unimodal"
            for temperature in temperatures:
                system = self._ensemble("beam", "unimodal", "seq", temperature)
                points.append(Point(panel, f"T = {temperature:g}", self._add(system)))
        return points

    def _figure3(self) -> list[Point]:
        """For each search, a panel of quality against M, and one against N."""
        settings, points = self._settings, []
        sizes = sorted({max(1, self._n // part) for part in (10, 4, 2, 1)})
        for search in settings.searches:
            title, curves = search_title(settings, search), self._curves(search)
            panel = f"{title}, N = {settings.scaling_samples}"
            for series, system in curves.items():
                for members, point in self._more_members(system).items():
                    name = self._add(point)
                    points.append(Point(panel, series, name, axis="Members M", x=members))
            panel, axis = f"{title}, M = {self._m}", "Hypotheses N of each search"
            for series, system in curves.items():
                for samples in sizes:
                    used = replace(system.used, samples=samples)
                    pool = system.pool if search == "sampling" else used
                    name = self._add(Selection(pool, used, system.estimator))
                    points.append(Point(panel, series, name, axis=axis, x=samples))
        return points

    def _more_members(self, system: Selection) -> dict[int, Selection]:
        """The system at 1, 2, 4 and so on members. Where it can, it uses part of a larger pool."""
        table, n = system.pool, self._settings.scaling_samples
        most, m = self._settings.scaling_members, self._m
        if table.posterior == "mean":
            return {}
        sizes = _doublings(most)
        if table.posterior == "mixture":
            # Beyond one member for each run, every run gives the same number of posterior samples.
            sampled = _doublings(most // m) if "unimodal" in self._settings.posteriors else []
            sizes = sorted({*_doublings(m), *(m * each for each in sampled)} - {0})

        systems = {}
        for members in sizes:
            used = replace(table, members=members, samples=n)
            if members == 1 and table.posterior == "mixture":
                systems[1] = self._mean(table.search, n)
                continue
            if members == 1:  # seq and tok are the same then
                used = replace(used, aggregation="seq")
            pool = used
            if used.aggregation == "seq" and (table.posterior == "unimodal" or members <= m):
                pool = replace(used, members=most if table.posterior == "unimodal" else m)
            fits_table = n == self._n or (n < self._n and table.search == "sampling")
            if fits_table and (members == m or (members < m and used.aggregation == "seq")):
                pool = replace(table, aggregation=used.aggregation)
            systems[members] = Selection(pool, used, "blocks" if used.searches > 1 else "pooled")
        return systems


def _with_top(system: Selection, baseline: Selection) -> list[Row]:
    """A row, and under beam search one more for the same search without MBR."""
    without = [(top(system), top(baseline))] if system.used.search == "beam" else []
    return [*without, (system, baseline)]


def _doublings(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})
