"""Refuses flags that would fail later, perhaps after days of training, and estimates the disk.

Flags are tried on the code that will get them. fairseq builds the model without its weights, and
the commands that decode and rerank run on made-up sentences. None of this needs the corpus.
"""

import argparse
import io
import json
import logging
import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from corpora import Corpus
from plan import with_tokenizer
from run_files import given_checkpoints
from settings import Settings, flag_value
from steps import Step

from fairseq_wumbr.core.errors import WumbrError

DATA = Path("in/data/bin")


def check_commands(settings: Settings, corpus: Corpus, todo: Sequence[Step]) -> int:
    """Try the commands of these steps. Returns the number of the model's parameters, if known."""
    stages, parameters = {step.stage for step in todo}, 0
    with tempfile.TemporaryDirectory() as folder:
        check_wumbr(settings, corpus, stages, Path(folder))
        if stages & {"train", "extend", "decode"}:
            # In a process of its own, or run.sh would hold fairseq in memory for days.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                checked = process.submit(check_fairseq, settings, corpus, todo, Path(folder))
                if isinstance(checked.exception(), BrokenExecutor):
                    raise WumbrError("the check of the settings was killed; it needs more memory")
                parameters = checked.result()
    return parameters


def check_wumbr(settings: Settings, corpus: Corpus, stages: set[str], folder: Path) -> None:
    """Try `wumbr` on a made-up pool in `folder`, where a relative path fails as in a step."""

    def attempt(setting: str, *words: str, expected: str = "") -> None:
        command = [str(Path(sys.executable).with_name("wumbr")), *words]
        done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
        message = done.stderr.strip().rpartition("\n")[2].rpartition("error: ")[2]
        if done.returncode and not (expected and expected in message):
            raise WumbrError(f"{setting}: {message}")

    sentences = [f"This is sentence {number} of the check" for number in range(20)]
    features = flag_value(settings.decode_flags, "--mbr-features")
    with (folder / "pool.jsonl").open("w") as pool:
        for number, text in enumerate(sentences):
            hypotheses = [
                {"text": text + " too" * rank, "member": rank % 2, "score": -rank, "logprob": -rank}
                | ({"features": dict.fromkeys(features.split(","), -rank)} if features else {})
                for rank in range(1, 5)
            ]
            print(json.dumps({"id": number, "source": text, "hypotheses": hypotheses}), file=pool)
    (folder / "reference.txt").write_text("\n".join(sentences))

    # A neural model is loaded on the CPU. That also downloads what compute nodes could not.
    cpu = ("--device", "cpu", "--neural-precision", "float32")
    if "report" in stages:
        attempt("report_flags", "report", ".", *settings.report_flags, expected="no experiment")
    if "rerank" in stages:
        if corpus.tokenize != "13a":
            attempt("tokenize", "rerank", "pool.jsonl", "--tokenize", corpus.tokenize)
        words = "rerank", "pool.jsonl", *settings.rerank_flags, *cpu
        attempt("rerank_flags", *words)
        if settings.rerank_flags and "seq" in settings.aggregations:
            attempt("rerank_flags, in the rows of seq with blocks", *words, "--estimator", "blocks")
    if "tune" in stages and settings.tune_flags:
        files = "pool.jsonl", "--reference", "reference.txt", "--output", "rule.json"
        attempt("tune_flags", "tune", *files, *with_tokenizer(settings.tune_flags, corpus), *cpu)


def check_fairseq(settings: Settings, corpus: Corpus, todo: Sequence[Step], folder: Path) -> int:
    logging.disable(logging.WARNING)  # the steps will warn
    warnings.simplefilter("ignore")
    from fairseq import utils

    utils.import_user_module(argparse.Namespace(user_dir="fairseq_wumbr"))
    if settings.runs:
        _check_given_runs(settings, corpus)
    corpus = replace(corpus, files={name: path.resolve() for name, path in corpus.files.items()})
    os.chdir(folder)

    # One step for each optimizer, and for each way to search, stands for the others.
    trainings, parameters = {}, 0
    decodings: dict[bool, Step] = {}
    for step in todo:
        if step.command[0] == "train.py":
            trainings[flag_value(step.command, "--optimizer")] = step
        elif step.stage == "decode" and not {"--posterior-temperature", "valid"} & {*step.command}:
            decodings.setdefault("--sampling" in step.command, step)  # the toy model has no draws
    _write_toy_data(corpus, settings.subwords)
    for optimizer, step in trainings.items():
        with _blaming(f"model_flags, train_flags or {optimizer}_flags"):
            parameters = _check_training(step.command[1:])
    _write_toy_data(corpus, settings.members * settings.samples + 20)  # more words than any beam
    _write_toy_model("toy.pt")
    for step in decodings.values():
        sampling = " or sampling_flags" if "--sampling" in step.command else ""
        with _blaming(f"decode_flags{sampling}, in {step.name}"), redirect_stdout(io.StringIO()):
            _check_decoding(step.command[1:])
    return parameters


@contextmanager
def _blaming(settings: str) -> Iterator[None]:
    try:
        yield
    except WumbrError as error:
        raise WumbrError(f"{settings}: {error}") from None
    except Exception as error:  # fairseq objects with assertions, and with errors of every kind
        reason = str(error)[:500] or repr(error)
        raise WumbrError(f"{settings}: fairseq refuses them: {reason}") from None


def _parse(parser: Any, words: Sequence[str]) -> Any:
    from fairseq import options

    def refuse(message: str) -> NoReturn:
        raise WumbrError(message[:500])

    parser.error = refuse
    return options.parse_args_and_arch(parser, list(words))


def _check_training(words: Sequence[str]) -> int:
    import torch
    from fairseq import optim, options, tasks
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf
    from train import own_flags

    from fairseq_wumbr.plugin.training.modes import check_modes, uses_ivon
    from fairseq_wumbr.posterior.shadow_weights import drop_shadows

    args = _parse(options.get_training_parser(), own_flags().parse_known_args(words)[1])
    config = convert_namespace_to_omegaconf(args)
    if config.dataset.max_tokens is None and config.dataset.batch_size is None:
        raise WumbrError("the size of a batch is missing; add --max-tokens")
    task = tasks.setup_task(config.task)
    with torch.device("meta"):  # where weights take no memory
        model = task.build_model(config.model)
    task.build_criterion(config.criterion)
    if uses_ivon(config):
        check_modes(config)
    else:
        optimizer = optim.build_optimizer(config.optimizer, [torch.nn.Parameter(torch.zeros(1))])
        optim.lr_scheduler.build_lr_scheduler(config.lr_scheduler, optimizer)
    return sum(each.numel() for each in drop_shadows(dict(model.named_parameters())).values())


def _write_toy_data(corpus: Corpus, words: int) -> None:
    """One sentence in each set, and the user's dictionaries or else made-up ones."""
    DATA.mkdir(parents=True, exist_ok=True)
    for language in (corpus.source, corpus.target):
        for split in ("train", "test"):
            (DATA / f"{split}.{corpus.source}-{corpus.target}.{language}").write_text("1\n")
        dictionary = DATA / f"dict.{language}.txt"
        if corpus.binarised:
            shutil.copyfile(corpus.files[dictionary.name], dictionary)
        else:
            dictionary.write_text("".join(f"{word} 1\n" for word in range(words)))


def _write_toy_model(path: str) -> None:
    """A tiny model for the dictionaries in DATA, which ends its sentences early."""
    import torch
    from fairseq import options, tasks

    flags = "--arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16"
    flags += " --encoder-ffn-embed-dim 16 --decoder-normalize-before"
    args = _parse(options.get_training_parser(), [str(DATA), *flags.split()])
    task = tasks.setup_task(args)
    model = task.build_model(args)
    with torch.no_grad():
        model.decoder.layer_norm.bias.fill_(1)
        model.decoder.output_projection.weight[task.target_dictionary.eos()] = 1
    history = [{"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}]
    state = {"args": args, "model": model.state_dict(), "optimizer_history": history}
    torch.save({**state, "extra_state": {}}, path)


def _check_decoding(words: Sequence[str]) -> None:
    from fairseq import options
    from fairseq_cli import generate

    words = [word for word in words if word != "--fp16"]  # there may be no GPU here
    words += ["--path", "toy.pt", "--cpu", "--dataset-impl", "raw", "--num-workers", "0"]
    words += ["--num-shards", "1"]  # the toy data has one sentence
    generate.main(_parse(options.get_generation_parser(), words))


def _check_given_runs(settings: Settings, corpus: Corpus) -> None:
    """Runs that were trained elsewhere must fit the data, and have what each row needs."""
    from read_binarised import load_dictionary

    from fairseq_wumbr.plugin.generation.checkpoints import check_dictionaries
    from fairseq_wumbr.posterior.checkpoint import has_posterior, read_checkpoint, require_fairseq

    folder = corpus.files[f"dict.{corpus.source}.txt"].parent
    dictionaries = [load_dictionary(folder, each) for each in (corpus.source, corpus.target)]
    lacking = {"mixture": "there is only one run"} if len(settings.runs) == 1 else {}
    for setting in ("runs", "adam_runs"):
        for given in getattr(settings, setting):
            chosen, epochs = given_checkpoints(given, setting)
            with _blaming(setting):
                state = read_checkpoint(chosen)
                require_fairseq(state, chosen)
                check_dictionaries(str(chosen), str(folder), *dictionaries)
            if setting == "runs" and not has_posterior(state):
                lacking.setdefault("unimodal", f"{given} was not trained with IVON")
            if setting == "runs" and len(epochs) < 2:
                lacking.setdefault("average", f"{given} is no folder with several saved epochs")
                lacking.setdefault("snapshot", lacking["average"])

    reasons, advice = [], []
    for setting in ("posteriors", "extras"):
        wanted = getattr(settings, setting)
        if missing := [name for name in wanted if name in lacking]:
            reasons += [f"no {name}, since {lacking[name]}" for name in missing]
            advice += ["--set", f"{setting}={' '.join(n for n in wanted if n not in lacking)}"]
    if reasons:
        raise WumbrError(f"runs: there can be {'; and '.join(reasons)}. Add {shlex.join(advice)}")


def disk_needed(settings: Settings, corpus: Corpus, todo: Sequence[Step], parameters: int) -> float:
    """A generous estimate of the bytes that these steps will write."""
    weights, total = 4 * parameters, 0.0
    for step in todo:
        if step.stage == "prepare":
            total += 1e6 * corpus.megabytes
        elif step.stage in ("train", "extend"):
            # With the optimizer's state a checkpoint is three times its weights. A run has its
            # best, its last, and the one being written. Other epochs keep only their weights.
            others = settings.members + 2 * settings.average_epochs if step.unhashed else 0
            if "--keep-all" in step.command or step.name == "extend/cycles":
                others = settings.max_epoch
            total += (3 * 3 + min(others, settings.max_epoch)) * weights
        elif step.stage == "decode":
            total += corpus.test_sentences * step.bytes_per_sentence
    return total
