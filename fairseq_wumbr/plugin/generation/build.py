"""Builds the generator from a task, checkpoints and flags, for the commands and Python."""

import logging
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from fairseq.sequence_generator import SequenceGenerator, SequenceGeneratorWithAlignment
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask

from fairseq_wumbr.core.consistency import check_checkpoints
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.pool import check_count
from fairseq_wumbr.core.scripts import Script, script_of_language
from fairseq_wumbr.decoding.engine import Engine
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search import Vocabulary
from fairseq_wumbr.formats.fitted_files import load_threshold
from fairseq_wumbr.mbr import builtin_rule
from fairseq_wumbr.mbr.reranker import Reranker
from fairseq_wumbr.mbr.signature import build_signature
from fairseq_wumbr.plugin.dictionaries import task_dictionaries
from fairseq_wumbr.plugin.generation import engines
from fairseq_wumbr.plugin.generation.checkpoints import check_dictionaries, identify
from fairseq_wumbr.plugin.generation.detokenizer import Detokenizer, target_script
from fairseq_wumbr.plugin.generation.flags import (
    DEFAULT_TASK,
    parse_member_weights,
    plain_mbr_flag,
    read_settings,
    signature_fields,
)
from fairseq_wumbr.plugin.generation.generator import PosteriorSequenceGenerator, plan_ensemble
from fairseq_wumbr.plugin.generation.imported_task import ImportedTask
from fairseq_wumbr.plugin.generation.model_features import ModelFeatures, model_feature_names
from fairseq_wumbr.plugin.generation.search_plan import (
    NO_STRATEGY,
    SearchPlan,
    check_search_flags,
    read_search_plan,
)
from fairseq_wumbr.plugin.generation.stock_engine import NO_SAMPLING, Build
from fairseq_wumbr.plugin.loading import read_once
from fairseq_wumbr.plugin.unused_gpu import warn_of_unused_gpu
from fairseq_wumbr.utilities.catalogue import UTILITY_OPTIONS, is_users_function

logger = logging.getLogger(__name__)

# What fairseq-generate takes when --max-tokens is not given.
DEFAULT_MAX_TOKENS = 12000


class Setup:
    """Builds the generator in two stages, so that most mistakes are found before models load.

    The constructor reads and checks the flags and files. `generator` is called once fairseq has
    loaded the models. `args` has our flags after `complete_search`, and also `mbr_task`, `data`,
    `seed`, `max_tokens` and `post_process`.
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
        self._settings = read_settings(args, member_weights=self._ensemble.group_weights)
        self._script = target_script(task, args, self.dictionaries["target"])
        self._languages = None
        if isinstance(task, ImportedTask) and task.model.settings.language_tags:
            self._languages = "-".join(task.languages)
            self._script = script_of_language(task.languages[1]) or Script.SPACED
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
        self.detokenizer = Detokenizer(self.dictionaries, args.post_process)
        self.threshold = None if args.mbr_abstain is None else load_threshold(args.mbr_abstain)
        self._model_features = model_feature_names(self._settings, searches)
        self.checkpoints = [identify(path) for path in paths]
        check_checkpoints(self._settings.fitted_rule, self.threshold, self.checkpoints)

    def generator(
        self,
        models: Sequence[Any],
        generation: dict[str, Any],
        blank_model: engines.BlankModel,
        extra: dict[str, Any] | None = None,
    ) -> PosteriorSequenceGenerator:
        """`generation` has fairseq's flags, and `extra` further arguments for its generator."""
        ensemble, models = self._ensemble, list(models)
        args = Namespace(**{**vars(self._args), "mbr_reference_samples": self._references})

        def build(members: list[Any], flags: Namespace) -> Any:
            more = {} if extra is None else {"extra_gen_cls_kwargs": dict(extra)}
            return self._task.build_generator(members, flags, **more)

        check_search_flags(generation, args)
        stock = _own_generator(build, models, generation, args.mbr_task)
        self.detokenizer.leave_out(_tag_symbols(self._task, stock))
        vocabulary = Vocabulary(stock.vocab_size, stock.pad, stock.unk, stock.eos)
        plan = read_search_plan(
            generation, args, vocabulary, stock.max_len, ensemble.member_weights
        )
        if isinstance(self._task, ImportedTask):
            own_limit = self._task.model.settings.generation.max_len_b
            plan = replace(plan, forced_tokens=len(self._task.tags.forced), own_limit=own_limit)
        signature = self._sign(plan)
        if self.threshold is not None:
            self.threshold.check(signature)
        device = next(models[0].parameters()).device
        reranker = Reranker(self._settings, torch.get_num_threads(), str(device), clean=False)
        if device.type == "cuda":  # so that the scheduler sees how much memory they leave
            reranker.load_models()

        engine: Engine
        task_reason = engines.customisation(stock, generation)
        if reason := engines.why_stock(ensemble, models, plan, args, task_reason):
            logger.info("decoding with fairseq's generator, because %s", reason)
            engine = engines.stock_engine(ensemble, models, generation, blank_model, build)
        else:
            logger.info("decoding with the fast decoder")
            engine = engines.fast_engine(ensemble, models, str(args.mbr_precision))
        logger.info("signature: %s", signature)

        budget = None if args.mbr_memory is None else args.mbr_memory * 1e9
        scheduler = Scheduler(engine, device, args.max_tokens or DEFAULT_MAX_TOKENS, budget)
        # A download may take long. By now the weights are safe from a change to their file.
        reranker.load_models()
        features = None
        if names := self._model_features:
            weights = self._settings.member_weights
            features = ModelFeatures(names, scheduler, plan.candidates, weights, plan.forced_tokens)
        return PosteriorSequenceGenerator(
            stock,
            scheduler,
            plan,
            reranker,
            detokenizer=self.detokenizer,
            model_features=features,
            threshold=self.threshold,
            signature=signature,
            # On a CPU, searching and reranking would only compete for the same cores.
            overlap=device.type == "cuda" and not reason,
            script_is_guessed=self._script is None,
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
        """The run's signature. Refuses a rule that was fitted on another search."""
        searches, samples = len(self._ensemble.groups), plan.candidates.size
        references = searches * plan.references.size if plan.references else None
        check_count(searches * samples, f"{searches} searches with --beam {samples}")
        check_count(references or 0, f"{searches} searches with --mbr-reference-samples")
        task = self._args.mbr_task
        signature = build_signature(
            self._settings,
            members=searches,
            samples=samples,
            references=references,
            provenance={
                "task": None if task == DEFAULT_TASK else task,
                "languages": self._languages,
                **self._ensemble.provenance,
                **plan.provenance(),
                **signature_fields(self._args),
                "seed": self._args.seed,
            },
        )
        if rule := self._settings.fitted_rule:
            rule.check_search(signature)
            rule.check_sizes({"M": searches, "N": samples, "refs": references})
        return signature


def _own_generator(build: Build, models: list[Any], generation: Any, task: str) -> Any:
    """The generator that the task builds for these flags. Refuses a task that ignores one."""
    if not all(hasattr(model, "encoder") and hasattr(model, "decoder") for model in models):
        raise WumbrError(f"MBR needs a model with an encoder and a decoder, unlike --task {task}'s")
    try:
        generator = build(models, Namespace(**{**generation, **NO_SAMPLING}))
    except (ValueError, Warning) as error:  # speech_to_text raises both
        raise WumbrError(f"--task {task}: {error}") from None
    if not isinstance(generator, SequenceGenerator):
        raise WumbrError(
            f"--mbr-aggregation cannot serve --task {task}, whose {type(generator).__name__} is no"
            " SequenceGenerator; drop one of them"
        )
    ignored = []
    if not engines.has_own_search(generator):
        ignored = [name for name, off in NO_STRATEGY.items() if generation.get(name, off) != off]
    if generation["print_alignment"] and not isinstance(generator, SequenceGeneratorWithAlignment):
        ignored.append("print_alignment")
    if generation["lm_path"] and generator.lm_model is None:
        ignored.append("lm_path")
    if ignored:
        raise WumbrError(f"--task {task} ignores {spelled(ignored[0])}; drop the flag")
    if generation["sampling"] and engines.has_own_search(generator):
        raise WumbrError(f"--task {task} has its own search, which cannot sample; drop --sampling")
    return generator


def _tag_symbols(task: Any, generator: Any) -> set[str]:
    """What the task strips from its output, and the tags of all its other languages."""
    symbols = {generator.tgt_dict[token] for token in generator.symbols_to_strip_from_output}
    for language in getattr(task, "langs", None) or ():
        symbols |= {f"__{language}__", f"[{language}]"}
    return symbols
