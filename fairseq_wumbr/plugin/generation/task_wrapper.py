"""The user's task as fairseq's commands see it: its own data and models, and our search."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fairseq import utils
from fairseq.data.iterators import EpochBatchIterator
from torch import Tensor

from fairseq_wumbr.core.atomic import refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.generation.generator import Outcome, PosteriorSequenceGenerator, Printed
from fairseq_wumbr.plugin.generation import datasets, raw_text
from fairseq_wumbr.plugin.generation.batches import Batches, check_shard, skip_or_stop
from fairseq_wumbr.plugin.generation.build import Setup
from fairseq_wumbr.plugin.generation.confidence_lines import confidence_lines
from fairseq_wumbr.plugin.generation.engines import build_model
from fairseq_wumbr.plugin.generation.recorder import Finished, Outcomes, Recorder
from fairseq_wumbr.plugin.generation.resuming import ResumingRecorder, describe_run
from fairseq_wumbr.plugin.generation.task_decoder import TaskDecoder


class TaskWrapper:
    """Whatever is not defined here is `task`'s. `args` has all the command's flags."""

    decoder: TaskDecoder  # from `build_generator` on

    def __init__(self, task: Any, args: Namespace, paths: Sequence[str]) -> None:
        self.task, self._args, self._paths = task, args, paths
        self._setup = Setup(task, args, paths)
        # fairseq adds words to this one while it prints. The task's own must stay as it is.
        self.target_dictionary = copy.deepcopy(task.target_dictionary)
        inputs = [*paths, args.mbr_rule, args.mbr_abstain, getattr(args, "input", None)]
        refuse_replacing_input(args.mbr_output, "--mbr-output", inputs)
        self._batches = Batches(args.shard_id, args.num_shards)
        self._recorder: Recorder | None = None
        if args.mbr_output is not None:
            kind = ResumingRecorder if args.mbr_resume else Recorder
            self._recorder = kind(args.mbr_output, self._setup.checkpoints, self._batches.skipped)
        self._model_configs: dict[Any, Any] = {}
        self._total: int | None = None  # unknown in fairseq-interactive

    def __getattr__(self, name: str) -> Any:
        if name == "task":  # not set yet, as in a copy
            raise AttributeError(name)
        return getattr(self.task, name)

    def scoring_files(self) -> list[str]:
        return self._setup.scoring_files()

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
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
        check_shard(self._args.shard_id, self._args.num_shards, self._total)

    def get_interactive_tokens_and_lengths(self, lines: list[str], encode_fn: Any) -> Any:
        # fairseq would read a byte-order mark as part of the first word.
        lines = [line.removeprefix("\ufeff") for line in lines]
        tokens, lengths = self.task.get_interactive_tokens_and_lengths(lines, encode_fn)
        if self._setup.text.bpe is None and not any("▁" in line for line in lines):
            raw_text.check_split(tokens, self._setup.dictionaries.get("source"))
        return tokens, lengths

    def build_dataset_for_inference(self, *args: Any, **kwargs: Any) -> Any:
        return datasets.inference_dataset(self.task, *args, **kwargs)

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
        """Not the task's, which would keep every data set and may shard otherwise."""
        if num_shards > 1:
            raise WumbrError(
                "--distributed-world-size does not split MBR decoding; use --num-shards and"
                " --shard-id"
            )
        dataset, interactive = datasets.single_pair(dataset), self._total is None
        batches = self._batches.plan(dataset, interactive=interactive, **options)
        if not batches and not interactive:
            raise WumbrError("every sentence is too long; raise --max-source-positions")
        iterator = _Iterator(
            dataset,
            dataset.collater,
            batches,
            num_workers=num_workers,
            buffer_size=data_buffer_size,
        )
        if isinstance(self._recorder, ResumingRecorder) and not interactive:
            iterator.after_printing = self._recorder.forget
        return iterator

    def build_bpe(self, args: Any) -> Any:
        self._setup.text.bpe = self.task.build_bpe(args)
        if self._total is None:  # fairseq-generate's sources have been split already
            raw_text.check_encoder(self._setup.text.bpe, self._setup.dictionaries.get("source"))
        return self._setup.text.bpe

    def build_tokenizer(self, args: Any) -> Any:
        self._setup.text.tokenizer = self.task.build_tokenizer(args)
        return self._setup.text.tokenizer

    def build_generator(
        self,
        models: Sequence[Any],
        args: Any,
        extra_gen_cls_kwargs: dict[str, Any] | None = None,
        prefix_allowed_tokens_fn: Callable[..., Any] | None = None,
    ) -> PosteriorSequenceGenerator:
        if args.prefix_size and (sample := self._batches.peek()) and sample.get("target") is None:
            raise WumbrError("--prefix-size needs references, which this data lacks; drop it")

        def blank_model(checkpoint: int) -> tuple[Any, Any]:
            config = copy.deepcopy(self._model_configs[models[checkpoint]])
            return build_model(self.task, config, from_checkpoint=True), config

        generation = {**args, "prefix_allowed_tokens_fn": prefix_allowed_tokens_fn}
        self.decoder = self._setup.decoder(models, generation, blank_model, extra_gen_cls_kwargs)
        args.nbest = self.decoder.generator.plan.nbest  # fairseq prints no more than this
        if self._recorder is not None:
            self._recorder.start(self.decoder.signature, self._total)
        if isinstance(self._recorder, ResumingRecorder):
            self._recorder.resume(describe_run(self._args, self._paths, self._setup))
        return self.decoder.generator

    def inference_step(self, generator: Any, models: object, sample: Any, **forced: Any) -> Any:
        """For the next batch of the iterator that `get_batch_iterator` gave."""
        # fairseq prints from these a token at a time, and on a GPU would wait four times for each.
        # They are fetched before the next batch's search can start, and swapped in after ours.
        printed = sample["net_input"].get("src_tokens"), sample.get("target"), sample.get("id")
        copies = [(each, each.cpu()) for each in printed if isinstance(each, Tensor)]
        ids = self._batches.take(sample)
        if ids is None:
            answer = [self.decoder.generator.nothing()]
        else:
            answer = self.decoder.step(sample, ids, self._answer, **forced)
        for tensor, on_host in copies:
            tensor.data = on_host  # fairseq-interactive reads its own name for it, not `sample`
        return answer

    def _answer(self, batch: Batch) -> list[Printed]:
        recorder = self._recorder
        finished = None if recorder is None else recorder.recall(batch)
        if finished is None:
            outcomes = self._translate(batch)
            lines = []
            if self._args.mbr_print_confidence:
                translated = filter(None, outcomes.values())
                lines = [line for each in translated for line in confidence_lines(each.decision)]
            nothing = self.decoder.generator.nothing
            printed = [each.printed if each else nothing() for each in outcomes.values()]
            finished = Finished(printed, lines)
            if recorder is not None:
                recorder.write(batch, outcomes, finished)
        for line in finished.lines:
            print(line)
        if recorder is not None and self._total is not None and self._batches.done:
            recorder.finish()
        return finished.printed

    def _translate(self, batch: Batch) -> Outcomes:
        generator, ids = self.decoder.generator, batch.ids.tolist()
        found = generator.translate(batch, self._upcoming(batch))
        outcomes: dict[int, Outcome | None] = dict(zip(ids, found, strict=True))
        for place, why in generator.cut_off(batch, found).items():
            skip_or_stop(ids[place], why, self._args.skip_invalid_size_inputs_valid_test)
            outcomes[ids[place]] = None
        return outcomes

    def _upcoming(self, current: Batch) -> Batch | None:
        """The next batch, as fairseq's commands and then the task will pass it on."""
        sample = self._batches.peek() if self.decoder.generator.overlap else None
        if sample is None:
            return None
        sample = utils.apply_to_sample(lambda tensor: tensor.to(current.source.device), sample)
        size = self._args.prefix_size
        prefix = sample["target"][:, :size] if size else None
        return self.decoder.batch(sample, sample["id"], prefix_tokens=prefix)


class _Iterator(EpochBatchIterator):
    """fairseq has no hook at the end of a run, but asks for one more batch after the last."""

    after_printing: Callable[[], None] | None = None

    def next_epoch_itr(self, *args: Any, **kwargs: Any) -> Any:
        samples = super().next_epoch_itr(*args, **kwargs)
        return samples if self.after_printing is None else _Then(samples, self.after_printing)


class _Then:
    def __init__(self, samples: Any, action: Callable[[], None]) -> None:
        self._samples, self._action = samples, action

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[Any]:
        yield from self._samples
        self._action()
