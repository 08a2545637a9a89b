"""The classes in fairseq's checkpoints that torch's restricted loader does not know."""

import argparse
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from omegaconf import AnyNode, DictConfig, ListConfig
from omegaconf.base import ContainerMetadata, Metadata


def allow_plain_data() -> None:
    """Let torch unpickle these classes. None of them can run code that a file chooses."""
    # --eval-bleu leaves NumPy values in the saved meters, under module names that NumPy 2 changed.
    builders: Any = (np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0])
    allowed: list[Any] = [
        argparse.Namespace,
        # A configuration, as it is sent to the other ranks when several resume together.
        *(DictConfig, ListConfig, AnyNode, ContainerMetadata, Metadata),
        *(defaultdict, dict, list, int),
        (Any, "typing.Any"),
        # Until 2020 the trainer's meters were saved as objects. Nothing reads them any more, so a
        # plain record stands in. A file that a later fairseq saved again has their later module.
        *(
            (argparse.Namespace, f"{module}.{name}")
            for module in ("fairseq.meters", "fairseq.logging.meters")
            for name in ("AverageMeter", "TimeMeter", "StopwatchMeter")
        ),
        np.ndarray,
        np.dtype,
        *(type(np.dtype(name)) for name in ("int32", "int64", "float32", "float64")),
        *(
            (builder, f"numpy.{core}.multiarray.{builder.__name__}")
            for builder in builders
            for core in ("core", "_core")
        ),
    ]
    torch.serialization.add_safe_globals(allowed)
