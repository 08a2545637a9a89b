"""The task `translation_mbr`, which wraps the user's own task to give it our generator."""

import copy
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fairseq import tasks, utils
from fairseq.data.data_utils import infer_language_pair
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from torch import Tensor

from fairseq_wumbr.core.atomic import refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError, is_out_of_memory
from fairseq_wumbr.plugin.generation import batches, raw_text
from fairseq_wumbr.plugin.generation.build import Setup
from fairseq_wumbr.plugin.generation.checkpoints import checkpoint_paths, match_trained_task
from fairseq_wumbr.plugin.generation.flags import DEFAULT_TASK, TASK
from fairseq_wumbr.plugin.generation.generator import PosteriorSequenceGenerator, empty_nbest
from fairseq_wumbr.plugin.generation.imported_task import ImportedTask, imported_model_of
from fairseq_wumbr.plugin.generation.quick_start import build_model
from fairseq_wumbr.plugin.generation.recording import (
    Recorder,
    RecordingGenerator,
    ResumingRecorder,
    describe_run,
)
from fairseq_wumbr.plugin.generation.task_interface import Step


@tasks.register_task(TASK)
class MbrTask(tasks.LegacyFairseqTask):
    """Decode with several members of a posterior, and choose by minimum Bayes risk.

    It has no dataclass, so fairseq hands it every flag. `mbr_task` names the user's task.
    """

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        tasks.get_task(parser.get_default("mbr_task") or DEFAULT_TASK).add_args(parser)

    @classmethod
    def setup_task(cls, args: Namespace, **kwargs: Any) -> "TaskWrapper":
        if not hasattr(args, "mbr_task"):
            raise SystemExit(f"error: --task {TASK} is for decoding; train with --task translation")
        paths = checkpoint_paths(args.path, args.checkpoint_suffix)
        try:
            if imported := imported_model_of(args):
                task = ImportedTask.for_flags(args, imported)
            else:
                _check_language_pair(args)
                for path in paths:
                    match_trained_task(path, args)
                task = tasks.setup_task(_own_config(args), **kwargs)
        except WumbrError:
            raise
        except Exception as error:  # tasks raise all kinds of exceptions for wrong flags
            if is_out_of_memory(error):
                raise
            raise WumbrError(_why_not(args.mbr_task, error)) from error
        return TaskWrapper(task, args, paths)


def _check_language_pair(args: Namespace) -> None:
    if getattr(args, "source_lang", None) and getattr(args, "target_lang", None):
        return
    if args.mbr_task == DEFAULT_TASK:
        if None in infer_language_pair(utils.split_paths(args.data)[0]):
            raise WumbrError(
                f"no file in {args.data} shows the language pair; give --source-lang and"
                " --target-lang"
            )
    elif hasattr(args, "lang_pairs"):  # the task would set itself up for training
        raise WumbrError(f"--task {args.mbr_task} needs --source-lang and --target-lang; give both")


def _own_config(args: Namespace) -> Any:
    """The configuration that the user's task would get without MBR."""
    name = args.mbr_task
    flags = Namespace(**{**vars(args), "task": name, "_name": name})
    # Composing a configuration takes hydra a second. It resolves a task's references to other
    # groups of settings. The default task can do without, since it finds those among the flags.
    if name == DEFAULT_TASK or name not in tasks.TASK_DATACLASS_REGISTRY:
        return flags
    return convert_namespace_to_omegaconf(flags).task


def _why_not(name: str, error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return (
            f"cannot read {error.filename}: {error.strerror}; give the folder that"
            " fairseq-preprocess wrote"
        )
    detail = str(error).partition("\n")[0]
    return f"--task {name} cannot start ({detail}); give it the data and flags of its training"


def _copy_of(dictionary: Any) -> Any:
    """`copy.deepcopy` would visit every symbol, which takes a second for a multilingual model."""
    duplicate = copy.copy(dictionary)
    for name, value in vars(dictionary).items():
        if isinstance(value, list | dict):
            setattr(duplicate, name, copy.copy(value))
    return duplicate


class TaskWrapper:
    """What fairseq's commands get in place of `task`. `args` has all the command's flags.

    The data, the models and each `inference_step` are still `task`'s, as is whatever is not defined
    here. The batches and the generator are ours.
    """

    #: The generator without the recording around it. It exists once `build_generator` has run.
    generator: PosteriorSequenceGenerator

    def __init__(self, task: Any, args: Namespace, paths: Sequence[str]) -> None:
        self.task, self._args, self._paths = task, args, paths
        self.setup = Setup(task, args, paths)
        # fairseq adds words to this dictionary while it prints, so it gets a copy.
        self.target_dictionary = _copy_of(task.target_dictionary)
        inputs = [*paths, args.mbr_rule, args.mbr_abstain, getattr(args, "input", None)]
        refuse_replacing_input(args.mbr_output, "--mbr-output", inputs)
        self._batches = batches.Batches(args.shard_id, args.num_shards)
        self._recorder: Recorder | None = None
        if args.mbr_output is not None:
            kind = ResumingRecorder if args.mbr_resume else Recorder
            self._recorder = kind(args.mbr_output, self.setup.checkpoints, self._batches.skipped)
        self._model_configs: dict[Any, Any] = {}
        self._total: int | None = None  # unknown in fairseq-interactive

    def __getattr__(self, name: str) -> Any:
        if name == "task":  # not set yet, as in a copy
            raise AttributeError(name)
        return getattr(self.task, name)

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        """Also keeps the model's settings, to build more members from them."""
        unchanged = copy.deepcopy(cfg)
        model = build_model(self.task, cfg, from_checkpoint)
        self._model_configs[model] = unchanged
        return model

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        try:
            self.task.load_dataset(split, *args, **kwargs)
        except FileNotFoundError as error:
            raise WumbrError(f"{error}; check --gen-subset and the language pair") from None
        self._total = len(self.task.dataset(split))
        batches.check_shard(self._args.shard_id, self._args.num_shards, self._total)

    def get_interactive_tokens_and_lengths(self, lines: list[str], encode_fn: Any) -> Any:
        # fairseq would read a byte-order mark as part of the first word.
        lines = [line.removeprefix("\ufeff") for line in lines]
        tokens, lengths = self.task.get_interactive_tokens_and_lengths(lines, encode_fn)
        if self.setup.detokenizer.bpe is None and not any("▁" in line for line in lines):
            raw_text.check_split(tokens, self.setup.dictionaries.get("source"))
        return tokens, lengths

    def build_dataset_for_inference(self, *args: Any, **kwargs: Any) -> Any:
        return batches.inference_dataset(self.task, *args, **kwargs)

    def get_batch_iterator(
        self,
        dataset: Any,
        *,
        num_shards: int = 1,
        shard_id: int = 0,
        num_workers: int = 0,
        data_buffer_size: int = 0,
        disable_iterator_cache: bool = True,
        **options: Any,
    ) -> EpochBatchIterator:
        """We do not call the task's method, which caches every data set and shards by batch."""
        if num_shards > 1:
            raise WumbrError(
                "--distributed-world-size does not split MBR decoding; use --num-shards and"
                " --shard-id"
            )
        dataset, interactive = batches.single_pair(dataset), self._total is None
        planned = self._batches.plan(dataset, interactive=interactive, **options)
        if not planned and not interactive:
            raise WumbrError("every sentence is too long; raise --max-source-positions")
        iterator = _Iterator(
            dataset,
            dataset.collater,
            planned,
            num_workers=num_workers,
            buffer_size=data_buffer_size,
        )
        if isinstance(self._recorder, ResumingRecorder) and not interactive:
            iterator.after_printing = self._recorder.forget
        return iterator

    def build_bpe(self, args: Any) -> Any:
        self.setup.detokenizer.bpe = self.task.build_bpe(args)
        if self._total is None:  # fairseq-generate's sources have been split already
            raw_text.check_encoder(
                self.setup.detokenizer.bpe, self.setup.dictionaries.get("source")
            )
        return self.setup.detokenizer.bpe

    def build_tokenizer(self, args: Any) -> Any:
        self.setup.detokenizer.tokenizer = self.task.build_tokenizer(args)
        return self.setup.detokenizer.tokenizer

    def build_generator(
        self,
        models: Sequence[Any],
        args: Any,
        extra_gen_cls_kwargs: dict[str, Any] | None = None,
        prefix_allowed_tokens_fn: Callable[..., Any] | None = None,
    ) -> RecordingGenerator:
        if args.prefix_size and (sample := self._batches.peek()) and sample.get("target") is None:
            raise WumbrError("--prefix-size needs references, which this data lacks; drop it")

        def blank_model(checkpoint: int) -> tuple[Any, Any]:
            config = copy.deepcopy(self._model_configs[models[checkpoint]])
            return build_model(self.task, config, from_checkpoint=True), config

        generation = {**args, "prefix_allowed_tokens_fn": prefix_allowed_tokens_fn}
        self.generator = self.setup.generator(models, generation, blank_model, extra_gen_cls_kwargs)
        args.nbest = self.generator.plan.nbest  # fairseq prints no more than this
        if self._recorder is not None:
            self._recorder.start(self.generator.signature, self._total)
        if isinstance(self._recorder, ResumingRecorder):
            self._recorder.resume(describe_run(self._args, self._paths, self.setup))
        return RecordingGenerator(
            self.generator,
            self._recorder,
            print_confidence=self._args.mbr_print_confidence,
            may_skip=self._args.skip_invalid_size_inputs_valid_test,
        )

    def inference_step(
        self, generator: RecordingGenerator, models: object, sample: Any, **arguments: Any
    ) -> Any:
        """`sample` must be the next batch of the iterator that `get_batch_iterator` gave."""
        # fairseq prints these tensors token by token, and on a GPU would wait four times for each.
        # So we copy them to the host before any search starts, and swap the copies in afterwards.
        printed = sample["net_input"].get("src_tokens"), sample.get("target"), sample.get("id")
        copies = [(each, each.cpu()) for each in printed if isinstance(each, Tensor)]

        ids = self._batches.take(sample)
        if ids is None:
            nbests = [empty_nbest(generator.eos)]
        else:
            step = Step(ids, next_sample=self._batches.peek() if generator.overlap else None)
            with generator.serving(step):
                nbests = self.task.inference_step(generator, models, sample, **arguments)
        if self._recorder is not None and self._total is not None and self._batches.done:
            self._recorder.finish()

        for tensor, on_host in copies:
            tensor.data = on_host  # in place, as fairseq-interactive does not read `sample` again
        return nbests


class _Iterator(EpochBatchIterator):
    """Calls `after_printing` at the end of a run, when fairseq asks for a batch after the last."""

    after_printing: Callable[[], None] | None = None

    def next_epoch_itr(self, *args: Any, **kwargs: Any) -> Any:
        samples = super().next_epoch_itr(*args, **kwargs)
        return samples if self.after_printing is None else _Then(samples, self.after_printing)


class _Then:
    """Yields the `samples`, and then calls `action`. Unlike a generator, it has a length."""

    def __init__(self, samples: Any, action: Callable[[], None]) -> None:
        self._samples, self._action = samples, action

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[Any]:
        yield from self._samples
        self._action()
