"""The limit of `wumbr tune` that examples/stages/check.py reads."""

from fairseq_wumbr.cli.tune import MAX_HYPOTHESES

__all__ = ["MAX_HYPOTHESES"]
