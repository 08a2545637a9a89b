"""Translates strings from Python, through the same task as `fairseq-interactive`."""

import argparse
import ast
import numbers
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NoReturn, overload

import torch
from fairseq import checkpoint_utils, options, tasks, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.host_logging import leaving_logging_alone
from fairseq_wumbr.generation.translation import Translation
from fairseq_wumbr.plugin.generation.build import DEFAULT_MAX_TOKENS
from fairseq_wumbr.plugin.generation.translator_call import BatchLimits, Call
from fairseq_wumbr.plugin.read_once import forgetting_checkpoints

# These act on what a command prints or reads, and here the caller has that in hand.
COMMAND_ONLY = ("mbr_output", "mbr_nbest", "mbr_print_confidence", "constraints")

_building = threading.Lock()  # hydra, which composes fairseq's configuration, is global


class Translator:
    """Loads `checkpoints` once. `data` is the folder with their dictionaries.

    `sentencepiece_model` splits the sources and joins the translations. `flags` takes other
    options of `fairseq-interactive`, such as `["--mbr-utility", "chrf", "--cpu"]`.
    Threads may share a translator. Their calls run one after another.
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
        self._lock = threading.Lock()  # the search's buffers and the utility's caches are shared
        self._next_id = 0
        with _building, leaving_logging_alone(), forgetting_checkpoints():
            self._cfg = convert_namespace_to_omegaconf(_parse([*words, *map(str, flags)]))
            self._load(self._cfg)

    def _load(self, cfg: Any) -> None:
        self._task = task = tasks.setup_task(cfg.task)
        models, _ = checkpoint_utils.load_model_ensemble(
            utils.split_paths(cfg.common_eval.path),
            ast.literal_eval(cfg.common_eval.model_overrides),
            task,
            suffix=cfg.checkpoint.checkpoint_suffix,
        )
        device = "cuda" if torch.cuda.is_available() and not cfg.common.cpu else "cpu"
        for model in models:
            model.to(device, torch.float16 if cfg.common.fp16 else torch.float32)
            model.prepare_for_inference_(cfg)
        positions = utils.resolve_max_positions(
            task.max_positions(), *(model.max_positions() for model in models)
        )
        tokens = cfg.dataset.max_tokens or DEFAULT_MAX_TOKENS
        self._limits = BatchLimits(positions, tokens, cfg.dataset.batch_size)
        task.build_generator(models, cfg.generation)
        self._encoders = [task.build_tokenizer(cfg.tokenizer), task.build_bpe(cfg.bpe)]

    @property
    def signature(self) -> str:
        """The settings, as in a pool file."""
        return str(self._task.decoder.signature)

    @overload
    def translate(
        self, sources: Sequence[str], *, seed: int | None = ..., return_errors: Literal[False] = ...
    ) -> list[Translation]: ...

    @overload
    def translate(
        self, sources: Sequence[str], *, seed: int | None = ..., return_errors: bool
    ) -> list[Translation | WumbrError]: ...

    def translate(
        self, sources: Sequence[str], *, seed: int | None = None, return_errors: bool = False
    ) -> list[Any]:
        """One decision for each source, in order.

        With a `seed`, a source's samples depend only on that and its text. Without one they depend
        on its number, and sources are numbered on from call to call.
        A bad source raises a `WumbrError` that names its place. With `return_errors` that error
        takes the place in the result, and the other sources are translated.
        """
        if isinstance(sources, str | bytes) or not isinstance(sources, Iterable):
            raise WumbrError("translate takes a list of strings; write translate([source])")
        sources, seed = list(sources), self._checked_seed(seed)
        with self._lock:
            call = Call(self._task, self._limits, sources, self._encode)
            if call.errors and not return_errors:
                raise call.errors[min(call.errors)]
            if seed is None:
                first_id, self._next_id = self._next_id, self._next_id + len(sources)
                return call.translate(first_id, None, return_errors)
            return call.translate(0, seed, return_errors)

    def _checked_seed(self, seed: int | None) -> int | None:
        if seed is None:
            return None
        if not isinstance(seed, numbers.Integral):
            raise WumbrError(f"seed must be a whole number, not {seed!r}")
        if self._cfg.generation.retain_dropout:
            raise WumbrError("a seed does not fix the masks of --retain-dropout; drop one of them")
        return int(seed)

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
