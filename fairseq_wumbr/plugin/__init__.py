"""The only code that imports fairseq. Importing it registers the optimizer, flags and task."""

from fairseq_wumbr.plugin import generation, training  # noqa: F401
