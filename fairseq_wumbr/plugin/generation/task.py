"""The `translation_mbr` task: fairseq's translation task with our generator in it."""

import copy
import logging
from argparse import Namespace
from typing import Any

import numpy as np
import torch
from fairseq import utils
from fairseq.data.data_utils import infer_language_pair
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationTask

from fairseq_wumbr.core.atomic import refuse_replacing_input
from fairseq_wumbr.core.checkpoint_id import warn_if_others
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import check_count
from fairseq_wumbr.decoding.engine import Engine
from fairseq_wumbr.decoding.rules import Vocabulary
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.formats.threshold_file import load_threshold
from fairseq_wumbr.generation.checkpoint_ids import identify
from fairseq_wumbr.generation.ensemble import plan_ensemble
from fairseq_wumbr.generation.generator import (
    PosteriorSequenceGenerator,
    Translation,
    batch_of,
)
from fairseq_wumbr.generation.model_features import ModelFeatures, model_feature_names
from fairseq_wumbr.generation.search_plan import SearchPlan
from fairseq_wumbr.mbr.reranker import Reranker
from fairseq_wumbr.mbr.signature import build_signature
from fairseq_wumbr.plugin.generation import engines
from fairseq_wumbr.plugin.generation.batches import Batches, check_shard
from fairseq_wumbr.plugin.generation.checkpoints import check_dictionaries, checkpoint_paths
from fairseq_wumbr.plugin.generation.confidence_lines import confidence_lines
from fairseq_wumbr.plugin.generation.flags import (
    TASK,
    MbrTranslationConfig,
    parse_member_weights,
    read_settings,
)
from fairseq_wumbr.plugin.generation.recorder import Recorder
from fairseq_wumbr.plugin.generation.search_flags import read_search_plan
from fairseq_wumbr.plugin.generation.text import Detokenizer

logger = logging.getLogger(__name__)

# What fairseq-generate takes when --max-tokens is not given.
DEFAULT_MAX_TOKENS = 12000


@register_task(TASK, dataclass=MbrTranslationConfig)
class MbrTranslationTask(TranslationTask):
    """Translate with several members of a posterior, and choose by minimum Bayes risk."""

    cfg: MbrTranslationConfig

    @classmethod
    def setup_task(cls, cfg: MbrTranslationConfig, **kwargs: Any) -> "MbrTranslationTask":
        if cfg.mbr_path is None:
            raise SystemExit(f"error: --task {TASK} is for decoding; train with --task translation")
        try:
            named = cfg.source_lang and cfg.target_lang
            if not named and None in infer_language_pair(utils.split_paths(cfg.data)[0]):
                raise WumbrError(
                    f"no file in {cfg.data} shows the language pair; give --source-lang and"
                    " --target-lang"
                )
            return super().setup_task(cfg, **kwargs)
        except OSError as error:
            raise WumbrError(
                f"cannot read {error.filename}: {error.strerror}; give the folder that"
                " fairseq-preprocess wrote"
            ) from None

    def __init__(self, cfg: MbrTranslationConfig, source: Any, target: Any) -> None:
        super().__init__(cfg, source, target)
        paths = checkpoint_paths(cfg.mbr_path or "", cfg.mbr_checkpoint_suffix)
        for path in paths:
            check_dictionaries(path, cfg.data, source, target)
        # fairseq adds words to the target dictionary while it prints. Whatever is built later
        # must see the dictionary as it is now.
        self._stock_task = TranslationTask(cfg, source, copy.deepcopy(target))
        self._vocabulary = Vocabulary(len(target), target.pad(), target.unk(), target.eos())
        self._ensemble = plan_ensemble(
            paths,
            str(cfg.mbr_aggregation or "seq"),
            samples=cfg.posterior_samples,
            temperature=cfg.posterior_temperature,
            weights=parse_member_weights(cfg),
            seed=cfg.mbr_seed,
        )
        self._settings = read_settings(cfg, member_weights=self._ensemble.across)
        self._detokenize = Detokenizer(cfg.mbr_post_process)
        self._threshold = None if cfg.mbr_abstain is None else load_threshold(cfg.mbr_abstain)
        self._model_features = model_feature_names(self._settings)
        checkpoints = [identify(path) for path in paths]
        warn_if_others(self._settings.fitted_rule, checkpoints)
        warn_if_others(self._threshold, checkpoints)
        refuse_replacing_input(
            cfg.mbr_output, "--mbr-output", [*paths, cfg.mbr_rule, cfg.mbr_abstain]
        )
        self._recorder = None if cfg.mbr_output is None else Recorder(cfg.mbr_output, checkpoints)
        self._model_configs: dict[Any, Any] = {}
        self._batches = Batches()
        self._total: int | None = None  # unknown in fairseq-interactive
        self._max_tokens: int | None = None
        self._shard, self._shards = cfg.mbr_shard_id, cfg.mbr_num_shards

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        model = self._stock_task.build_model(cfg, from_checkpoint)
        self._model_configs[model] = cfg
        return model

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        try:
            super().load_dataset(split, *args, **kwargs)
        except FileNotFoundError as error:
            raise WumbrError(f"{error}; check --gen-subset and the language pair") from None
        self._total = len(self.dataset(split))
        check_shard(self._shard, self._shards, self._total)

    def get_batch_iterator(
        self, dataset: Any, num_shards: int = 1, shard_id: int = 0, **kwargs: Any
    ) -> Any:
        if num_shards > 1:
            raise WumbrError(
                "--distributed-world-size does not split MBR decoding; use --num-shards and"
                " --shard-id"
            )
        self._batches.start(dataset)
        self._max_tokens = kwargs.get("max_tokens")
        iterator = super().get_batch_iterator(dataset, **kwargs)
        self._batches.expect(iterator.frozen_batches)
        return iterator

    def filter_indices_by_size(
        self, indices: np.ndarray, dataset: Any, max_positions: Any, ignore_invalid_inputs: bool
    ) -> np.ndarray:
        # Shards go by id, so they fit together whatever batch size each was run with.
        indices = indices[indices % self._shards == self._shard]
        _, too_long = dataset.filter_indices_by_size(indices, max_positions)
        if too_long and not ignore_invalid_inputs:
            raise WumbrError(
                f"line {self._batches.first_id + min(too_long) + 1} is longer than the limit of"
                f" {max_positions} source and target tokens; split or shorten it"
            )
        indices = super().filter_indices_by_size(indices, dataset, max_positions, True)
        if self._max_tokens is not None:
            too_long = indices[dataset.num_tokens_vec(indices) > self._max_tokens].tolist()
            if too_long:
                raise WumbrError(
                    f"line {self._batches.first_id + min(too_long) + 1} has more tokens than"
                    f" --max-tokens {self._max_tokens}; raise that"
                )
        return indices

    def get_interactive_tokens_and_lengths(self, lines: list[str], encode_fn: Any) -> Any:
        # fairseq would read a byte-order mark as part of the first word.
        lines = [line.removeprefix("\ufeff") for line in lines]
        return super().get_interactive_tokens_and_lengths(lines, encode_fn)

    def build_bpe(self, args: Any) -> Any:
        self._detokenize.bpe = super().build_bpe(args)
        return self._detokenize.bpe

    def build_tokenizer(self, args: Any) -> Any:
        self._detokenize.tokenizer = super().build_tokenizer(args)
        return self._detokenize.tokenizer

    def build_generator(
        self, models: list[Any], args: Any, extra_gen_cls_kwargs: dict[str, Any] | None = None
    ) -> PosteriorSequenceGenerator:
        cfg = self.cfg
        positions = min(model.max_decoder_positions() for model in models)
        plan = read_search_plan(args, cfg, self._vocabulary, positions, self._ensemble.within)
        if args.prefix_size and any(data.tgt is None for data in self.datasets.values()):
            raise WumbrError("--prefix-size needs references, which this data lacks; drop it")
        self.signature = self._sign(plan)
        if self._threshold is not None:
            self._threshold.check(self.signature)
        device = next(models[0].parameters()).device
        reranker = Reranker(self._settings, torch.get_num_threads(), str(device))
        reranker.load_models()

        engine: Engine
        if reason := engines.why_stock(self._ensemble, models, plan, cfg):
            logger.info("decoding with fairseq's generator, because %s", reason)

            def build(members: list[Any], flags: Namespace) -> Any:
                extra = dict(extra_gen_cls_kwargs or {})
                return self._stock_task.build_generator(members, flags, None, extra)

            engine = engines.stock_engine(self._ensemble, models, args, self._blank_model, build)
        else:
            logger.info("decoding with the tuned decoder")
            engine = engines.tuned_engine(self._ensemble, models)
        logger.info("signature: %s", self.signature)

        budget = None if cfg.mbr_memory is None else cfg.mbr_memory * 1e9
        scheduler = Scheduler(engine, device, cfg.mbr_max_tokens or DEFAULT_MAX_TOKENS, budget)
        features = None
        if names := self._model_features:
            features = ModelFeatures(names, scheduler, plan.candidates, self._ensemble.across)
        args.nbest = plan.nbest  # fairseq prints no more than this
        if self._recorder is not None:
            self._recorder.open_ended = self._total is None
        return PosteriorSequenceGenerator(
            scheduler,
            plan,
            reranker,
            self._threshold,
            self._detokenize,
            (self.src_dict, self.tgt_dict),
            # On a CPU, searching and reranking would only compete for the same cores.
            overlap=device.type == "cuda" and not reason,
            model_features=features,
        )

    def inference_step(
        self, generator: PosteriorSequenceGenerator, models: object, sample: Any, **forced: Any
    ) -> list[list[dict[str, Any]]]:
        return [each.printed for each in self.translate(generator, sample, **forced)]

    def translate(
        self, generator: PosteriorSequenceGenerator, sample: Any, **forced: Any
    ) -> list[Translation]:
        """The next batch of the iterator that `get_batch_iterator` gave."""
        batch = batch_of({**sample, "id": self._batches.take(sample)}, **forced)
        upcoming = self._batches.peek(batch.source.device) if generator.overlap else None
        translations = generator.translate(batch, upcoming)
        if self.cfg.mbr_print_confidence:
            for each in translations:
                print(*confidence_lines(each.decision), sep="\n")
        if self._recorder is not None:
            self._recorder.write(translations, self.signature, self._total)
            if self._total is not None and self._batches.done:
                self._recorder.finish()
        return translations

    def _sign(self, plan: SearchPlan) -> str:
        searches, samples = len(self._ensemble.groups), plan.candidates.size
        references = searches * plan.references.size if plan.references else None
        check_count(searches * samples, f"{searches} searches with --beam {samples}")
        check_count(references or 0, f"{searches} searches with --mbr-reference-samples")
        signature = build_signature(
            self._settings,
            members=searches,
            samples=samples,
            references=references,
            provenance={
                **self._ensemble.provenance,
                **plan.provenance(),
                "seed": self.cfg.mbr_seed,
            },
        )
        if rule := self._settings.fitted_rule:
            rule.check_search(signature)
            rule.check_sizes({"M": searches, "N": samples, "refs": references})
        return signature

    def _blank_model(self, like: Any) -> tuple[Any, Any]:
        config = self._model_configs[like]
        return self._stock_task.build_model(config, from_checkpoint=True), config
