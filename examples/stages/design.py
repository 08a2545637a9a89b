"""The design of the experiment: which systems there are, and where the report shows each.

A decoding is one run of fairseq-generate, which gives a pool. A selection is one way to choose from
that pool, so many share one. The report calls each selection a system.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from captions import RULE_REFERENCES, search_title, table_caption
from settings import ExperimentConfig

Layout = list[dict[str, Any]]

# The posteriors that are one set of weights, and their labels.
SINGLE = {"mean": "best mean", "adam": "Adam", "average": "averaged epochs", "long": "long run"}
# The labels of the ensembles that the paper lacks.
ENSEMBLES = {"adams": "Adam ensemble", "cycles": "Adam cycles"}


@dataclass(frozen=True)
class Decoding:
    search: str  # sampling or beam
    posterior: str  # one of SINGLE or ENSEMBLES, or unimodal, snapshot or mixture
    aggregation: str  # seq or tok
    members: int
    samples: int
    temperature: float = 1
    references: int = 0  # samples that the candidates are compared with, if not with each other
    dev: bool = False  # of the sentences that a rule is tuned on, not of the test set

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
    used: Decoding  # the part of the pool that is kept: its first members, and their first samples
    estimator: str = "pooled"  # or blocks, rule, or none for the search's own first choice

    @property
    def name(self) -> str:
        suffixes = {"pooled": "", "blocks": "-blocks", "none": "-top", "rule": "-rule"}
        return self.used.name + suffixes[self.estimator]

    @property
    def dev(self) -> Decoding:
        """What its rule is tuned on."""
        return replace(self.used, dev=True)

    @property
    def label(self) -> str:
        used = self.used
        single = SINGLE.get(used.posterior)
        name = single or ENSEMBLES.get(used.posterior, f"{used.aggregation}, {used.posterior}")
        if self.estimator == "none":
            return f"{name}, no MBR"
        if self.estimator == "rule":
            return f"{name}, tuned rule"
        if single:
            return f"{name}, N = {used.samples}"
        return f"{name}, {self.estimator}" if used.aggregation == "seq" else name


class Design:
    """`layout` is the part of experiment.json that arranges the systems."""

    def __init__(self, settings: ExperimentConfig) -> None:
        self._settings = settings
        self._m, self._n = settings.members, settings.samples
        self.systems: dict[str, Selection] = {}
        self.greedy: dict[str, Decoding] = {}
        self.layout = {
            "tables": [self._table(search) for search in settings.searches],
            "diversity": self._diversity() if 1 in settings.figures else [],
            "coverage": self._coverage() if 2 in settings.figures else [],
            "scaling": self._scaling() if 3 in settings.figures else [],
        }

    @property
    def pools(self) -> dict[str, Decoding]:
        """Every decoding, by its name."""
        pools = [system.pool for system in self.systems.values()]
        pools += [system.dev for system in self.systems.values() if system.estimator == "rule"]
        return {pool.name: pool for pool in pools} | self.greedy

    def _add(self, system: Selection) -> str:
        """The first pool that offers a system keeps it."""
        return self.systems.setdefault(system.name, system).name

    def _mean(self, search: str, samples: int) -> Selection:
        used = Decoding(search, "mean", "seq", 1, samples)
        if search == "sampling":
            return Selection(replace(used, samples=self._m * self._n), used)
        # The top of a wide beam is not a narrow beam, so each width needs a search of its own.
        return Selection(used, used)

    def _adam(self, search: str) -> Selection:
        pool = Decoding(search, "adam", "seq", 1, self._n)
        return Selection(pool, pool)

    def _ensemble(
        self, search: str, posterior: str, aggregation: str, temperature: float = 1
    ) -> Selection:
        pool = Decoding(search, posterior, aggregation, self._m, self._n, temperature)
        return Selection(pool, pool)

    def _table(self, search: str) -> dict[str, Any]:
        """A row's baseline makes as many comparisons: N² (tok), M·N² (blocks), (M·N)² (pooled)."""
        settings, m, n = self._settings, self._m, self._n
        widths = {"tok": n, "blocks": round(math.sqrt(m) * n), "pooled": m * n}
        means = {budget: self._mean(search, width) for budget, width in widths.items()}
        plain = replace(means["tok"], estimator="none")

        rows: list[tuple[Selection, Selection | None]] = []
        if settings.adam_members:
            adam = self._adam(search)
            if search == "beam":
                rows.append((replace(adam, estimator="none"), plain))
            rows += [(adam, means["tok"])]
        if search == "beam":
            rows.append((plain, None))
        rows += [(mean, None) for mean in dict.fromkeys(means.values())]
        for aggregation in settings.aggregations:
            for posterior in settings.posteriors:
                system = self._ensemble(search, posterior, aggregation)
                if aggregation == "seq":
                    rows += [(replace(system, estimator=e), means[e]) for e in ("blocks", "pooled")]
                    continue
                # The paper has snapshots only at sequence level, in its first figure.
                if posterior != "snapshot":
                    rows.append((system, means["tok"]))
                if search == "beam" and posterior == "mixture":
                    rows += [(replace(system, estimator="none"), plain)]
        rows += self._extras(search, [system for system, _ in rows])
        shown = {system.estimator for system, _ in rows}
        for system, _ in rows:
            shown |= {system.used.posterior, system.used.aggregation}
        return {
            "title": search_title(settings, search),
            "caption": table_caption(settings, search, shown),
            "plain": self._add(plain) if search == "beam" else None,
            "rows": [
                {
                    "label": system.label,
                    "system": self._add(system),
                    "baseline": baseline and self._add(baseline),
                    "example": system in (plain, means["tok"])
                    or (system.used.members > 1 and system.estimator == "pooled")
                    or system.estimator == "rule",
                }
                for system, baseline in rows
            ],
        }

    def _extras(self, search: str, tabled: list[Selection]) -> list[tuple[Selection, Selection]]:
        """What a reader will ask to see beside the paper's rows, each with its baseline."""
        settings, n = self._settings, self._n
        mean, mixture = self._mean(search, n), self._ensemble(search, "mixture", "tok")
        # The Adam ensemble and the long run cost as much to train as the mixture.
        rival = mixture if mixture in tabled else mean
        others = {
            "average": (Decoding(search, "average", "seq", 1, n), mean),
            "long_run": (Decoding(search, "long", "seq", 1, n), rival),
            "adam_ensemble": (Decoding(search, "adams", "tok", settings.adam_members, n), rival),
            "cycles": (Decoding(search, "cycles", "tok", self._m, n), self._adam(search)),
        }
        rows = []
        for extra, (pool, baseline) in others.items():
            if settings.has_extra(extra):
                if search == "beam":
                    rows.append(
                        (Selection(pool, pool, "none"), replace(baseline, estimator="none"))
                    )
                rows.append((Selection(pool, pool), baseline))
        if settings.has_extra("rule"):
            for system in dict.fromkeys([mean, rival]):
                if search == "beam":
                    pool = replace(system.pool, references=RULE_REFERENCES * n)
                    rows.append((Selection(pool, pool, "rule"), replace(system, estimator="none")))
                elif system == mean:
                    rows.append((replace(system, estimator="rule"), system))
        return rows

    def _temperatures(self, search: str) -> list[float]:
        swept = search in self._settings.sweep_searches
        return sorted({1, *self._settings.temperatures}) if swept else [1]

    def _diversity(self) -> Layout:
        points: Layout = []
        for search in self._settings.searches:
            mean = self._mean(search, self._m * self._n)
            panel = search_title(self._settings, search)
            points.append({"panel": panel, "series": "best mean", "system": self._add(mean)})
            for posterior in self._settings.posteriors:
                for temperature in self._temperatures(search) if posterior == "unimodal" else [1]:
                    system = self._ensemble(search, posterior, "seq", temperature)
                    greedy = replace(system.pool, search="beam", samples=1)
                    self.greedy[greedy.name] = greedy
                    points.append(
                        {
                            "panel": panel,
                            "series": posterior,
                            "system": self._add(system),
                            "greedy": greedy.name,
                            "note": f"T = {temperature:g}" if posterior == "unimodal" else None,
                        }
                    )
        return points

    def _families(self, search: str) -> dict[str, Selection]:
        """The systems that get a curve of their own."""
        settings = self._settings
        families = {"best mean": self._mean(search, self._n)}
        for aggregation in settings.aggregations:
            for posterior in settings.posteriors:
                if aggregation == "seq" or posterior == "mixture":
                    system = self._ensemble(search, posterior, aggregation)
                    families[f"{aggregation}, {posterior}"] = system
        return families

    def _coverage(self) -> Layout:
        curves = [
            (search_title(self._settings, search), series, system)
            for search in self._settings.searches
            for series, system in self._families(search).items()
        ]
        temperatures = self._temperatures("beam") if "beam" in self._settings.searches else []
        if len(temperatures) > 1 and "unimodal" in self._settings.posteriors:
            curves += [
                (
                    f"{search_title(self._settings, 'beam')}, unimodal",
                    f"T = {t:g}",
                    self._ensemble("beam", "unimodal", "seq", t),
                )
                for t in temperatures
            ]
        return [{"panel": p, "series": s, "system": self._add(system)} for p, s, system in curves]

    def _scaling(self) -> Layout:
        settings, m, n = self._settings, self._m, self._settings.scaling_samples
        points: Layout = []

        def add(panel: str, axis: str, series: str, x: int, system: Selection) -> None:
            name = self._add(system)
            points.append({"panel": panel, "axis": axis, "series": series, "x": x, "system": name})

        panel, axis = f"More members, N = {n}", "Members M"
        for members in _doublings(settings.scaling_members):
            if members * n <= m * self._n:
                add(
                    panel,
                    axis,
                    "best mean, M·N samples",
                    members,
                    self._mean("sampling", members * n),
                )
        for posterior in settings.posteriors:
            most = settings.scaling_members if posterior == "unimodal" else m
            for members in _doublings(most) if posterior == "unimodal" else range(1, m + 1):
                used = Decoding("sampling", posterior, "seq", members, n)
                # Table 1's pool serves wherever it is large enough.
                pool = self._ensemble("sampling", posterior, "seq").pool
                if members > m or n > self._n:
                    pool = replace(used, members=most)
                add(panel, axis, f"seq, {posterior}", members, Selection(pool, used))

        panel, axis = f"More samples, M = {m}", "Samples N of each search"
        for series, system in self._families("sampling").items():
            for samples in sorted({max(1, self._n // part) for part in (10, 4, 2, 1)}):
                used = replace(system.used, samples=samples)
                add(panel, axis, series, samples, replace(system, used=used))
        return points


def _doublings(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})
