"""Names a checkpoint by its weights, for the pool file."""

from pathlib import Path

from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.posterior.checkpoint import Reader, read_checkpoint
from fairseq_wumbr.posterior.learned import fingerprint
from fairseq_wumbr.posterior.shadow_weights import drop_shadows


def identify(path: str, read: Reader = read_checkpoint) -> CheckpointId:
    """The same for `checkpoint_last.pt` and the epoch's file, and for an exported copy.

    The name leaves out all but the last folder, since pool files are passed on.
    """
    weights = drop_shadows(read(path)["model"])
    # Half precision, so that `wumbr export --half` changes nothing.
    heads = (weights[name].reshape(-1)[:256].half() for name in sorted(weights) if "weight" in name)
    return CheckpointId("/".join(Path(path).absolute().parts[-2:]), f"{fingerprint(heads):08x}")
