"""From a task, checkpoints and our flags to a decoder, for the commands, Python and the hub."""

import logging
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.matching import check_checkpoints
from fairseq_wumbr.core.pool import check_count
from fairseq_wumbr.core.scripts import Script
from fairseq_wumbr.decoding.engine import Engine
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search import Vocabulary
from fairseq_wumbr.formats.fitted_files import load_threshold
from fairseq_wumbr.generation.checkpoint_ids import identify
from fairseq_wumbr.generation.ensemble import plan_ensemble
from fairseq_wumbr.generation.generator import PosteriorSequenceGenerator
from fairseq_wumbr.generation.model_features import ModelFeatures, model_feature_names
from fairseq_wumbr.generation.search_plan import SearchPlan
from fairseq_wumbr.mbr import builtin_rule
from fairseq_wumbr.mbr.reranker import Reranker
from fairseq_wumbr.mbr.signature import build_signature
from fairseq_wumbr.plugin.dictionaries import task_dictionaries
from fairseq_wumbr.plugin.generation import engines
from fairseq_wumbr.plugin.generation.checkpoints import check_dictionaries
from fairseq_wumbr.plugin.generation.default_search import plain_mbr_flag
from fairseq_wumbr.plugin.generation.flags import DEFAULT_TASK, parse_member_weights, read_settings
from fairseq_wumbr.plugin.generation.search_flags import check_search_flags, read_search_plan
from fairseq_wumbr.plugin.generation.task_decoder import TaskDecoder
from fairseq_wumbr.plugin.generation.task_generator import own_generator, peculiarity, tag_symbols
from fairseq_wumbr.plugin.generation.text import Detokenizer, target_script
from fairseq_wumbr.plugin.loading import read_once
from fairseq_wumbr.plugin.unused_gpu import warn_of_unused_gpu
from fairseq_wumbr.utilities.catalogue import UTILITY_OPTIONS, is_users_function

logger = logging.getLogger(__name__)

# What fairseq-generate takes when --max-tokens is not given.
DEFAULT_MAX_TOKENS = 12000


class Setup:
    """All that can be read and checked before fairseq loads the models.

    `args` has our flags after `complete_search`, and `mbr_task`, `data`, `seed`, `max_tokens` and
    `post_process`.
    """

    def __init__(self, task: Any, args: Namespace, paths: Sequence[str]) -> None:
        self._task, self._args = task, args
        warn_of_unused_gpu(getattr(args, "cpu", True))  # the hub's user chooses the device
        self.dictionaries = task_dictionaries(task)
        if "target" not in self.dictionaries:
            raise WumbrError(
                f"--mbr-aggregation cannot serve --task {args.mbr_task}, which writes no text; drop"
                " one of them"
            )
        for path in paths:
            check_dictionaries(path, getattr(args, "data", "the task"), *self._as_in_training())
        self._ensemble = plan_ensemble(
            paths,
            args.mbr_aggregation or "seq",
            samples=args.posterior_samples,
            temperature=args.posterior_temperature,
            weights=parse_member_weights(args),
            seed=args.seed,
            read=read_once,
        )
        self._settings = read_settings(args, member_weights=self._ensemble.across)
        self._script = target_script(task, args, self.dictionaries["target"])
        self._settings = replace(self._settings, script=self._script or Script.SPACED)
        rule, searches = self._settings.fitted_rule, len(self._ensemble.groups)
        self._references = args.mbr_reference_samples
        if rule is None:
            logger.info("deciding by plain MBR, because of %s", plain_mbr_flag(args))
        elif rule.built_in:
            logger.info("deciding by the built-in rule; --mbr-utility bleu gives plain MBR")
            if self._references is None:
                self._references = builtin_rule.references_per_search(searches)
        if self._settings.source_readers and "source" not in self.dictionaries:
            raise WumbrError(
                f"{self._settings.source_readers[0]} needs the source text, which --task"
                f" {args.mbr_task} lacks; choose another --mbr-utility, feature or rule"
            )
        if args.mbr_reference_samples and not self._settings.reads_references:
            raise WumbrError(
                "--mbr-reference-samples has no effect with --mbr-utility"
                f" {self._settings.utility}; drop one"
            )
        self.text = Detokenizer(self.dictionaries, args.post_process)
        self.threshold = None if args.mbr_abstain is None else load_threshold(args.mbr_abstain)
        self._model_features = model_feature_names(self._settings, searches)
        self.checkpoints = [identify(path, read_once) for path in paths]
        check_checkpoints(self._settings.fitted_rule, self.threshold, self.checkpoints)

    def decoder(
        self,
        models: Sequence[Any],
        generation: dict[str, Any],
        blank_model: engines.BlankModel,
        extra: dict[str, Any] | None = None,
    ) -> TaskDecoder:
        """`generation` has fairseq's flags, and `extra` further arguments for its generator."""
        ensemble, models = self._ensemble, list(models)
        args = Namespace(**{**vars(self._args), "mbr_reference_samples": self._references})

        def build(members: list[Any], flags: Namespace) -> Any:
            more = {} if extra is None else {"extra_gen_cls_kwargs": dict(extra)}
            return self._task.build_generator(members, flags, **more)

        check_search_flags(generation, args)
        stock = own_generator(build, models, generation, args.mbr_task)
        self.text.leave_out(tag_symbols(self._task, stock))
        vocabulary = Vocabulary(stock.vocab_size, stock.pad, stock.unk, stock.eos)
        plan = read_search_plan(generation, args, vocabulary, stock.max_len, ensemble.within)
        signature = self._sign(plan)
        if self.threshold is not None:
            self.threshold.check(signature)
        device = next(models[0].parameters()).device
        reranker = Reranker(self._settings, torch.get_num_threads(), str(device), clean=False)
        reranker.load_models()

        engine: Engine
        if reason := engines.why_stock(
            ensemble, models, plan, args, peculiarity(stock, generation)
        ):
            logger.info("decoding with fairseq's generator, because %s", reason)
            engine = engines.stock_engine(ensemble, models, generation, blank_model, build)
        else:
            logger.info("decoding with the fast decoder")
            engine = engines.fast_engine(ensemble, models, str(args.mbr_precision))
        logger.info("signature: %s", signature)

        budget = None if args.mbr_memory is None else args.mbr_memory * 1e9
        scheduler = Scheduler(engine, device, args.max_tokens or DEFAULT_MAX_TOKENS, budget)
        features = None
        if names := self._model_features:
            weights = self._settings.member_weights
            features = ModelFeatures(names, scheduler, plan.candidates, weights)
        generator = PosteriorSequenceGenerator(
            scheduler,
            plan,
            reranker,
            threshold=self.threshold,
            text=self.text,
            # On a CPU, searching and reranking would only compete for the same cores.
            overlap=device.type == "cuda" and not reason,
            model_features=features,
            script_is_guessed=self._script is None,
        )
        reads_text = "source" in self.dictionaries
        return TaskDecoder(
            self._task, models, stock, generator, signature, self.checkpoints, reads_text
        )

    def scoring_files(self) -> list[str]:
        """The local models and the user's own functions that the results depend on."""
        settings, named = self._settings, [getattr(self._args, "lm_path", None)]
        for option in UTILITY_OPTIONS:
            if option.endswith("_model") and settings.depends_on(option):
                model = getattr(settings, option)
                named += [model, model.rpartition(":")[0]]  # BERTScore's may end in :LAYER
        for name in (*(term.name for term in settings.terms), *settings.feature_names):
            if is_users_function(name):
                named.append(getattr(sys.modules.get(name.partition(":")[0]), "__file__", None))
        return [path for path in dict.fromkeys(named) if path and os.path.exists(path)]

    def _as_in_training(self) -> tuple[Any, Any]:
        """The source and target dictionaries whose checksums training stored."""
        if isinstance(self._task, MultilingualTranslationTask):
            first = next(iter(self._task.dicts.values()))
            return first, first
        target = self.dictionaries["target"]
        return self.dictionaries.get("source", target), target

    def _sign(self, plan: SearchPlan) -> str:
        searches, samples = len(self._ensemble.groups), plan.candidates.size
        references = searches * plan.references.size if plan.references else None
        check_count(searches * samples, f"{searches} searches with --beam {samples}")
        check_count(references or 0, f"{searches} searches with --mbr-reference-samples")
        task, precision = self._args.mbr_task, str(self._args.mbr_precision)
        signature = build_signature(
            self._settings,
            members=searches,
            samples=samples,
            references=references,
            provenance={
                "task": None if task == DEFAULT_TASK else task,
                **self._ensemble.provenance,
                **plan.provenance(),
                "precision": None if precision == "float32" else precision,
                "seed": self._args.seed,
            },
        )
        if rule := self._settings.fitted_rule:
            rule.check_search(signature)
            rule.check_sizes({"M": searches, "N": samples, "refs": references})
        return signature
