"""Lets stock fairseq 0.12.2 run on current Python and torch, without editing it.

`import fairseq` fails before `--user-dir` is read, so `fairseq_wumbr.pth` calls `install` when
Python starts. Every program in the environment pays for this file, so it imports nothing new
and waits for one of the modules in `REPAIRS`. `WUMBR_NO_HOOK=1` switches it off.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost more than the rest of the hook
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

# For each module, the function in `repairs.py` that runs around its import. That function says why.
# The plugin's own patches are listed in `fairseq_wumbr/plugin/patches.py`.
REPAIRS = {
    "hydra.conf": "hashable_classes",
    "hydra.core.plugins": "legacy_finders",
    "hydra._internal.utils": "plain_tracebacks",
    "fairseq.dataclass.configs": "hashable_classes",
    "fairseq.models.transformer.transformer_config": "hashable_classes",
    "fairseq.modules.transformer_layer": "plain_encoder_layers",
    "fairseq.utils": "resolve_user_dir",
    "fairseq.hub_utils": "notice_hub_keywords",
    "fairseq": "finish_fairseq",
}


class Finder:
    """Finds nothing itself: it asks the other finders, and wraps the loader that they give."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        # hydra has a pytest plugin, so pytest's own finder would import it before we could.
        if type(sys.meta_path[0]).__name__ == "AssertionRewritingHook":
            sys.meta_path.sort(key=lambda finder: finder is not self)
        if name not in REPAIRS:
            return None
        from fairseq_wumbr_hook import repairs

        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        return repairs.repaired(specs, getattr(repairs, REPAIRS[name]))


def install() -> None:
    switched_off = os.environ.get("WUMBR_NO_HOOK", "") not in ("", "0")
    if not switched_off and not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Finder())
