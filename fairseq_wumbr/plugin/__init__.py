"""The only code that imports fairseq. Importing it registers the optimizer, flags and task."""

from fairseq_wumbr.plugin import generation, mbart, training  # noqa: F401

mbart.repair_task()
