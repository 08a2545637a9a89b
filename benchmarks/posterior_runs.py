"""Training to convergence for benchmarks/posterior.py, in this process and resumable at any epoch.

A run trains in rounds of a few epochs. After each, its last checkpoint and the average of its last
few are scored on `val`, and the better one is kept. Adam and IVON are treated alike.
"""

import json
import logging
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import fairseq_cli.train
import sacrebleu
import torch
from fairseq import checkpoint_utils, options
from fairseq.data import Dictionary, indexed_dataset
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from posterior_speed import speed_up_training
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq_wumbr import Translator
from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.plugin.training.writing import AtomicPathManager
from fairseq_wumbr.posterior.checkpoint import read_checkpoint

PATIENCE = 2  # rounds without a gain of MIN_GAIN in BLEU
MIN_GAIN = 0.1
MAX_INITIAL_SHARE = 0.5  # of --hess-init in the Hessian


@dataclass(frozen=True)
class Text:
    sources: Sequence[str]
    references: Sequence[str]


@dataclass(frozen=True)
class Corpus:
    """A training set, and how runs on it are built, checked and stopped."""

    name: str
    folder: Path  # holds bin/, spm.model and the runs
    valid: Text
    model_flags: str
    round_epochs: int
    max_epochs: int

    def translator(self, checkpoints: Sequence[Path], beam: int, flags: str) -> Translator:
        return Translator(
            checkpoints,
            self.folder / "bin",
            aggregation="tok",
            beam=beam,
            sentencepiece_model=self.folder / "spm.model",
            flags=f"--posterior-samples 0 --max-len-a 2 --max-len-b 10 --cpu {flags}".split(),
        )

    def beam(self, paths: Sequence[Path], sources: Sequence[str], flags: str = "") -> list[str]:
        translator = self.translator(paths, 5, f"--mbr-utility none {flags}")
        return [translation.output for translation in translator.translate(sources)]

    def valid_bleu(self, checkpoints: Sequence[Path]) -> float:
        outputs = self.beam(checkpoints, self.valid.sources)
        return sacrebleu.corpus_bleu(outputs, [self.valid.references]).score


@dataclass(frozen=True)
class Round:
    epoch: int
    updates: int
    hess_init_share: float  # 0 for Adam
    last_bleu: float
    averaged_bleu: float
    cpu_seconds: float  # of this round, since the script was last started

    @property
    def bleu(self) -> float:
        return max(self.last_bleu, self.averaged_bleu)


@dataclass(frozen=True)
class Outcome:
    """`best` is None if no round counts. `stop` is converged, limit or diverged."""

    best: Round | None
    checkpoint: Path
    rounds: Sequence[Round]
    stop: str

    @property
    def bleu(self) -> float:
        return self.best.bleu if self.best else -math.inf


@dataclass(frozen=True)
class Run:
    corpus: Corpus
    name: str
    flags: str
    seed: int = 1

    @property
    def folder(self) -> Path:
        return self.corpus.folder / f"{self.name}.seed{self.seed}"

    def converge(self) -> Outcome:
        """The best round in which IVON has learned most of its Hessian."""
        return self._train(self.corpus.max_epochs, PATIENCE, MAX_INITIAL_SHARE)

    def train_for(self, epochs: int) -> Outcome:
        """The best round of so many epochs, whatever its Hessian."""
        return self._train(epochs, math.inf, math.inf)

    def _train(self, epochs: int, patience: float, max_share: float) -> Outcome:
        step = self.corpus.round_epochs
        rounds, best, waited, stop = [], None, 0, "limit"
        for epoch in [*range(step, epochs, step), epochs]:
            if (latest := self._round(epoch)) is None:
                stop = "diverged"
                break
            rounds.append(latest)
            if latest.hess_init_share >= max_share:
                continue
            waited = 0 if best is None or latest.bleu > best.bleu + MIN_GAIN else waited + 1
            if best is None or latest.bleu > best.bleu:
                best = latest
            if waited >= patience:
                stop = "converged"
                break
        return Outcome(best, self.folder / f"round{best.epoch if best else 0}.pt", rounds, stop)

    def _round(self, epoch: int) -> Round | None:
        """None if training diverged."""
        self._claim_folder()
        record = self.folder / f"round{epoch}.json"
        if not record.exists():
            started = time.process_time()
            latest = self._score(epoch, started) if self._fairseq_train(epoch) else None
            print(f"{self.corpus.name} {self.folder.name}: {latest or 'diverged'}", flush=True)
            write_json(record, latest and asdict(latest))
            for path in self.folder.glob("checkpoint[0-9]*.pt"):
                path.unlink()
        fields = json.loads(record.read_text())
        return fields and Round(**fields)

    def _claim_folder(self) -> None:
        self.folder.mkdir(exist_ok=True)
        record, flags = self.folder / "flags.json", f"{self.corpus.model_flags} {self.flags}"
        if not record.exists():
            write_json(record, flags.split())
        if json.loads(record.read_text()) != flags.split():
            raise SystemExit(f"error: {self.folder} is a run with other flags; remove it")

    def _fairseq_train(self, epochs: int) -> bool:
        flags = f"{self.corpus.model_flags} {self.flags} --seed {self.seed} --max-epoch {epochs}"
        flags += " --cpu --num-workers 0 --disable-validation --log-format simple"
        words = [str(self.corpus.folder / "bin"), "--save-dir", str(self.folder), *flags.split()]
        args = options.parse_args_and_arch(options.get_training_parser(), words)
        log = logging.FileHandler(self.folder / "train.log")
        logging.getLogger().handlers = [log]
        torch.set_float32_matmul_precision("medium")  # bfloat16 products, where the CPU has them
        try:
            # On short sentences, plain attention is faster than torch's fused kernel.
            with sdpa_kernel(SDPBackend.MATH):
                fairseq_cli.train.main(convert_namespace_to_omegaconf(args))
        except (FloatingPointError, SystemExit) as error:
            if isinstance(error, SystemExit) and "training diverged" not in str(error):
                raise
            return False
        finally:
            torch.set_float32_matmul_precision("highest")
            logging.getLogger().handlers = []
            log.close()
        return True

    def _score(self, epoch: int, started: float) -> Round:
        recent = range(epoch // 2 + 1, epoch + 1)
        paths = [path for e in recent if (path := self.folder / f"checkpoint{e}.pt").exists()]
        states = [read_checkpoint(path) for path in paths]
        last, averaged = states[-1], self.folder / "averaged.pt"
        mean = {name: sum(s["model"][name] for s in states) / len(states) for name in last["model"]}
        torch.save(last | {"model": mean}, averaged)
        last_bleu = averaged_bleu = self.corpus.valid_bleu([paths[-1]])
        if len(paths) > 1:
            averaged_bleu = self.corpus.valid_bleu([averaged])
        better = averaged if averaged_bleu > last_bleu else paths[-1]
        shutil.copyfile(better, self.folder / f"round{epoch}.pt")
        averaged.unlink()
        return Round(
            epoch=epoch,
            updates=last["optimizer_history"][-1]["num_updates"],
            hess_init_share=last["last_optimizer_state"].get("initial_share", 0.0),
            last_bleu=last_bleu,
            averaged_bleu=averaged_bleu,
            cpu_seconds=round(time.process_time() - started, 1),
        )


def write_json(path: Path, value: object) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(value))


def binarize(prepared: Path, folder: Path, pairs: int | None, valid_pairs: int | None) -> None:
    """The first pairs of the prepared text, with the whole training set's dictionaries.

    Each language has its own, which halves the output layer and so saves a fifth of the time.
    """
    if (folder / "bin").exists():
        return
    partial = folder / "bin.partial"
    partial.mkdir(parents=True, exist_ok=True)
    shutil.copy(prepared / "spm.model", folder)
    for language in ("de", "en"):
        symbols = Dictionary()
        for line in read_lines(prepared / f"train.{language}"):
            for piece in line.split():
                symbols.add_symbol(piece)
        symbols.finalize()
        symbols.save(str(partial / f"dict.{language}.txt"))
        for split, stem, size in [("train", "train", pairs), ("valid", "val", valid_pairs)]:
            name = f"{split}.de-en.{language}"
            builder = indexed_dataset.make_builder(str(partial / f"{name}.bin"), "mmap")
            for line in list(read_lines(prepared / f"{stem}.{language}"))[:size]:
                builder.add_item(symbols.encode_line(line, add_if_not_exist=False))
            builder.finalize(str(partial / f"{name}.idx"))
    partial.rename(folder / "bin")


def set_up_process() -> None:
    torch.set_num_threads(1)
    logging.getLogger().handlers = []
    logging.captureWarnings(True)  # into each run's train.log
    speed_up_training()
    # So that a kill cannot leave half of an Adam run's checkpoint either.
    checkpoint_utils.PathManager = AtomicPathManager
