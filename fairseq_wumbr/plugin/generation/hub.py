"""Our options in fairseq's hub interface, as keywords of `from_pretrained` or of `translate`."""

import argparse
import copy
import dataclasses
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from fairseq import checkpoint_utils
from fairseq.dataclass.utils import gen_parser_from_dataclass

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.plugin.dictionaries import task_dictionaries
from fairseq_wumbr.plugin.generation import batches, raw_text
from fairseq_wumbr.plugin.generation.build import Setup
from fairseq_wumbr.plugin.generation.command_line import check_options
from fairseq_wumbr.plugin.generation.flags import (
    TASK,
    MbrFlags,
    changed_flags,
    choose_rule,
    complete_search,
    unavailable_in,
)
from fairseq_wumbr.plugin.generation.generator import PosteriorSequenceGenerator
from fairseq_wumbr.plugin.generation.task import TaskWrapper
from fairseq_wumbr.plugin.generation.task_interface import NBest, Step
from fairseq_wumbr.plugin.loading import forgetting_checkpoints, read_once
from fairseq_wumbr.published.imported_model import find_imported_model

# How the names of our keywords begin.
OURS = ("mbr_", "posterior_", "sampling_epsilon")

_tasks: "WeakKeyDictionary[Any, HubTask]" = WeakKeyDictionary()  # by hub interface


def remember_checkpoints(
    load: Callable[..., Any],
    filenames: Sequence[str],
    arg_overrides: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps `load_model_ensemble_and_task`, to note each model's file and our keywords on it."""
    given = dict(arg_overrides or {})
    options = {name: given.pop(name) for name in list(given) if name.startswith(OURS)}
    if given.get("task") == TASK:
        del given["task"]
        options.setdefault("mbr_aggregation", "seq")
    if options:
        with forgetting_checkpoints():
            for path in filenames:
                read_once(str(path))
            models, cfg, task = load(filenames, given, *args, **kwargs)
    else:
        models, cfg, task = load(filenames, arg_overrides, *args, **kwargs)
    for model, path in zip(models, filenames, strict=False):
        model.wumbr_origin = {"path": str(path), "overrides": given, "options": options}
    return models, cfg, task


class _DefaultBeam(int):
    """The beam size of a call that gave none, which a rule may therefore replace."""

    @classmethod
    def of(cls, method: Callable[..., Any]) -> "_DefaultBeam":
        return cls(inspect.signature(method).parameters["beam"].default)


def mark_default_beam(
    method: Callable[..., Any],
    hub: Any,
    sentences: Any,
    beam: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps `translate` and `sample`, which pass their default beam size on as if it were given."""
    beam = _DefaultBeam.of(method) if beam is None else beam
    return method(hub, sentences, beam, *args, **kwargs)


def generate_with_mbr(
    generate: Callable[..., Any],
    hub: Any,
    tokenized_sentences: Any,
    beam: int | None = None,
    *more: Any,
    **kwargs: Any,
) -> Any:
    """Wraps `generate`. If one of our keywords applies, it runs with a `HubTask` as its task."""
    beam = _DefaultBeam.of(generate) if beam is None else beam
    args = tokenized_sentences, int(beam), *more
    if isinstance(hub.task, HubTask):  # fairseq calls itself for a single sentence
        return generate(hub, *args, **kwargs)
    origin = getattr(hub.models[0], "wumbr_origin", {})
    options = {name: kwargs.pop(name) for name in list(kwargs) if name.startswith(OURS)}
    if isinstance(hub.task, TaskWrapper) and options:
        raise WumbrError(f"this task has its flags already, so drop {min(options)}")
    if options.get("mbr_aggregation", "") is not None and not kwargs.get("score_reference"):
        options = origin.get("options", {}) | options
    options = {name: value for name, value in options.items() if value is not None}
    if not options:
        return generate(hub, *args, **kwargs)

    options["seed"] = kwargs.pop("seed", origin.get("overrides", {}).get("seed", 1))
    task = _tasks.get(hub) or _tasks.setdefault(hub, HubTask(hub))
    view = copy.copy(hub)
    view.task = task
    with task.lock:
        given = set(kwargs) if isinstance(beam, _DefaultBeam) else {"beam", *kwargs}
        task.use(options, given, bpe=hub.bpe, tokenizer=hub.tokenizer)
        return generate(view, *args, **kwargs)


class HubTask:
    """A hub interface's task with our generator in it. It keeps the last call's members."""

    def __init__(self, hub: Any) -> None:
        self.lock = threading.Lock()
        self._task, self._cfg = hub.task, hub.cfg
        self._built: tuple[object, PosteriorSequenceGenerator] | None = None

    def use(self, options: Mapping[str, Any], given: set[str], *, bpe: Any, tokenizer: Any) -> None:
        """Set our `options` for the next call. `given` names the flags of fairseq that it sets."""
        self._options, self._given, self._bpe, self._tokenizer = options, given, bpe, tokenizer

    def build_dataset_for_inference(self, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if self._bpe is None:
            raw_text.check_split(sources, task_dictionaries(self._task).get("source"))
        return batches.inference_dataset(self._task, sources, *args, **kwargs)

    def get_batch_iterator(self, dataset: Any, **options: Any) -> Any:
        if not options["ignore_invalid_inputs"]:
            indices = batches.ordered_indices(dataset)
            for index, why in batches.too_long(dataset, indices, options["max_positions"]).items():
                raise WumbrError(f"sentences[{index}] {why}")
        options["max_positions"] = batches.own_limit(options["max_positions"])
        return self._task.get_batch_iterator(dataset, **options)

    def build_generator(
        self, models: Sequence[Any], args: Any, prefix_allowed_tokens_fn: Any = None
    ) -> PosteriorSequenceGenerator:
        generation = {**args, "prefix_allowed_tokens_fn": prefix_allowed_tokens_fn}
        weight = next(models[0].parameters())
        flags = self._options, generation, self._given & generation.keys()
        key = flags, weight.device, weight.dtype, self._bpe, self._tokenizer
        if self._built is None or self._built[0] != key:
            self._built = None  # frees the old members first
            self._built = key, self._build(models, generation)
        return self._built[1]

    def inference_step(
        self, generator: PosteriorSequenceGenerator, models: object, sample: Any, **arguments: Any
    ) -> list[NBest]:
        step = Step(sample["id"])
        with generator.serving(step):
            nbests = self._task.inference_step(generator, models, sample, **arguments)
        for outcome in step.outcomes:
            if outcome.cut_off:
                raise WumbrError(f"sentences[{outcome.decision.pool.id}] {outcome.cut_off}")
        dictionary = generator.tgt_dict
        tags = generator.symbols_to_strip_from_output - {dictionary.bos(), dictionary.eos()}
        return [
            [_without_tags(each, tags) | {"decision": outcome.translation()} for each in nbest]
            for nbest, outcome in zip(nbests, step.outcomes, strict=True)
        ]

    def _build(
        self, models: Sequence[Any], generation: dict[str, Any]
    ) -> PosteriorSequenceGenerator:
        origins = [getattr(model, "wumbr_origin", {}) for model in models]
        if not all(origins):
            raise WumbrError("import fairseq_wumbr before from_pretrained loads the checkpoints")
        data = getattr(self._cfg.task, "data", None)
        folders = [Path(origins[0]["path"]).parent, *filter(None, [data])]
        if imported := find_imported_model(folders):
            raise WumbrError(
                f"the hub interface lacks the tokenizer and tags of {imported.settings.name}; "
                "translate with fairseq_wumbr.Translator"
            )
        args = argparse.Namespace(**{**generation, **vars(_parse(self._options))})
        complete_search(args, choose_rule(args), self._given | changed_flags(vars(args)))
        generation = {name: getattr(args, name) for name in generation}
        check_options(args)
        if generation["prefix_size"]:
            raise WumbrError("give prefix_tokens in inference_step_args, and drop prefix_size")
        args.mbr_task, args.data = self._cfg.task._name, getattr(self._cfg.task, "data", "the task")
        args.max_tokens, args.post_process = self._cfg.dataset.max_tokens, None
        with forgetting_checkpoints():
            setup = Setup(self._task, args, [origin["path"] for origin in origins])
        setup.detokenizer.bpe, setup.detokenizer.tokenizer = self._bpe, self._tokenizer
        raw_text.check_encoder(self._bpe, setup.dictionaries.get("source"))
        task = self._task

        def blank_model(checkpoint: int) -> tuple[Any, Any]:
            path, overrides = origins[checkpoint]["path"], origins[checkpoint]["overrides"]
            state = checkpoint_utils.load_checkpoint_to_cpu(path, overrides)
            config = copy.deepcopy(state["cfg"].model)
            (model,), _ = checkpoint_utils.load_model_ensemble([path], overrides, task, state=state)
            return model, config

        return setup.generator(models, generation, blank_model)


def _parse(options: Mapping[str, Any]) -> argparse.Namespace:
    """Parse the keywords as flags, so that their values are checked as on the command line."""

    def refuse(message: str) -> NoReturn:
        raise WumbrError(message)

    parser: Any = argparse.ArgumentParser(allow_abbrev=False)
    parser.error = refuse
    parser.add_argument("--seed", type=int)
    gen_parser_from_dataclass(parser, MbrFlags())
    known = {"seed", *(field.name for field in dataclasses.fields(MbrFlags))} - set(
        unavailable_in("hub")
    )
    words = []
    for name, value in options.items():
        if name not in known:
            raise WumbrError(f"{name} is no option of the hub interface; drop it")
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if value is not False:
            words.append(spelled(name) if value is True else f"{spelled(name)}={value}")
    args: argparse.Namespace = parser.parse_args(words)
    if args.mbr_aggregation is None and args.mbr_rule is None:
        name = min(options.keys() - {"seed"})
        raise WumbrError(f"{name} has no effect without mbr_aggregation; add seq, tok or hier")
    if callable(options.get("mbr_utility")):
        args.mbr_utility = options["mbr_utility"]
    return args


def _without_tags(hypothesis: dict[str, Any], tags: set[int]) -> dict[str, Any]:
    """The hub interface would decode a language tag as if it were a word."""
    kept = [place for place, token in enumerate(hypothesis["tokens"].tolist()) if token not in tags]
    return hypothesis | {key: hypothesis[key][kept] for key in ("tokens", "positional_scores")}
