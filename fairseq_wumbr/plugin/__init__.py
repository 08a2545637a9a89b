"""The only code that imports fairseq. Importing it registers the optimizer, flags and task."""

from fairseq_wumbr.plugin import generation, mbart, read_once, training, unused_gpu  # noqa: F401
from fairseq_wumbr.plugin.generation import hub

mbart.repair_task()
read_once.install()
unused_gpu.install()
hub.install()  # last, so that it admits a checkpoint before the guarded loader sees it
