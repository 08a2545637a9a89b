"""IVON in `fairseq-train`. Importing this registers the optimizer and patches the Trainer."""

from fairseq_wumbr.plugin.training import optimizer  # noqa: F401
from fairseq_wumbr.plugin.training.trainer import patch_trainer

patch_trainer()
