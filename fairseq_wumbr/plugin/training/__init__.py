"""IVON in `fairseq-train`. Importing this registers the optimizer and patches the Trainer."""

from fairseq_wumbr.plugin.loading import guard_loading
from fairseq_wumbr.plugin.training.optimizer import list_flags_in_help
from fairseq_wumbr.plugin.training.shadow_patches import accept_shadow_keys
from fairseq_wumbr.plugin.training.trainer import patch_trainer

list_flags_in_help()
patch_trainer()
accept_shadow_keys()
guard_loading()
