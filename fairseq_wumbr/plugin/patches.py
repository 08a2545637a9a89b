"""The table of our patches to fairseq: what is changed, why, and which test covers it.

fairseq has no extension point that can draw weights around a forward pass, or put our search under
a user's own task. So the functions below are wrapped or replaced in memory. No file of fairseq is
changed.

Two kinds of change are not rows of this table:

- The repairs that let fairseq 0.12.2 be imported on current Python and torch must run before this
  package can be imported. Their table is `REPAIRS` in `support/fairseq_wumbr_hook/__init__.py`.
- A patch that lasts for one call, or concerns an object that a patch has just made, is applied by
  that patch's own code. Its row mentions it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from types import ModuleType
from typing import Any

from fairseq import checkpoint_utils, options
from fairseq.hub_utils import GeneratorHubInterface
from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask
from fairseq.trainer import Trainer

from fairseq_wumbr.plugin import loading, unused_gpu
from fairseq_wumbr.plugin.generation import command_line, hub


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
    # Training
    Patch(
        Trainer,
        "__init__",
        wrapper=unused_gpu.warn_before_training,
        why="fairseq trains on the CPU without a word if torch cannot use the machine's GPU.",
        test="plugin/generation/test_unused_gpu.py",
    ),
]
