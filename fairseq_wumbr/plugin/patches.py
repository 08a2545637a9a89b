"""The table of our patches to fairseq: what is changed, why, and which test covers it.

fairseq has no extension point that can draw weights around a forward pass, or put our search under
a user's own task. So the functions below are wrapped or replaced in memory. No file of fairseq is
changed.

Two kinds of change are not rows of this table:

- Those that let fairseq 0.12.2 run on current Python and torch, or that load this plugin for our
  flags, must come first. Their table is `REPAIRS` in `support/fairseq_wumbr_hook/__init__.py`.
- Temporary patches, and patches to objects that we create, are applied by another patch's code,
  whose row mentions them. Likewise, `generation/stock_engine.py` replaces
  the sampling, the n-gram blocking and the encoding of the generators that it builds.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, wraps
from types import ModuleType
from typing import Any

from fairseq import checkpoint_utils, options
from fairseq.data.multilingual.multilingual_data_manager import MultilingualDatasetManager
from fairseq.distributed import utils as distributed_utils
from fairseq.hub_utils import GeneratorHubInterface
from fairseq.models import distributed_fairseq_model
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase
from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from fairseq.trainer import Trainer

from fairseq_wumbr.core.errors import exit_on_error
from fairseq_wumbr.plugin import language_tags, loading, unused_gpu
from fairseq_wumbr.plugin.generation import command_line, hub
from fairseq_wumbr.plugin.training import (
    modes,
    optimizer,
    resuming,
    saving,
    settings,
    starting_point,
    train_step,
)
from fairseq_wumbr.posterior import shadow_weights


@dataclass(frozen=True)
class Patch:
    """A change to the attribute `name` of `owner`, which is a module, a class or one object.

    With `wrapper`, a call `owner.name(...)` becomes `wrapper(stock, ...)`, where `stock` is the
    function that was there before. A class's method gets `self` after `stock`. One object's method
    does not, since `stock` is then bound to it. Without `wrapper`, `replacement` takes the
    attribute's place.

    `test` is a file below `tests/`, optionally followed by `::` and a test's name.
    """

    owner: Any
    name: str
    why: str
    test: str
    wrapper: Callable[..., Any] | None = None
    replacement: Any = None


def install(patches: Iterable[Patch]) -> None:
    """Apply `patches` in order. Of two that wrap the same function, the later is called first."""
    for patch in patches:
        if patch.wrapper is None:
            setattr(patch.owner, patch.name, patch.replacement)
        else:
            setattr(patch.owner, patch.name, _wrapped(patch.owner, patch.name, patch.wrapper))


def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(owner, ModuleType | type):
        stock = getattr(owner, name)
    else:
        # Start from the class's method, so that a task which serves two runs is not wrapped twice.
        stock = getattr(type(owner), name).__get__(owner)

    @wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return wrapped


class _AliasOfCfg:
    """Makes `task.args` mean `task.cfg`. Unlike a property, it lets a subclass set `self.args`."""

    def __get__(self, task: Any, kind: type) -> object:
        return self if task is None else task.cfg


def _attach_ivon(
    init: Callable[..., None], trainer: Any, cfg: Any, *args: Any, **kwargs: Any
) -> None:
    if not modes.uses_ivon(cfg):
        init(trainer, cfg, *args, **kwargs)
        return
    with exit_on_error():
        modes.check_modes(cfg)  # hydra loads the plugin too late for `call_main` to do it
        init(trainer, cfg, *args, **kwargs)
        trainer.wumbr_launch = starting_point.command_checksum(trainer.cfg)
        settings.start(trainer)
    shadow_weights.freeze_shadows(trainer.get_model())
    install(in_an_ivon_run(trainer))


#: Installed when the plugin is imported.
AT_IMPORT = [
    # Loading checkpoints
    Patch(
        checkpoint_utils,
        "load_checkpoint_to_cpu",
        wrapper=loading.refuse_code_in_settings,
        why="fairseq passes some of a checkpoint's settings to `eval`, so a file could run code.",
        test="plugin/training/test_loading.py::test_no_route_runs_it",
    ),
    Patch(
        checkpoint_utils,
        "load_model_ensemble_and_task",
        wrapper=loading.load_models_safely,
        why="While a model is built, `eval` in fairseq's modules accepts only literals. If that"
        " fails, the error names the checkpoint, which fairseq's does not.",
        test="plugin/training/test_loading.py",
    ),
    Patch(
        checkpoint_utils,
        "torch",
        replacement=loading.TorchWithCachedLoad(),
        why="Our checks have just read the checkpoint, and fairseq would read it a second time.",
        test="plugin/generation/test_read_once.py::test_each_file_is_unpickled_once",
    ),
    # Decoding with fairseq-generate and fairseq-interactive
    Patch(
        options,
        "add_generation_args",
        wrapper=command_line.add_mbr_flags,
        why="Our flags must exist without --task. That parser's `parse_known_args` then puts"
        " `translation_mbr` around the user's task, if a flag asks for MBR.",
        test="plugin/generation/test_generate.py",
    ),
    # Decoding with the hub interface
    Patch(
        checkpoint_utils,
        "load_model_ensemble_and_task",
        wrapper=hub.remember_checkpoints,
        why="A hub interface keeps neither its checkpoints' paths nor our keywords. It is too late"
        " to wrap `from_pretrained`, which is already running when its `user_dir` imports us.",
        test="plugin/generation/test_hub.py::test_options_count_in_either_call",
    ),
    Patch(
        GeneratorHubInterface,
        "generate",
        wrapper=hub.generate_with_mbr,
        why="fairseq ignores keywords that it does not know, such as `mbr_aggregation`.",
        test="plugin/generation/test_hub.py::test_no_option_is_ignored",
    ),
    *(
        Patch(
            GeneratorHubInterface,
            method,
            wrapper=hub.mark_default_beam,
            why="A rule may set the beam size only if the caller did not.",
            test="plugin/generation/test_default_search.py::test_python_gets_the_rules_search_too",
        )
        for method in ("translate", "sample")
    ),
    # Training and decoding alike
    Patch(
        TranslationFromPretrainedBARTTask,
        "args",
        replacement=_AliasOfCfg(),
        why="mBART's task crashes: it reads `self.args`, which its base class renamed `self.cfg`.",
        test="plugin/generation/test_tasks.py::test_the_two_engines_agree",
    ),
    Patch(
        MultilingualDatasetManager,
        "add_args",
        wrapper=language_tags.add_data_tags_flag,
        why="NLLB-200's commands have a flag that only a branch of fairseq knows.",
        test="plugin/generation/test_releases.py::test_nllb_can_be_fine_tuned",
    ),
    Patch(
        TranslationMultiSimpleEpochTask,
        "__init__",
        wrapper=language_tags.append_data_tags,
        why="NLLB-200 has three more symbols than the task would give its dictionary.",
        test="plugin/generation/test_releases.py::test_nllb_decodes",
    ),
    # Training
    Patch(
        Trainer,
        "__init__",
        wrapper=unused_gpu.warn_before_training,
        why="fairseq trains on the CPU without a word if torch cannot use the machine's GPU.",
        test="plugin/generation/test_unused_gpu.py",
    ),
    Patch(
        options,
        "add_optimization_args",
        wrapper=optimizer.list_flags_in_help,
        why="fairseq prints --help before it adds the chosen optimizer's flags.",
        test="plugin/training/test_modes.py",
    ),
    Patch(
        distributed_utils,
        "call_main",
        wrapper=modes.check_and_launch,
        why="A mode that IVON cannot serve should be refused once, before the workers start.",
        test="plugin/training/test_modes.py",
    ),
    Patch(
        Trainer,
        "__init__",
        wrapper=_attach_ivon,
        why="An optimizer sees neither the model nor the forward pass, and a task of our own would"
        " rule out all others. So under --optimizer ivon, this installs `in_an_ivon_run`.",
        test="plugin/training/test_updates.py",
    ),
    Patch(
        checkpoint_utils,
        "load_checkpoint",
        wrapper=starting_point.guarded_start,
        why="A mistyped --restore-file, or a requeued job with --reset-*, would overwrite a run.",
        test="plugin/training/test_mistakes.py",
    ),
    Patch(
        checkpoint_utils,
        "verify_checkpoint_directory",
        wrapper=saving.check_save_dir,
        why="fairseq's traceback does not say that --save-dir is at fault.",
        test="plugin/training/test_failures.py::test_a_save_dir_that_cannot_be_written",
    ),
    Patch(
        TransformerEncoderLayerBase,
        "_load_from_state_dict",
        wrapper=shadow_weights.load_without_shadows,
        why="fairseq 0.12.2 saves copies of the encoder's weights, which later versions refuse.",
        test="plugin/training/test_shadows.py",
    ),
]


def in_an_ivon_run(trainer: Any) -> list[Patch]:
    """The patches of one run. Methods are wrapped on its trainer and task, not on their classes."""
    return [
        Patch(
            trainer,
            "get_train_iterator",
            wrapper=partial(settings.settle_with_data, trainer),
            why="The defaults depend on the corpus and the batches.",
            test="plugin/training/test_defaults.py",
        ),
        Patch(
            trainer,
            "_build_optimizer",
            wrapper=partial(optimizer.build_and_bind, trainer),
            why="IVON needs the weights' names, the seed and the other ranks.",
            test="plugin/training/test_distributed.py",
        ),
        Patch(
            trainer.task,
            "train_step",
            wrapper=partial(train_step.sampled_train_step, trainer),
            why="The forward and backward pass must run at a draw, not at the mean.",
            test="plugin/training/test_updates.py",
        ),
        Patch(
            trainer,
            "zero_grad",
            wrapper=partial(train_step.discard_draws, trainer),
            why="When fairseq drops a batch's gradient, its Hessian estimate must go too.",
            test="plugin/training/test_updates.py",
        ),
        Patch(
            trainer.task,
            "optimizer_step",
            wrapper=partial(train_step.DiagnosticsLog().optimizer_step, trainer),
            why="The log should show whether a posterior is being learned.",
            test="plugin/training/test_updates.py",
        ),
        Patch(
            trainer,
            "train_step",
            wrapper=partial(train_step.checked_update, trainer),
            why="The settings must be final by now, and a divergence should name IVON's flags.",
            test="plugin/training/test_failures.py",
        ),
        Patch(
            trainer,
            "valid_step",
            wrapper=partial(train_step.explained_step, trainer),
            why="A divergence can first show in validation.",
            test="plugin/training/test_failures.py",
        ),
        Patch(
            trainer,
            "state_dict",
            wrapper=partial(saving.state_with_posterior, trainer),
            why="A checkpoint needs the fp32 mean, the dictionaries and the count of --patience.",
            test="plugin/training/test_resuming.py",
        ),
        Patch(
            trainer,
            "save_checkpoint",
            wrapper=partial(saving.save_and_warn, trainer),
            why="A user should know if the variances have not been learned yet.",
            test="plugin/training/test_modes.py",
        ),
        Patch(
            trainer,
            "load_checkpoint",
            wrapper=partial(resuming.load_checkpoint, trainer),
            why="fairseq checks only the weights' shapes, and trains on past a limit once reached.",
            test="plugin/training/test_resuming.py",
        ),
        Patch(
            checkpoint_utils,
            "torch_persistent_save",
            replacement=saving.save_whole,
            why="fairseq retries a failed write at the end of the same file, and keeps the result.",
            test="plugin/training/test_failures.py",
        ),
        Patch(
            checkpoint_utils,
            "PathManager",
            replacement=saving.AtomicPathManager,
            why="fairseq overwrites checkpoint_last.pt in place, so a kill would destroy it.",
            test="plugin/training/test_failures.py",
        ),
        Patch(
            distributed_fairseq_model,
            "DistributedDataParallel",
            replacement=modes.data_parallel,
            why="fairseq always names a GPU, which torch refuses for a model on the CPU.",
            test="plugin/training/test_distributed.py",
        ),
    ]
