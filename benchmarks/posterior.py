"""Where does the posterior pay? IVON against a tuned Adam on Multi30k, trained to convergence.

    MALLOC_MMAP_THRESHOLD_=2000000000 MALLOC_TRIM_THRESHOLD_=4000000000 \\
        python benchmarks/posterior.py PREPARED MULTI30K WMT14 OUT [--stages search,confirm] [--toy]

PREPARED is the output of examples/stages/binarize.py, MULTI30K the raw text, and WMT14 a folder
with newstest2014.de and .en. The stages, in order:

    search    as many trials for Adam as for IVON, on the first 5,000 pairs
    confirm   both winners with three seeds, on the test sets; and IVON's draws against its mean
    features  draws against dropout samples, as features of a rule and of the confidence
    mixture   short branches from one trunk, against one run with as much training
    full      both winners on all of the training set, with one seed

Every choice is made on `val`. It takes one thread, and may be killed at any time: the same command
carries on from the last epoch. OUT/runs.csv and OUT/comparisons.csv grow as results come in. Later
stages take the winners from OUT/runs.csv, so a copy of that file spares a new OUT the search.
"""

import argparse
import csv
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import posterior_features
import sacrebleu
from posterior_design import BRANCHINGS, REAL, SHORT_RUNS, TOY, TRIALS, Scale, Size
from posterior_runs import Corpus, Outcome, Run, Text, binarize, set_up_process, write_json
from rules_scoring import METRICS, TESTS, paired_gain

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import exit_on_error
from fairseq_wumbr.formats.lines import read_lines

STAGES = ("search", "confirm", "features", "mixture", "full")
NEWS_WORDS = 20  # the longest source; the model has seen few longer ones


class Table:
    """A CSV file that is written again with each row. Rows of other stages stay."""

    def __init__(self, path: Path, keys: str, values: str) -> None:
        self._path, self._keys, self._values = path, keys.split(), values.split()
        self._rows: dict[tuple[str, ...], Mapping[str, object]] = {}
        for row in csv.DictReader(read_lines(path) if path.exists() else []):
            self._rows[tuple(row[key] for key in self._keys)] = row

    def find(self, *keys: object) -> Mapping[str, object] | None:
        return self._rows.get(tuple(map(str, keys)))

    def add(self, **row: object) -> None:
        self._rows[tuple(str(row[key]) for key in self._keys)] = row
        with atomic_path(self._path) as temporary, temporary.open("w", newline="") as file:
            writer = csv.DictWriter(file, [*self._keys, *self._values], lineterminator="\n")
            writer.writeheader()
            writer.writerows(self._rows.values())


class Experiment:
    def __init__(self, args: argparse.Namespace, scale: Scale) -> None:
        self.args, self.scale = args, scale
        self.valid = self._text(args.raw / "val")
        self.test = self._text(*(args.raw / name for name in TESTS.values()))
        news, size = self._text(args.news / "newstest2014", words=NEWS_WORDS), scale.news_sentences
        self.news = Text(news.sources[:size], news.references[:size])
        self.small = self._corpus("small", scale.small)
        self.whole = self._corpus("full", scale.full)
        self.runs = Table(
            args.out / "runs.csv",
            "stage system seed",
            "flags stop epochs best_epoch updates hess_init_share averaged cpu_minutes valid_bleu"
            " test_bleu test_chrf",
        )
        self.comparisons = Table(
            args.out / "comparisons.csv", "stage domain system against metric", "baseline gain"
        )
        self.fits = Table(
            args.out / "fits.csv",
            "stage system seed temperature",
            "loss change margin calibration_error confidence accuracy",
        )

    def _text(self, *stems: Path, words: float = math.inf) -> Text:
        pairs = []
        for stem in stems:
            pairs += zip(read_lines(f"{stem}.de"), read_lines(f"{stem}.en"), strict=True)
        kept = [pair for pair in pairs if len(pair[0].split()) <= words]
        return Text(*zip(*kept[: self.scale.sentences], strict=True))

    def _corpus(self, name: str, size: Size) -> Corpus:
        folder = self.args.out / name
        binarize(self.args.prepared, folder, size.pairs, self.scale.sentences)
        model = self.scale.model
        return Corpus(name, folder, self.valid, model, size.round_epochs, size.max_epochs)

    def _trials(self, optimizer: str) -> list[Run]:
        trials = enumerate(self.scale.trial_flags(optimizer), 1)
        return [Run(self.small, f"{optimizer}{number}", flags) for number, flags in trials]

    def search(self) -> None:
        for optimizer in TRIALS:
            for run in self._trials(optimizer):
                self._record("search", run, run.train_for(self.scale.trial_epochs))

    @cached_property
    def winners(self) -> dict[str, Run]:
        return {name: max(self._trials(name), key=self._trial_bleu) for name in TRIALS}

    def _trial_bleu(self, run: Run) -> float:
        row = self.runs.find("search", run.name, run.seed)
        if row is None or row["flags"] != run.flags:
            raise SystemExit(f"error: runs.csv lacks the trial {run.name}; run the stage search")
        return float(str(row.get("valid_bleu") or "-inf"))

    def confirm(self) -> None:
        self._compare_optimizers("confirm", self.small, self.scale.seeds)

    def full(self) -> None:
        self._compare_optimizers("full", self.whole, self.scale.seeds[:1])

    def _compare_optimizers(self, stage: str, corpus: Corpus, seeds: Sequence[int]) -> None:
        outputs: dict[str, list[list[str]]] = {name: [] for name in (*self.winners, "draws")}
        for seed in seeds:
            for name, winner in self.winners.items():
                run = replace(winner, corpus=corpus, seed=seed)
                outcome = run.converge()
                outputs[name].append(self._tested(corpus, [outcome]))
                self._record(stage, run, outcome, outputs[name][-1])
                if name == "ivon":
                    outputs["draws"].append(self._tested_draws(corpus, outcome))
        self._compare(stage, "ivon", "adam", outputs)
        self._compare(stage, "draws", "ivon", outputs)

    def features(self) -> None:
        tests = {"captions": self.test, "news": self.news}
        models = [self.features_model(seed) for seed in self.scale.seeds]
        for row in posterior_features.compare(models, tests):
            self.comparisons.add(stage="features", **row)

    def features_model(self, seed: int) -> posterior_features.Model:
        (checkpoint,) = _checkpoints([replace(self.winners["ivon"], seed=seed).converge()])
        texts = {"valid": self.valid, "captions": self.test, "news": self.news}
        return posterior_features.Model(self.small, checkpoint, texts, self.scale.budget)

    def mixture(self) -> None:
        """The first seed chooses among the designs, which all train 1.5 times as much as a run.

        Members decode with their means, so they need no IVON.
        """
        first, epochs = self.winners["adam"], self.scale.run_epochs
        on_valid = {}
        for design in (*BRANCHINGS, SHORT_RUNS):
            on_valid[design] = self.small.valid_bleu(_checkpoints(self.members(design, first)))
            bleu = f"{on_valid[design]:.2f}"
            self.runs.add(stage="mixture", system=design, seed=first.seed, valid_bleu=bleu)
        design = max(on_valid, key=on_valid.__getitem__)

        longer, alone = "one run, 1.5 times as long", "its last member"
        outputs: dict[str, list[list[str]]] = {design: [], alone: [], longer: []}
        for seed in self.scale.seeds:
            run = replace(first, seed=seed)
            members = self.members(design, run)
            outputs[design].append(self._test_ensemble(design, seed, members))
            outputs[alone].append(self._tested(self.small, members[-1:]))
            outcome = run.train_for(epochs * 3 // 2)
            outputs[longer].append(self._tested(self.small, [outcome]))
            self._record("mixture", run, outcome, outputs[longer][-1])
        four = [replace(first, seed=seed).train_for(epochs) for seed in (1, 2, 3, 4)]
        outputs["4 runs"] = [self._test_ensemble("4 runs", 1, four)]
        for system in (design, alone, "4 runs"):
            self._compare("mixture", system, longer, outputs)

    def members(self, design: str, run: Run) -> list[Outcome]:
        epochs = self.scale.run_epochs
        if design == SHORT_RUNS:
            seeds = range(3 * run.seed - 2, 3 * run.seed + 1)
            return [replace(run, seed=seed).train_for(epochs // 2) for seed in seeds]
        branching, start, outcomes = BRANCHINGS[design], run.train_for(epochs // 2), []
        for number in range(branching.count):
            # This flag restarts the rate, with its warm-up. Branches that start alike are one run.
            flags = f"{run.flags} --finetune-from-model {_checkpoints([start])[0].resolve()}"
            kind = "cycle" if branching.chained and number else "branch"
            branch = Run(run.corpus, f"{run.name}.{kind}", flags, 100 * run.seed + number)
            outcomes.append(branch.train_for(epochs // branching.count))
            if branching.chained:
                start = outcomes[-1]
        return outcomes

    def _test_ensemble(self, name: str, seed: int, members: Sequence[Outcome]) -> list[str]:
        tested = self._tested(self.small, members)
        bleu = f"{self.small.valid_bleu(_checkpoints(members)):.2f}"
        scores = self._test_scores(tested)
        self.runs.add(stage="mixture", system=name, seed=seed, valid_bleu=bleu, **scores)
        return tested

    def _tested(self, corpus: Corpus, outcomes: Sequence[Outcome], flags: str = "") -> list[str]:
        """Beam 5 on the test sets, by the ensemble of `outcomes`."""
        paths = _checkpoints(outcomes)
        name = f"{paths[-1].stem}.test{len(paths)}{flags.replace(' ', '')}.json"
        saved = paths[-1].with_name(name)
        if not saved.exists():
            write_json(saved, corpus.beam(paths, self.test.sources, flags))
        return json.loads(saved.read_text())

    def _tested_draws(self, corpus: Corpus, outcome: Outcome) -> list[str]:
        """The same by an ensemble of draws, at the temperature with the lowest loss on `val`."""
        members = self.scale.budget.members
        _, best = posterior_features.fits(corpus, outcome.checkpoint, members)
        flags = f"--posterior-samples {members} --posterior-temperature {best['temperature']}"
        return self._tested(corpus, [outcome], flags)

    def _compare(
        self, stage: str, system: str, against: str, outputs: Mapping[str, list[list[str]]]
    ) -> None:
        for metric in METRICS:
            base, gain = paired_gain(
                metric, outputs[system], outputs[against], self.test.references
            )
            names = {"system": system, "against": against, "metric": metric}
            self.comparisons.add(
                stage=stage, domain="captions", **names, baseline=f"{base:.2f}", gain=gain
            )

    def _record(
        self, stage: str, run: Run, outcome: Outcome, tested: Sequence[str] | None = None
    ) -> None:
        row: dict[str, object] = {"flags": run.flags, "stop": outcome.stop}
        if best := outcome.best:
            row |= {
                "epochs": outcome.rounds[-1].epoch,
                "best_epoch": best.epoch,
                "updates": best.updates,
                "hess_init_share": f"{best.hess_init_share:.3f}",
                "averaged": best.averaged_bleu > best.last_bleu,
                "cpu_minutes": f"{sum(each.cpu_seconds for each in outcome.rounds) / 60:.1f}",
                "valid_bleu": f"{best.bleu:.2f}",
            }
        if tested is not None:
            row |= self._test_scores(tested)
        self.runs.add(stage=stage, system=run.name, seed=run.seed, **row)
        if best and run.name.startswith("ivon") and stage != "mixture":
            members = self.scale.budget.members
            for fit in posterior_features.fits(run.corpus, outcome.checkpoint, members):
                rounded = {name: round(value, 4) for name, value in fit.items()}
                self.fits.add(stage=stage, system=run.name, seed=run.seed, **rounded)

    def _test_scores(self, tested: Sequence[str]) -> dict[str, str]:
        references = [self.test.references]
        return {
            "test_bleu": f"{sacrebleu.corpus_bleu(tested, references).score:.2f}",
            "test_chrf": f"{sacrebleu.corpus_chrf(tested, references).score:.2f}",
        }


def _checkpoints(outcomes: Sequence[Outcome]) -> list[Path]:
    for outcome in outcomes:
        if outcome.best is None:
            raise SystemExit(f"error: {outcome.checkpoint.parent} gave no model ({outcome.stop})")
    return [outcome.checkpoint for outcome in outcomes]


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("prepared", "raw", "news", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--stages", default=",".join(STAGES), help="(default: %(default)s)")
    parser.add_argument("--toy", action="store_true", help="rehearse with a few sentences")
    args = parser.parse_args()
    stages = args.stages.split(",")
    if unknown := set(stages) - set(STAGES):
        parser.error(f"--stages has {min(unknown)}; choose from {', '.join(STAGES)}")
    set_up_process()
    experiment = Experiment(args, TOY if args.toy else REAL)
    for stage in stages:
        getattr(experiment, stage)()


if __name__ == "__main__":
    main()
