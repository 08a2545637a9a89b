"""IVON in `fairseq-train`. Importing this registers the optimizer and patches the Trainer."""

from fairseq_wumbr.plugin.training import optimizer  # noqa: F401
from fairseq_wumbr.plugin.training.shadows import accept_shadow_keys
from fairseq_wumbr.plugin.training.trainer import patch_trainer

patch_trainer()
accept_shadow_keys()
