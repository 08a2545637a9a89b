"""Translates strings from Python, through the same task as `fairseq-interactive`."""

import argparse
import ast
import os
from collections.abc import Sequence
from typing import Literal, NoReturn

import torch
from fairseq import checkpoint_utils, options, tasks, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.decision import Decision
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.plugin.generation.task import DEFAULT_MAX_TOKENS

# These act on what a command prints or reads, and here the caller has that in hand.
COMMAND_ONLY = ("mbr_output", "mbr_abstain", "mbr_nbest", "mbr_print_confidence", "constraints")


class Translator:
    """Loads `checkpoints` once. `data` is the folder with their dictionaries.

    `sentencepiece_model` splits the sources and joins the translations. `flags` takes other
    options of `fairseq-interactive`, such as `["--mbr-utility", "chrf", "--cpu"]`.
    """

    def __init__(
        self,
        checkpoints: StrPath | Sequence[StrPath],
        data: StrPath,
        *,
        aggregation: Literal["seq", "tok", "hier"] = "seq",
        beam: int = 20,
        sampling: bool = False,
        sentencepiece_model: StrPath | None = None,
        flags: Sequence[str] = (),
    ) -> None:
        paths: Sequence[StrPath] = (
            [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints
        )
        words = [os.fspath(data), "--path", os.pathsep.join(map(str, paths))]
        words += ["--mbr-aggregation", aggregation, "--beam", str(beam)]
        if sampling:
            words += ["--sampling", "--nbest", str(beam)]
        if sentencepiece_model is not None:
            if not os.path.isfile(sentencepiece_model):
                raise WumbrError(f"sentencepiece_model: there is no file {sentencepiece_model}")
            words += [
                "--bpe=sentencepiece",
                "--sentencepiece-model",
                os.fspath(sentencepiece_model),
            ]
        self._cfg = cfg = convert_namespace_to_omegaconf(_parse([*words, *flags]))

        self._task = task = tasks.setup_task(cfg.task)
        models, _ = checkpoint_utils.load_model_ensemble(
            utils.split_paths(cfg.common_eval.path),
            ast.literal_eval(cfg.common_eval.model_overrides),
            task,
            suffix=cfg.checkpoint.checkpoint_suffix,
        )
        self._device = "cuda" if torch.cuda.is_available() and not cfg.common.cpu else "cpu"
        for model in models:
            model.to(self._device, torch.float16 if cfg.common.fp16 else torch.float32)
            model.prepare_for_inference_(cfg)
        self._positions = utils.resolve_max_positions(
            task.max_positions(), *(model.max_positions() for model in models)
        )
        self._generator = task.build_generator(models, cfg.generation)
        self._encoders = [task.build_tokenizer(cfg.tokenizer), task.build_bpe(cfg.bpe)]

    @property
    def signature(self) -> str:
        """The settings, as in a pool file."""
        return str(self._task.signature)

    def translate(self, sources: Sequence[str]) -> list[Decision]:
        """One decision for each source, in order. Sources are numbered on from call to call."""
        if isinstance(sources, str):
            raise WumbrError("translate takes a list of strings; write translate([source])")
        if not sources:
            return []
        task = self._task
        tokens, lengths = task.get_interactive_tokens_and_lengths(sources, self._encode)
        batches = task.get_batch_iterator(
            task.build_dataset_for_inference(tokens, lengths),
            max_tokens=self._cfg.dataset.max_tokens or DEFAULT_MAX_TOKENS,
            max_sentences=self._cfg.dataset.batch_size,
            max_positions=self._positions,
        )
        decisions = []
        for sample in batches.next_epoch_itr(shuffle=False):
            sample = utils.apply_to_sample(lambda tensor: tensor.to(self._device), sample)
            decisions += [each.decision for each in task.translate(self._generator, sample)]
        return sorted(decisions, key=lambda decision: decision.pool.id)

    def _encode(self, text: str) -> str:
        for encoder in filter(None, self._encoders):
            text = encoder.encode(text)
        return text


def _parse(words: list[str]) -> argparse.Namespace:
    def refuse(message: str) -> NoReturn:
        raise WumbrError(message)

    parser = options.get_interactive_generation_parser()
    parser.error = refuse  # argparse would end the program
    args: argparse.Namespace = options.parse_args_and_arch(parser, words)
    for name in COMMAND_ONLY:
        if getattr(args, name):
            raise WumbrError(f"{spelled(name)} works only in fairseq's commands; drop it")
    return args
