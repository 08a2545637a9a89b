"""Whether `--mbr-precision` can be honoured here, and whether it will pay."""

import logging

import torch
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError

logger = logging.getLogger(__name__)

# The instructions that make each precision fast, and the function of torch.cpu that looks for them.
INSTRUCTIONS = {
    "bfloat16": ("AVX-512 BF16", "_is_avx512_bf16_supported"),
    "int8": ("AVX-512 VNNI", "_is_vnni_supported"),
}


def check_precision(precision: str, weight: Tensor) -> None:
    """`weight` is one of the model's."""
    if precision == "float32":
        return
    if weight.device.type != "cpu":
        raise WumbrError(
            f"--mbr-precision {precision} is for a CPU; add --cpu, or replace it by --fp16"
        )
    if weight.dtype != torch.float32:
        raise WumbrError(f"--mbr-precision {precision} cannot go with --fp16; drop one of them")
    name, probe = INSTRUCTIONS[precision]
    if not getattr(torch.cpu, probe)():
        logger.warning(
            "this CPU lacks %s, so --mbr-precision %s will be slower than float32; drop the flag",
            name,
            precision,
        )
