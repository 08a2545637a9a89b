"""The part of rehearse.py that needs fairseq: its commands' flags, and runs trained elsewhere."""

import argparse
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from binarised import load_dictionary
from check import blaming
from corpora import Corpus
from fairseq import optim, options, tasks, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.optim.lr_scheduler import build_lr_scheduler
from run_files import given_checkpoints
from settings import ExperimentConfig
from tasks import Task

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.checkpoint import has_posterior, read_checkpoint, require_fairseq

DATA = Path("in/data/bin")
SAMPLING_ONLY = ("--sampling-epsilon", "--sampling-topk", "--sampling-topp")

# As --user-dir would. The plugin's modules can be imported only after this.
utils.import_user_module(argparse.Namespace(user_dir="fairseq_wumbr"))


def check_commands(corpus: Corpus, todo: Sequence[Task]) -> None:
    """In an empty current folder."""
    DATA.mkdir(parents=True)
    for language in (corpus.source, corpus.target):
        name = f"dict.{language}.txt"
        if corpus.binarised:
            load_dictionary(corpus.files[name].parent, language)
            shutil.copyfile(corpus.files[name], DATA / name)
        else:
            (DATA / name).write_text("word 1\n")
    (DATA / f"train.{corpus.source}-{corpus.target}.{corpus.source}.idx").touch()

    # One task for each optimizer, and for each way to search, stands for the others.
    trainings = {_value(t, "--optimizer"): t for t in todo if t.command[0] == "train.py"}
    for optimizer, task in trainings.items():
        with _explaining(f"model_flags, train_flags or {optimizer}_flags"):
            _check_training(task.command[1:])
    decodings = {
        ("--sampling" in task.command, _value(task, "--beam"), _value(task, "--mbr-utility")): task
        for task in todo
        if task.stage == "decode"
    }
    for (sampling, _, utility), task in decodings.items():
        given = {word.partition("=")[0] for word in task.command}
        if not sampling and utility == "none" and "--mbr-reference-samples" not in given:
            for flag in given.intersection(SAMPLING_ONLY):
                raise WumbrError(
                    f"decode_flags: {flag} cannot apply to the beam search of {task.name}; "
                    "move it to the setting sampling_flags"
                )
        with _explaining(f"decode_flags{' or sampling_flags' if sampling else ''}, in {task.name}"):
            _check_decoding(task.command[1:])


def check_runs(settings: ExperimentConfig, corpus: Corpus) -> None:
    from fairseq_wumbr.plugin.generation.checkpoints import check_dictionaries

    folder = corpus.files[f"dict.{corpus.source}.txt"].parent
    dictionaries = [load_dictionary(folder, each) for each in (corpus.source, corpus.target)]
    lacking: dict[str, str] = {}  # what cannot be had, and why
    if len(settings.runs) == 1:
        lacking["mixture"] = "there is only one run"
    for setting in ("runs", "adam_runs"):
        for given in getattr(settings, setting):
            chosen, epochs = given_checkpoints(given, setting)
            with blaming(setting):
                state = read_checkpoint(chosen)
                require_fairseq(state, chosen)
                check_dictionaries(str(chosen), str(folder), *dictionaries)
            if setting == "adam_runs":
                continue
            if not has_posterior(state):
                lacking.setdefault("unimodal", f"{given} was not trained with IVON")
            if len(epochs) < 2:
                lacking.setdefault("average", f"{given} is no folder with several saved epochs")
            if sum(epoch >= settings.first_snapshot_epoch for epoch in epochs) < settings.members:
                lacking.setdefault(
                    "snapshot",
                    f"{given} has under {settings.members} epochs from first_snapshot_epoch on",
                )

    reasons, advice = [], []
    for setting in ("posteriors", "extras"):
        wanted = getattr(settings, setting)
        if missing := [name for name in wanted if name in lacking]:
            reasons += [f"no {name}, since {lacking[name]}" for name in missing]
            kept = " ".join(name for name in wanted if name not in lacking)
            advice += ["--set", f"{setting}={kept}"]
    if reasons:
        raise WumbrError(f"runs: there can be {'; and '.join(reasons)}. Add {shlex.join(advice)}")


def _value(task: Task, flag: str) -> str:
    return task.command[task.command.index(flag) + 1]


@contextmanager
def _explaining(settings: str) -> Iterator[None]:
    """fairseq objects to flags with assertions, and with errors of every kind."""
    with blaming(settings):
        try:
            yield
        except WumbrError:
            raise
        except Exception as error:
            raise WumbrError(f"fairseq refuses them: {str(error)[:500] or repr(error)}") from None


def _parse(parser: Any, words: Sequence[str]) -> Any:
    def refuse(message: str) -> NoReturn:
        raise WumbrError(message[:500])

    parser.error = refuse
    return options.parse_args_and_arch(parser, list(words))


def _check_training(words: Sequence[str]) -> None:
    from fairseq_wumbr.plugin.training.modes import check_modes, uses_ivon

    words = words[: words.index("--as-long-as")] if "--as-long-as" in words else words
    config = convert_namespace_to_omegaconf(_parse(options.get_training_parser(), words))
    if config.dataset.max_tokens is None and config.dataset.batch_size is None:
        raise WumbrError("the size of a batch is missing; add --max-tokens")
    task = tasks.setup_task(config.task)
    with torch.device("meta"):  # which takes no memory
        task.build_model(config.model)
    task.build_criterion(config.criterion)
    if uses_ivon(config):
        check_modes(config)
    else:
        optimizer = optim.build_optimizer(config.optimizer, [torch.nn.Parameter(torch.zeros(1))])
        build_lr_scheduler(config.lr_scheduler, optimizer)


def _check_decoding(words: Sequence[str]) -> None:
    from fairseq_wumbr.plugin.generation.flags import read_settings
    from fairseq_wumbr.plugin.generation.search_flags import check_search_flags
    from fairseq_wumbr.plugin.generation.text import Detokenizer

    args = _parse(options.get_generation_parser(), words)
    generation = {"prefix_allowed_tokens_fn": None, **vars(args)}
    check_search_flags(generation, args)
    settings = read_settings(args, member_weights=None)
    if args.mbr_reference_samples and not settings.reads_references:
        raise WumbrError("drop --mbr-reference-samples; only the tuned rule has references")
    if args.min_len > args.max_len_b and not args.max_len_a:
        raise WumbrError("--min-len is above --max-len-b; change one of them")
    Detokenizer({}, args.post_process)
