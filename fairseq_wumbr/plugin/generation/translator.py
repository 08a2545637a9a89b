"""Translates strings from Python, through the same task as `fairseq-interactive`."""

import argparse
import ast
import numbers
import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, NoReturn, overload

import torch
from fairseq import checkpoint_utils, options, tasks, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.decision import Translation
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.host_logging import leaving_logging_alone
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.plugin.dictionaries import task_dictionaries
from fairseq_wumbr.plugin.generation import model_folder, raw_text
from fairseq_wumbr.plugin.generation.build import DEFAULT_MAX_TOKENS
from fairseq_wumbr.plugin.generation.flags import DEFAULT_TASK
from fairseq_wumbr.plugin.generation.translator_call import BatchLimits, Call
from fairseq_wumbr.plugin.loading import forgetting_checkpoints

# These act on what a command prints or reads, and here the caller has that in hand.
COMMAND_ONLY = ("mbr_output", "mbr_nbest", "mbr_print_confidence", "constraints")
# The hypotheses of each search under plain MBR, as in the paper.
PLAIN_MBR_BEAM = 20

_building = threading.Lock()  # hydra, which composes fairseq's configuration, is global


class Translator:
    """Loads `checkpoints` once: a file, several, or a model's folder.

    `data` is the folder with their dictionaries. `subword_model` is a SentencePiece model or a file
    of BPE codes; `sentencepiece_model` is the former. The folder and the file are looked for if
    they are not given. Without an `aggregation` or a `beam`, the rule's hold. `flags` takes other
    options of `fairseq-interactive`, such as `["--mbr-utility", "chrf", "--cpu"]`.
    Threads may share a translator. Their calls run one after another.
    """

    def __init__(
        self,
        checkpoints: StrPath | Sequence[StrPath],
        data: StrPath | None = None,
        *,
        aggregation: Literal["seq", "tok", "hier"] | None = None,
        beam: int | None = None,
        sampling: bool = False,
        subword_model: StrPath | None = None,
        sentencepiece_model: StrPath | None = None,
        flags: Sequence[str] = (),
    ) -> None:
        words = _search_words(aggregation, beam, sampling)
        if sentencepiece_model is not None:
            if not os.path.isfile(sentencepiece_model):
                raise WumbrError(f"sentencepiece_model: there is no file {sentencepiece_model}")
            words += ["--bpe=sentencepiece", f"--sentencepiece-model={sentencepiece_model}"]
        words += map(str, flags)
        self._lock = threading.Lock()  # the search's buffers and the utility's caches are shared
        self._next_id = 0
        with _building, leaving_logging_alone(), forgetting_checkpoints():
            self._paths = model_folder.find_checkpoints(checkpoints)
            folder = model_folder.find_dictionaries(self._paths[0]) if data is None else Path(data)
            #: The model's files, found or named: checkpoints, dictionaries and subword model.
            #: Any local models and own functions that score the hypotheses follow them.
            self.files: list[StrPath] = [*self._paths, *folder.glob("dict*.txt")]
            args = _parse(self._paths, folder, words)
            languages = _set_languages(args, self._paths[0])
            self._cfg = convert_namespace_to_omegaconf(args)
            self._task = tasks.setup_task(self._cfg.task)
            self._build_encoders(args, languages, subword_model)
            self._load(self._cfg)
            self.files += self._task.scoring_files()

    def _build_encoders(
        self, args: argparse.Namespace, languages: tuple[str, str] | None, model: StrPath | None
    ) -> None:
        """Flags that say how the text is split are followed. Without any, the dictionary says."""
        task, tokenizer, bpe = self._task, self._cfg.tokenizer, self._cfg.bpe
        dictionaries = task_dictionaries(task)
        #: False for speech, and for sources that the caller has split into subwords.
        self._takes_raw_text = "source" in dictionaries and bool(args.bpe or not args.post_process)
        self._lower_case = False
        if args.bpe == "sentencepiece" and os.path.isfile(args.sentencepiece_model or ""):
            self.files.append(args.sentencepiece_model)
        with ExitStack() as files:
            if self._takes_raw_text and args.bpe is None:
                source, target = (dictionaries[side].symbols for side in ("source", "target"))
                folders = [Path(args.data), Path(self._paths[0]).parent]
                if model := model or raw_text.find_subword_model(source, target, folders):
                    bpe = raw_text.subword_settings(Path(model), source, files)
                    self.files.append(model)
                if args.tokenizer is None:
                    tokenizer = raw_text.moses_settings(source, languages)
                self._lower_case = raw_text.is_lower_cased(source)
            elif model is not None:
                raise WumbrError("a subword model cannot go with --bpe or --remove-bpe; drop one")
            try:
                self._tokenizer, self._bpe = task.build_tokenizer(tokenizer), task.build_bpe(bpe)
            except WumbrError:
                raise
            except Exception as error:  # each encoder objects in its own way
                detail = str(error).partition("\n")[0]
                raise WumbrError(
                    f"fairseq cannot build its --bpe or --tokenizer ({detail}); check their flags"
                ) from error

    def _load(self, cfg: Any) -> None:
        task = self._task
        models, _ = checkpoint_utils.load_model_ensemble(
            self._paths,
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

    @property
    def checkpoints(self) -> Sequence[CheckpointId]:
        """Their names and fingerprints, as in a pool file."""
        return list(self._task.decoder.checkpoints)

    @property
    def signature(self) -> str:
        """The settings, as in a pool file."""
        return str(self._task.decoder.signature)

    @overload
    def translate(
        self,
        sources: Sequence[str],
        *,
        seed: int | None = ...,
        return_errors: Literal[False] = ...,
        first_id: int | None = ...,
    ) -> list[Translation]: ...

    @overload
    def translate(
        self,
        sources: Sequence[str],
        *,
        seed: int | None = ...,
        return_errors: bool,
        first_id: int | None = ...,
    ) -> list[Translation | WumbrError]: ...

    def translate(
        self,
        sources: Sequence[str],
        *,
        seed: int | None = None,
        return_errors: bool = False,
        first_id: int | None = None,
    ) -> list[Any]:
        """One decision for each source, in order.

        With a `seed`, a source's samples depend only on that and its text. Without one they depend
        on its number: sources are numbered from `first_id`, or else on from call to call.
        A bad source raises a `WumbrError` that names its place. With `return_errors` that error
        takes the place in the result, and the other sources are translated.
        """
        if isinstance(sources, str | bytes) or not isinstance(sources, Iterable):
            raise WumbrError("translate takes a list of strings; write translate([source])")
        sources, seed = list(sources), self._checked_seed(seed)
        with self._lock:
            call = Call(self._task, self._limits, sources, self._encode, self._takes_raw_text)
            if call.errors and not return_errors:
                raise call.errors[min(call.errors)]
            if first_id is None and seed is None:
                first_id, self._next_id = self._next_id, self._next_id + len(sources)
            return call.translate(first_id or 0, seed, return_errors)

    def _checked_seed(self, seed: int | None) -> int | None:
        if seed is None:
            return None
        if not isinstance(seed, numbers.Integral):
            raise WumbrError(f"seed must be a whole number, not {seed!r}")
        if self._cfg.generation.retain_dropout:
            raise WumbrError("a seed does not fix the masks of --retain-dropout; drop one of them")
        return int(seed)

    def _encode(self, text: str) -> str:
        if self._takes_raw_text and self._cfg.bpe is None:
            # A SentencePiece model that keeps tabs would give pieces that fairseq splits apart.
            text = " ".join(text.split())
        if self._tokenizer is not None:
            text = self._tokenizer.encode(text)
        if self._lower_case:
            text = text.lower()
        return text if self._bpe is None else self._bpe.encode(text)


def _search_words(aggregation: str | None, beam: int | None, sampling: bool) -> list[str]:
    words = [] if aggregation is None else ["--mbr-aggregation", aggregation]
    if sampling:
        words.append("--sampling")
        if beam is not None:
            words += ["--nbest", str(beam)]
    return words if beam is None else [*words, "--beam", str(beam)]


def _parse(paths: Sequence[str], data: Path, words: list[str]) -> argparse.Namespace:
    """As the flags of `fairseq-interactive`."""

    def refuse(message: str) -> NoReturn:
        raise WumbrError(message)

    typed = {word.partition("=")[0] for word in words}
    added = [str(data), "--path", os.pathsep.join(paths)]
    if "--mbr-rule" not in typed:
        added += ["--mbr-aggregation", "seq"]
        if "--sampling" in typed and "--beam" not in typed:
            added += ["--beam", str(PLAIN_MBR_BEAM), "--nbest", str(PLAIN_MBR_BEAM)]
    parser = options.get_interactive_generation_parser()
    parser.error = refuse  # argparse would end the program
    try:
        args: argparse.Namespace = options.parse_args_and_arch(parser, [*added, *words])
    except FileNotFoundError as error:
        raise WumbrError(f"there is no --user-dir {error}; check the path") from None
    for name in COMMAND_ONLY:
        if getattr(args, name):
            raise WumbrError(f"{spelled(name)} works only in fairseq's commands; drop it")
    if args.mbr_chosen_rule is None and "--beam" not in typed:
        args.beam = PLAIN_MBR_BEAM
    return args


def _set_languages(args: argparse.Namespace, checkpoint: str) -> model_folder.Languages | None:
    """Completes the two flags. Returns the languages, unless nothing tells which is which."""
    given = getattr(args, "source_lang", None), getattr(args, "target_lang", None)
    if given[0] and given[1]:
        return given[0], given[1]
    data = Path(args.data)
    if args.mbr_task != DEFAULT_TASK or not model_folder.languages_in(data):
        return None  # the task says what it lacks
    languages = model_folder.find_languages(checkpoint, data)
    pair = languages or model_folder.shared_dictionary(data)
    if pair is None or any(flag not in (None, own) for flag, own in zip(given, pair, strict=True)):
        raise WumbrError(
            f"it is not clear which dictionary in {data} is the source's; give both --source-lang "
            "and --target-lang"
        )
    args.source_lang, args.target_lang = pair
    return languages
