"""The only code that imports fairseq. Importing it registers the optimizer, flags and task."""

import fairseq_wumbr.plugin.training  # noqa: F401
