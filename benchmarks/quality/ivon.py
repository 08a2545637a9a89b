"""`--optimizer ivon` with no other optimizer flag, against Adam, on Multi30k.

    python benchmarks/quality/ivon.py MULTI30K OUT [--only NAME...] [--jobs 2]

In each setting, the validation set picks the best of Adam's trials. The two test sets choose
nothing. Finished runs are kept in OUT. All settings together take about three core-hours.
"""

import argparse
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import sacrebleu
from commands import run, write_lines
from scoring import METRICS, paired_gain

from fairseq_wumbr.formats.lines import read_lines

BINARIZE = Path(__file__).parents[2] / "examples" / "stages" / "binarize.py"
TEST_SETS = ("test_2016_flickr", "test_2017_mscoco")
CORPUS_SIZES = {"all": 29_000, "few": 5_000}
COMMON = """
    --arch transformer --encoder-layers 2 --decoder-layers 2 --encoder-attention-heads 4
    --decoder-attention-heads 4 --share-all-embeddings --criterion label_smoothed_cross_entropy
    --label-smoothing 0.1 --max-tokens 2048 --num-workers 0 --no-epoch-checkpoints
"""
NARROW = "--encoder-embed-dim 128 --encoder-ffn-embed-dim 512"
WIDE = "--encoder-embed-dim 256 --encoder-ffn-embed-dim 1024"
PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"
SMALL = f"{NARROW} {PRE_NORM}"
ADAM = "--optimizer adam --adam-betas (0.9,0.98) --clip-norm 1"
IVON = "--optimizer ivon"


def linear(updates: int) -> str:
    schedule = "--lr-scheduler polynomial_decay --warmup-updates 200"
    return f"{schedule} --total-num-update {updates} --max-update {updates}"


def inverse_sqrt(epochs: int, warm_up: int) -> str:
    return f"--lr-scheduler inverse_sqrt --warmup-updates {warm_up} --max-epoch {epochs}"


@dataclass(frozen=True)
class Setting:
    flags: str
    adam_trials: list[tuple[float, float]]  # each a rate and a weight decay
    corpus: str = "all"


# An epoch of the whole corpus has 279 batches, and one of 5,000 pairs has 50.
SETTINGS = {
    "4-epochs": Setting(f"{SMALL} --dropout 0.1 {linear(1116)}", [(0.005, 0.1), (0.008, 0.1)]),
    "16-epochs": Setting(f"{SMALL} --dropout 0.2 {linear(4464)}", [(0.005, 0.1)]),
    "5000-pairs": Setting(f"{SMALL} --dropout 0.3 {linear(1100)}", [(0.005, 0.3)], corpus="few"),
    "post-norm": Setting(f"{NARROW} --dropout 0.1 {inverse_sqrt(4, 200)}", [(0.003, 0.1)]),
    "update-freq": Setting(
        f"{SMALL} --dropout 0.1 --update-freq 4 {inverse_sqrt(4, 70)}", [(0.008, 0.1)]
    ),
    "wide": Setting(f"{WIDE} {PRE_NORM} --dropout 0.1 {linear(837)}", [(0.003, 0.1)]),
}
ROWS = [*SETTINGS, "ess-20", "ess-200", "fine-tuning"]


@dataclass(frozen=True)
class Run:
    """One model. Its files stay in `out`, so asking again does no work."""

    out: Path
    name: str
    setting: Setting
    optimizer: str

    @property
    def folder(self) -> Path:
        return self.out / self.name / re.sub(r"[^\w.]+", "-", self.optimizer).strip("-")

    def checkpoint(self) -> Path:
        log = self.folder / "train.log"
        if not log.exists():
            flags = f"{COMMON} {self.setting.flags} {self.optimizer}".split()
            log.write_text(self._fairseq("train", *flags, "--save-dir", self.folder), "utf-8")
        return self.folder / "checkpoint_last.pt"

    def outputs(self, subset: str) -> list[str]:
        """What stock fairseq finds with a beam of 5. For IVON, it decodes with the mean."""
        log = self.folder / f"{subset}.log"
        if not log.exists():
            flags = f"--gen-subset {subset} --remove-bpe sentencepiece --num-workers 0".split()
            log.write_text(self._fairseq("generate", "--path", self.checkpoint(), *flags), "utf-8")
        rows = [line.split("\t") for line in read_lines(log) if line.startswith("D-")]
        return [text for _, _, text in sorted(rows, key=lambda row: int(row[0][2:]))]

    def validation_bleu(self) -> float:
        references = list(read_lines(self.out / "raw" / "val.en"))
        return sacrebleu.corpus_bleu(self.outputs("valid"), [references]).score

    def _fairseq(self, command: str, *flags: object) -> str:
        data = self.out / self.setting.corpus / "bin"
        return run(sys.executable, "-m", f"fairseq_cli.{command}", data, *flags)


def prepare(multi30k: Path, out: Path) -> None:
    """Binarises the training set and its first 5,000 pairs, with both test sets as one."""
    raw = out / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    for language in ("de", "en"):
        train = list(read_lines(multi30k / f"train.{language}"))
        for name, size in CORPUS_SIZES.items():
            write_lines(raw / f"{name}.{language}", train[:size])
        write_lines(raw / f"val.{language}", read_lines(multi30k / f"val.{language}"))
        tests = [line for name in TEST_SETS for line in read_lines(multi30k / f"{name}.{language}")]
        write_lines(raw / f"test.{language}", tests)
    for name in CORPUS_SIZES:
        if not (out / name / "bin").exists():
            run(sys.executable, BINARIZE, raw, out / name, "--train", name, "--test", "test")


def best_adam(out: Path, name: str) -> Run:
    trials = [
        Run(out, name, SETTINGS[name], f"{ADAM} --lr {rate} --weight-decay {decay}")
        for rate, decay in SETTINGS[name].adam_trials
    ]
    return max(trials, key=Run.validation_bleu)


def contenders(out: Path, row: str) -> tuple[Run, Run]:
    """The run to judge, and its baseline."""
    if row in SETTINGS:
        return Run(out, row, SETTINGS[row], IVON), best_adam(out, row)
    if row == "fine-tuning":
        parent = best_adam(out, "4-epochs")
        flags = f"{SMALL} --dropout 0.1 {inverse_sqrt(1, 50)}"
        setting = Setting(f"{flags} --finetune-from-model {parent.checkpoint()}", [])
        return Run(out, row, setting, IVON), parent
    default = Run(out, "4-epochs", SETTINGS["4-epochs"], IVON)
    ratio = 200 * int(row.removeprefix("ess-"))
    return replace(default, optimizer=f"{IVON} --ess auto:{ratio}"), default


def table_row(out: Path, row: str) -> str:
    ours, baseline = contenders(out, row)
    references = list(read_lines(out / "raw" / "test.en"))
    cells = [row, f"`{baseline.optimizer.removeprefix(ADAM).strip()}`"]
    for metric in METRICS:
        score, gain = paired_gain(
            metric, [ours.outputs("test")], [baseline.outputs("test")], references
        )
        cells += [f"{score:.2f}", gain]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    args = parser.parse_args()
    prepare(args.multi30k, args.out)
    print("| Setting | Baseline | Its BLEU | IVON's gain | Its chrF | IVON's gain |")
    print("|---|---|--:|--:|--:|--:|")
    # The later rows share the runs of 4-epochs, so they must not start those at the same time.
    later = [row for row in args.only if row not in SETTINGS]
    first = [row for row in SETTINGS if row in args.only or (later and row == "4-epochs")]
    with ThreadPoolExecutor(args.jobs) as jobs:
        for rows in (first, later):
            for line in jobs.map(lambda row: table_row(args.out, row), rows):
                print(line, flush=True)


if __name__ == "__main__":
    main()
