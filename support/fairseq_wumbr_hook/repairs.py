"""What the hook changes in fairseq and hydra as they are imported, one function for each fault."""

import builtins
import functools
import importlib
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

from fairseq_wumbr_hook import user_dir

Repair = Callable[[ModuleType], AbstractContextManager[None]]


def repaired(specs: Iterator[ModuleSpec | None], repair: Repair) -> ModuleSpec | None:
    """The first of `specs` that is a plain source file, made to execute inside `repair`."""

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            with repair(module):
                super().exec_module(module)

    for spec in specs:
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = Loader(spec.loader.name, spec.loader.path)
            return spec
    return None


@contextmanager
def hashable_classes(module: ModuleType) -> Iterator[None]:
    """Python 3.11 refuses unhashable dataclass defaults, which these configs use for each other.

    The module gets builtins of its own, so `dataclasses` stays as it is for everyone else.
    """

    def build_class(*args: Any, **kwargs: Any) -> type:
        cls = builtins.__build_class__(*args, **kwargs)
        if "__hash__" not in vars(cls) and cls.__hash__ in (None, object.__hash__):
            cls.__hash__ = object.__hash__  # `@dataclass` keeps a hash that the class defines
        return cls

    if sys.version_info >= (3, 11):
        vars(module)["__builtins__"] = {**vars(builtins), "__build_class__": build_class}
    yield


@contextmanager
def legacy_finders(module: ModuleType) -> Iterator[None]:
    """hydra 1.0 loads its plugins with `find_module`, which Python 3.12 removed."""
    yield
    if sys.version_info < (3, 12) or not sys.modules["hydra"].__version__.startswith("1.0."):
        return
    loader = SimpleNamespace(load_module=importlib.import_module)
    finder = SimpleNamespace(find_module=lambda name: loader)

    def walk_packages(**kwargs: Any) -> Iterator[tuple[object, str, bool]]:
        return ((finder, found.name, found.ispkg) for found in pkgutil.walk_packages(**kwargs))

    vars(module)["pkgutil"] = SimpleNamespace(walk_packages=walk_packages)


@contextmanager
def plain_tracebacks(module: ModuleType) -> Iterator[None]:
    """hydra 1.0 prints a traceback with arguments that Python 3.10 removed, and so crashes."""
    yield
    vars(module)["print_exception"] = lambda etype, value, tb: traceback.print_exception(value)


@contextmanager
def plain_encoder_layers(module: ModuleType) -> Iterator[None]:
    """fairseq 0.12.2 runs a loaded post-norm encoder through a private kernel of torch 1.12.

    Today's torch answers a padded batch with "Mask Type should be defined". The layer's ordinary
    code computes the same thing, and is the only code in the releases before and after.
    """
    yield
    layer = module.TransformerEncoderLayerBase
    stock = layer.__init__

    @functools.wraps(stock)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        self.can_use_fastpath = False

    layer.__init__ = initialise


@contextmanager
def resolve_user_dir(module: ModuleType) -> Iterator[None]:
    """Load the plugin where a command asks for it, by our flags or by `--user-dir`."""
    yield
    stock = module.import_user_module

    @functools.wraps(stock)
    def import_user_module(args: Any) -> None:
        user_dir.import_user_module(stock, args)

    vars(module)["import_user_module"] = import_user_module


@contextmanager
def notice_hub_keywords(module: ModuleType) -> Iterator[None]:
    """The hub interface ignores keywords that it does not know, so ours must load the plugin."""
    yield
    interface = module.GeneratorHubInterface
    stock_load, stock_generate = module.from_pretrained, interface.generate

    @functools.wraps(stock_load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        user_dir.import_for_keywords(kwargs)
        return stock_load(*args, **kwargs)

    @functools.wraps(stock_generate)
    def generate(*args: Any, **kwargs: Any) -> Any:
        if user_dir.import_for_keywords(kwargs):
            return interface.generate(*args, **kwargs)  # which is now the plugin's
        return stock_generate(*args, **kwargs)

    vars(module)["from_pretrained"], interface.generate = from_pretrained, generate


@contextmanager
def finish_fairseq(module: ModuleType) -> Iterator[None]:
    """Let torch's restricted loader read fairseq's checkpoints, and register the plugin."""
    yield
    import torch

    from fairseq_wumbr_hook.plain_data import allow_plain_data

    allow_plain_data()
    # A record of one number, sent between ranks on resume.
    torch.serialization.add_safe_globals([module.distributed_utils._TensorPlaceholder])
    # If a program imported fairseq_wumbr before fairseq, --user-dir will not import it again.
    if user_dir.PLUGIN in sys.modules:
        importlib.import_module(f"{user_dir.PLUGIN}.plugin")
