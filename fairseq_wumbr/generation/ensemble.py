"""Goes once tests/posterior/test_members.py imports `plan_ensemble` from its new place."""

from fairseq_wumbr.plugin.generation.generator import plan_ensemble  # noqa: F401
