"""IVON training and uncertainty-aware MBR decoding for stock fairseq."""

import importlib
import sys

# `--user-dir` imports this file, and must register our optimizer and task. `wumbr rerank` imports
# it too, and must not wait for fairseq. If fairseq comes later, the start-up hook registers them.
if "fairseq" in sys.modules:
    importlib.import_module("fairseq_wumbr.plugin")
