"""The only code that imports fairseq.

Importing this package registers the optimizer `ivon` and the task `translation_mbr` in fairseq's
usual way, and installs the patches that `patches.py` lists.
"""

from fairseq_wumbr.plugin import patches
from fairseq_wumbr.plugin.generation import task  # noqa: F401

patches.install(patches.AT_IMPORT)
