"""`Translator`: translates strings from Python, with the same task as `fairseq-interactive`."""

import argparse
import ast
import copy
import hashlib
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, overload

import numpy as np
import torch
from fairseq import checkpoint_utils, options, tasks, utils
from fairseq.dataclass.configs import GenerationConfig
from omegaconf import OmegaConf

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.decision import Translation
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.host_logging import leaving_logging_alone
from fairseq_wumbr.core.pool import MAX_TEXT_CHARACTERS, CheckpointId
from fairseq_wumbr.plugin.dictionaries import task_dictionaries
from fairseq_wumbr.plugin.generation import batches, model_folder, raw_text
from fairseq_wumbr.plugin.generation.build import DEFAULT_MAX_TOKENS
from fairseq_wumbr.plugin.generation.flags import DEFAULT_TASK, unavailable_in
from fairseq_wumbr.plugin.generation.imported_task import imported_model_of
from fairseq_wumbr.plugin.generation.task import TaskWrapper
from fairseq_wumbr.plugin.generation.task_interface import Outcome, Step
from fairseq_wumbr.plugin.loading import forgetting_checkpoints
from fairseq_wumbr.published.imported_model import SETTINGS_FILE, ImportedModel

# The number of hypotheses of each search under plain MBR, as in the paper.
PLAIN_MBR_BEAM = 20

_building = threading.Lock()  # hydra, which composes some tasks' settings, is global


class Translator:
    """Loads `checkpoints` once, and then translates. They are a file, several, or a model's folder.

    `data` is the folder with their dictionaries, and `subword_model` is a SentencePiece model or a
    file of BPE codes. Both are looked for if they are not given. `sentencepiece_model` is short for
    the flags `--bpe sentencepiece --sentencepiece-model FILE`. The decision rule sets `aggregation`
    and `beam` unless they are given. `flags` takes other options of `fairseq-interactive`, such as
    `["--mbr-utility", "chrf", "--cpu"]`.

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
            #: After them come any local models and user's functions that score the hypotheses.
            self.files: list[StrPath] = [*self._paths, *folder.glob("dict*.txt")]
            self._args = args = _parse(self._paths, folder, words)
            imported = imported_model_of(args)
            languages = None if imported else _set_languages(args, self._paths[0])
            # fairseq's commands would now let hydra compose all the settings, which takes a second.
            self._task = tasks.setup_task(copy.copy(args))
            if imported:
                self._use_own_tokenizer(imported, subword_model)
            else:
                self._build_encoders(args, languages, subword_model)
            self._load(args)
            self.files += self._task.setup.scoring_files()

    def _use_own_tokenizer(self, imported: ImportedModel, model: StrPath | None) -> None:
        if model is not None:
            raise WumbrError(
                f"{imported.settings.name} has its own tokenizer; drop --subword-model"
            )
        self._takes_raw_text, self._lower_case = True, False
        self._tokenizer, self._bpe = None, self._task.build_bpe(None)
        self.files += [imported.tokenizer_file, imported.folder / SETTINGS_FILE]

    def _build_encoders(
        self, args: argparse.Namespace, languages: tuple[str, str] | None, model: StrPath | None
    ) -> None:
        """Build the tokenizer and the subword model: from their flags, or else the dictionary."""
        task = self._task
        tokenizer: argparse.Namespace | None = args
        bpe = args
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
                    # NLLB-200 lists its pieces in the order of their merges, all with a count of 1.
                    is_by_frequency = max(dictionaries["source"].count) > 1
                    tokenizer = raw_text.moses_settings(source, languages, is_by_frequency)
                self._lower_case = raw_text.is_lower_cased(source)
            elif model is not None:
                raise WumbrError("a subword model cannot go with --bpe or --remove-bpe; drop one")
            try:
                self._tokenizer, self._bpe = task.build_tokenizer(tokenizer), task.build_bpe(bpe)
            except WumbrError:
                raise
            except Exception as error:  # each encoder raises exceptions of its own
                detail = str(error).partition("\n")[0]
                raise WumbrError(
                    f"fairseq cannot build its --bpe or --tokenizer ({detail}); check their flags"
                ) from error

    def _load(self, args: argparse.Namespace) -> None:
        task = self._task
        names = (each.name for each in fields(GenerationConfig))
        generation = OmegaConf.create({name: getattr(args, name, None) for name in names})
        models, _ = checkpoint_utils.load_model_ensemble(
            self._paths,
            ast.literal_eval(args.model_overrides),
            task,
            suffix=args.checkpoint_suffix,
        )
        device = "cuda" if torch.cuda.is_available() and not args.cpu else "cpu"
        for model in models:
            model.to(device, torch.float16 if args.fp16 else torch.float32)
            model.prepare_for_inference_(argparse.Namespace(generation=generation))
        positions = utils.resolve_max_positions(
            task.max_positions(), *(model.max_positions() for model in models)
        )
        tokens = args.max_tokens or DEFAULT_MAX_TOKENS
        self._loaded = _Loaded(task, models, positions, tokens, args.batch_size)
        task.build_generator(models, generation)

    @property
    def checkpoints(self) -> Sequence[CheckpointId]:
        """The checkpoints' names and fingerprints, as in a pool file."""
        return list(self._task.setup.checkpoints)

    @property
    def model_size(self) -> int:
        """The number of weights in the first checkpoint's model."""
        return sum(each.numel() for each in self._loaded.models[0].parameters())

    @property
    def signature(self) -> str:
        """The settings, as in a pool file."""
        return str(self._task.generator.signature)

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
            call = _Call(self._loaded, sources, self._encode, self._takes_raw_text)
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
        if self._args.retain_dropout:
            raise WumbrError("a seed does not fix the masks of --retain-dropout; drop one of them")
        return int(seed)

    def _encode(self, text: str) -> str:
        if self._takes_raw_text and self._args.bpe is None:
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
    """Parse `words` as the flags of `fairseq-interactive`."""

    def refuse(message: str) -> NoReturn:
        raise WumbrError(message)

    typed = {word.partition("=")[0] for word in words}
    added = [str(data), "--path", os.pathsep.join(paths)]
    if "--mbr-rule" not in typed:
        added += ["--mbr-aggregation", "seq"]
        if "--sampling" in typed and "--beam" not in typed:
            added += ["--beam", str(PLAIN_MBR_BEAM), "--nbest", str(PLAIN_MBR_BEAM)]
    if "--task" not in typed:
        stored = model_folder.multilingual_flags(paths[0])
        added += [word for word in stored if word.partition("=")[0] not in typed]
    parser = options.get_interactive_generation_parser()
    parser.error = refuse  # argparse would end the program
    try:
        args: argparse.Namespace = options.parse_args_and_arch(parser, [*added, *words])
    except FileNotFoundError as error:
        raise WumbrError(f"there is no --user-dir {error}; check the path") from None
    for name in (*unavailable_in("translator"), "constraints"):
        if getattr(args, name):
            raise WumbrError(f"{spelled(name)} works only in fairseq's commands; drop it")
    if args.mbr_chosen_rule is None and "--beam" not in typed:
        args.beam = PLAIN_MBR_BEAM
    return args


def _set_languages(args: argparse.Namespace, checkpoint: str) -> model_folder.Languages | None:
    """Fill in --source-lang and --target-lang. Returns them, or None if the direction is open."""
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


class SourceError(WumbrError):
    """One source cannot be translated. `why` completes a sentence that starts with its name."""

    def __init__(self, place: int, why: str) -> None:
        super().__init__(place, why)
        self.why = why

    def __str__(self) -> str:
        return f"sources[{self.args[0]}] {self.why}"


@dataclass(frozen=True)
class _Loaded:
    """A translator's task and models, with the limits on what they can be given."""

    task: TaskWrapper
    models: list[Any]
    #: fairseq's limit on the length of one sentence.
    max_positions: Any
    #: The limits on a batch.
    max_tokens: int
    max_sentences: int | None


class _Call:
    """One call of `Translator.translate`: from sources, some of them bad, to a result for each.

    `errors` holds the sources that cannot be translated, by their place in `sources`. Sources that
    `are_raw_text` go into the pools as they were written, since tokens would lose unknown words.
    """

    def __init__(
        self,
        loaded: _Loaded,
        sources: Sequence[Any],
        encode: Callable[[str], str],
        are_raw_text: bool,
    ) -> None:
        self._loaded, self._sources, self._are_raw_text = loaded, sources, are_raw_text
        task = loaded.task
        self.errors: dict[int, WumbrError] = {}
        self._places: list[int] = []  # in `sources`, for each sentence of the data set
        tokens, lengths = [], []
        for place, source in enumerate(sources):
            try:
                own_tokens, length = _read(task, source, encode)
            except WumbrError as error:
                self._fail(place, str(error))
                continue
            self._places.append(place)
            tokens.append(own_tokens)
            lengths.append(length)

        self._indices = np.empty(0, dtype=np.int64)
        if self._places:
            self._dataset = dataset = task.build_dataset_for_inference(tokens, lengths)
            indices = batches.ordered_indices(dataset)
            faults = batches.too_large(dataset, indices, loaded.max_tokens)
            faults |= batches.too_long(dataset, indices, loaded.max_positions)
            for index, why in faults.items():
                self._fail(self._places[index], why)
            self._indices = batches.without(indices, faults)

    def translate(
        self, first_id: int, seed: int | None, return_errors: bool
    ) -> list[Translation | WumbrError]:
        """The sources are numbered from `first_id`."""
        results: dict[int, Translation | WumbrError] = {}
        waiting = self._batches(seed)
        while waiting:
            indices = waiting.pop(0)
            try:
                outcomes = self._translate_batch(indices, first_id, seed)
            except WumbrError as error:
                if len(indices) > 1:  # try them one at a time, to learn which one failed
                    waiting += np.split(indices, len(indices))
                    continue
                failure = self._fail(self._places[indices[0]], f"failed ({error})")
                if not return_errors:
                    raise failure from error
                continue
            for each in outcomes:
                place = each.decision.pool.id - first_id
                results[place] = each.translation()
                if each.cut_off:
                    failure = self._fail(place, each.cut_off)
                    if not return_errors:
                        raise failure
        results |= self.errors
        return [results[place] for place in range(len(self._sources))]

    def _fail(self, place: int, why: str) -> WumbrError:
        self.errors[place] = SourceError(place, why)
        return self.errors[place]

    def _batches(self, seed: int | None) -> list[np.ndarray]:
        if not len(self._indices):
            return []
        dataset, loaded, groups = self._dataset, self._loaded, [self._indices]
        # With a seed, a result must not depend on the other sources. But --max-len-a goes by a
        # batch's longest source, and a speech encoder reads its padding. Then we avoid all padding.
        is_speech = "source" not in loaded.task.setup.dictionaries
        padding_counts = loaded.task.generator.plan.length_ratio or is_speech
        if seed is not None and padding_counts:
            sizes = np.array([dataset.num_tokens(index) for index in self._indices])
            groups = [self._indices[sizes == size] for size in np.unique(sizes)]
        return [
            np.asarray(batch)
            for group in groups
            for batch in dataset.batch_by_size(group, loaded.max_tokens, loaded.max_sentences)
        ]

    def _translate_batch(
        self, indices: np.ndarray, first_id: int, seed: int | None
    ) -> list[Outcome]:
        wrapper, models = self._loaded.task, self._loaded.models
        device = next(models[0].parameters()).device
        sample = batches.collate(self._dataset, indices)
        places = [self._places[index] for index in sample["id"].tolist()]
        sources = [self._sources[place] for place in places]
        sample = utils.apply_to_sample(lambda tensor: tensor.to(device), sample)

        step = Step(torch.tensor(places) + first_id, seed)
        if seed is not None:
            step.random_keys = torch.tensor(list(map(_key, sources)), device=device)
        if self._are_raw_text:
            step.raw_sources = sources
        with wrapper.generator.serving(step):
            wrapper.task.inference_step(wrapper.generator, models, sample)
        return step.outcomes


def _read(task: TaskWrapper, source: object, encode: Callable[[str], str]) -> tuple[Any, int]:
    """A source's tokens and their number. For speech, its path and the number of frames."""
    if not isinstance(source, str):
        raise WumbrError(f"is of type {type(source).__name__}; give a string")
    if len(source) > MAX_TEXT_CHARACTERS:
        raise WumbrError(
            f"is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters; split or shorten it"
        )
    try:
        source.encode()
    except UnicodeError:
        raise WumbrError("holds half of a character (a lone surrogate); mend the text") from None
    try:
        tokens, lengths = task.get_interactive_tokens_and_lengths([source], encode)
    except (OSError, ValueError, RuntimeError, EOFError, WumbrError) as error:
        raise WumbrError(f"cannot be read by the task ({error}); mend it") from None
    return tokens[0], lengths[0]


def _key(text: str) -> int:
    """A 63-bit hash of `text` that is the same in every process, unlike Python's `hash`."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1
