"""Where does the posterior pay? IVON against a tuned Adam on Multi30k, trained to convergence.

    MALLOC_MMAP_THRESHOLD_=2000000000 MALLOC_TRIM_THRESHOLD_=4000000000 \\
        python benchmarks/posterior.py PREPARED MULTI30K WMT14 OUT [--stages search,confirm] [--toy]

PREPARED is the output of examples/stages/binarize.py, MULTI30K the raw text, and WMT14 a folder
with newstest2014.de and .en. The stages, in order:

    search    as many trials for Adam as for IVON, on the first 5,000 pairs
    confirm   both winners with three seeds, on the test sets
    features  draws against dropout samples, as features of a rule and of the confidence
    mixture   short branches from one trunk, against one run with as much training
    full      both winners on all of the training set, with one seed

Every choice is made on `val`. It takes one thread, and may be killed at any time: the same command
carries on from the last epoch. OUT/runs.csv and OUT/comparisons.csv grow as results come in.
"""

import argparse
import csv
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import posterior_features
import sacrebleu
from posterior_runs import Corpus, Outcome, Run, Text, copy_data, set_up_process, write_json
from rules_scoring import METRICS, TESTS, paired_gain

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import exit_on_error
from fairseq_wumbr.formats.lines import read_lines

STAGES = ("search", "confirm", "features", "mixture", "full")
MODEL = """
    --arch transformer --encoder-layers {layers} --decoder-layers {layers}
    --encoder-embed-dim {width} --encoder-ffn-embed-dim {hidden} --encoder-attention-heads 4
    --decoder-attention-heads 4 --encoder-normalize-before --decoder-normalize-before
    --share-all-embeddings --criterion label_smoothed_cross_entropy --max-tokens {tokens}
    --lr-scheduler inverse_sqrt --warmup-updates {warmup}
"""
REGULARISED = {"dropout": 0.3, "label-smoothing": 0.1}
# The first trial has the best flags of benchmarks/tuning.py, but for IVON's --beta2, which learned
# no Hessian. Each further trial changes the best one so far.
TRIALS: dict[str, list[dict[str, object]]] = {
    "adam": [
        {"lr": 0.005, "adam-betas": "(0.7,0.98)", "weight-decay": 0.1, "clip-norm": 1},
        {"weight-decay": 0.3},
        {"dropout": 0.15},
        {"lr": 0.0025},
        {"dropout": 0.4},
        {"label-smoothing": 0.2},
    ],
    "ivon": [
        {"lr": 0.035, "ess": "auto:200", "beta1": 0.8, "clip-radius": 0.04, "weight-decay": 1e-4},
        {"ess": "auto"},
        {"dropout": 0.15},
        {"lr": 0.15, "beta1": 0.9, "clip-radius": 0.01},
        {"dropout": 0.4},
        {"label-smoothing": 0.2},
    ],
}
# After a trunk of half a run: how many branches share one run's training, and whether each starts
# from the one before it, which makes a cyclical rate.
MIXTURES = {"4 branches": (4, False), "2 branches": (2, False), "4 cycles": (4, True)}
NEWS_WORDS = 20  # the longest source; the model has seen few longer ones


@dataclass(frozen=True)
class Scale:
    model: str
    pairs: tuple[int, int | None]  # each of these is for the small and for the full training set
    round_epochs: tuple[int, int]
    max_epochs: tuple[int, int]
    trials: int
    seeds: tuple[int, ...]
    sentences: int | None  # of each dev and test set
    budget: posterior_features.Budget
    ivon_flags: Mapping[str, object]


REAL = Scale(
    model=MODEL.format(layers=2, width=128, hidden=512, tokens=2048, warmup=200),
    pairs=(5000, None),
    round_epochs=(10, 5),
    max_epochs=(120, 60),
    trials=6,
    seeds=(1, 2, 3),
    sentences=None,
    budget=posterior_features.Budget(beam=20, references=40, members=8),
    ivon_flags={},
)
# To see that every stage runs. Its figures mean nothing.
TOY = Scale(
    model=MODEL.format(layers=1, width=16, hidden=16, tokens=256, warmup=4),
    pairs=(60, 90),
    round_epochs=(2, 2),
    max_epochs=(4, 2),
    trials=2,
    seeds=(1, 2),
    sentences=24,
    budget=posterior_features.Budget(beam=3, references=4, members=2),
    ivon_flags={"beta2": 0.9},
)


class Table:
    """A CSV file that is written again with each row. Rows of other stages stay."""

    def __init__(self, path: Path, keys: str, values: str) -> None:
        self._path, self._keys, self._values = path, keys.split(), values.split()
        self._rows: dict[tuple[str, ...], Mapping[str, object]] = {}
        for row in csv.DictReader(read_lines(path) if path.exists() else []):
            self._rows[tuple(row[key] for key in self._keys)] = row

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
        self.news = self._text(args.news / "newstest2014", max_words=NEWS_WORDS)
        self.small, self.whole = self._corpus("small", 0), self._corpus("full", 1)
        self.runs = Table(
            args.out / "runs.csv",
            "stage system seed",
            "flags stop epochs best_epoch updates hess_init_share averaged cpu_minutes valid_bleu"
            " test_bleu test_chrf",
        )
        self.comparisons = Table(
            args.out / "comparisons.csv", "stage domain system against metric", "baseline gain"
        )

    def _text(self, *stems: Path, max_words: float = math.inf) -> Text:
        pairs = []
        for stem in stems:
            pairs += zip(read_lines(f"{stem}.de"), read_lines(f"{stem}.en"), strict=True)
        kept = [pair for pair in pairs if len(pair[0].split()) <= max_words]
        return Text(*zip(*kept[: self.scale.sentences], strict=True))

    def _corpus(self, name: str, size: int) -> Corpus:
        scale, folder = self.scale, self.args.out / name
        copy_data(self.args.prepared, folder, scale.pairs[size], scale.sentences)
        epochs = scale.round_epochs[size], scale.max_epochs[size]
        return Corpus(name, folder, self.valid, scale.model, *epochs)

    @cached_property
    def winners(self) -> dict[str, Run]:
        """The optimizers take turns, so that both have had as many trials whenever this stops."""
        best: dict[str, Run] = {}
        for number in range(self.scale.trials):
            for name, trials in TRIALS.items():
                if name in best:
                    flags = {**best[name].flags, **trials[number]}
                else:
                    own = self.scale.ivon_flags if name == "ivon" else {}
                    flags = {"optimizer": name, **REGULARISED, **trials[number], **own}
                run = Run(self.small, f"{name}{number + 1}", flags)
                outcome = run.converge()
                self._record("search", run, outcome)
                if name not in best or outcome.bleu > best[name].converge().bleu:
                    best[name] = run
        return best

    def search(self) -> None:
        for name, run in self.winners.items():
            print(f"best for {name}: {run.command}", flush=True)

    def confirm(self) -> None:
        self._compare_optimizers("confirm", self.small, self.scale.seeds)

    def full(self) -> None:
        self._compare_optimizers("full", self.whole, self.scale.seeds[:1])

    def _compare_optimizers(self, stage: str, corpus: Corpus, seeds: Sequence[int]) -> None:
        outputs: dict[str, list[list[str]]] = {name: [] for name in self.winners}
        for seed in seeds:
            for name, winner in self.winners.items():
                run = replace(winner, corpus=corpus, seed=seed)
                outcome = run.converge()
                outputs[name].append(self._tested(corpus, [outcome]))
                self._record(stage, run, outcome, outputs[name][-1])
        self._compare(stage, "ivon", "adam", outputs)

    def features(self) -> None:
        runs = [replace(self.winners["ivon"], seed=seed) for seed in self.scale.seeds]
        checkpoints = _checkpoints([run.converge() for run in runs])
        tests = {"captions": self.test, "news": self.news}
        for row in posterior_features.compare(self.small, checkpoints, tests, self.scale.budget):
            self.comparisons.add(stage="features", **row)

    def mixture(self) -> None:
        """One run's training is what the first seed needed, rounded up to two whole rounds."""
        first, unit = self.winners["ivon"], 2 * self.small.round_epochs
        _checkpoints([first.converge()])
        epochs = unit * math.ceil(first.converge().best.epoch / unit)
        on_valid = {}
        for design in MIXTURES:
            members = _checkpoints(self._branches(first, epochs, design))
            on_valid[design] = self.small.valid_bleu(members)
            bleu = f"{on_valid[design]:.2f}"
            self.runs.add(stage="mixture", system=design, seed=first.seed, valid_bleu=bleu)
        design = max(on_valid, key=on_valid.__getitem__)

        longer = "one run, 1.5 times as long"
        outputs: dict[str, list[list[str]]] = {design: [], longer: []}
        for seed in self.scale.seeds:
            run = replace(first, seed=seed)
            outputs[design].append(self._tested(self.small, self._branches(run, epochs, design)))
            outcome = run.train_for(epochs * 3 // 2)
            outputs[longer].append(self._tested(self.small, [outcome]))
            self._record("mixture", run, outcome, outputs[longer][-1])
        four = [replace(first, seed=seed).train_for(epochs) for seed in (1, 2, 3, 4)]
        outputs["four runs"] = [self._tested(self.small, four)]
        for system in (design, "four runs"):
            self._compare("mixture", system, longer, outputs)

    def _branches(self, run: Run, epochs: int, design: str) -> list[Outcome]:
        """--finetune-from-model restarts the rate, with its warm-up."""
        count, chained = MIXTURES[design]
        start, outcomes = run.train_for(epochs // 2), []
        for number in range(count):
            name = f"{run.name}.{design.replace(' ', '-')}"
            flags = {**run.flags, "finetune-from-model": _checkpoints([start])[0].resolve()}
            branch = Run(run.corpus, name, flags, 100 * run.seed + number)
            outcomes.append(branch.train_for(epochs // count))
            if chained:
                start = outcomes[-1]
        return outcomes

    def _tested(self, corpus: Corpus, outcomes: Sequence[Outcome]) -> list[str]:
        """Beam 5 on the test sets, by the ensemble of `outcomes`."""
        paths = _checkpoints(outcomes)
        saved = paths[0].with_name(f"{paths[0].stem}.test{len(paths)}.json")
        if not saved.exists():
            write_json(saved, corpus.beam(paths, self.test.sources))
        return json.loads(saved.read_text())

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
        row: dict[str, object] = {"flags": run.command, "stop": outcome.stop}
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
            references = [self.test.references]
            row["test_bleu"] = f"{sacrebleu.corpus_bleu(tested, references).score:.2f}"
            row["test_chrf"] = f"{sacrebleu.corpus_chrf(tested, references).score:.2f}"
        self.runs.add(stage=stage, system=run.name, seed=run.seed, **row)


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
