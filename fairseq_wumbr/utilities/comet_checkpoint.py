"""Finds a COMET model on disk or on the Hugging Face hub, and loads it without running its pickle.

COMET's own loader leaves that to Lightning, whose releases before 2.6 unpickle anything. It also
lets weights that the checkpoint lacks stay random. So we read the file and build the model.
"""

import inspect
import pickle
from pathlib import Path
from typing import Any

import torch

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.pretrained import first_line, keeping_root_logger, loading


class _Unused:
    """Stands for a class that a checkpoint names, but that scoring does not need."""


# Lightning before 1.5 keyed each callback's state by the callback's class.
_OLD_CALLBACKS: list[Any] = [
    (_Unused, "pytorch_lightning.callbacks.early_stopping.EarlyStopping"),
    (_Unused, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"),
]


def load_comet(name: str) -> Any:
    """Return the `CometModel`, on the CPU and in evaluation mode.

    `name` is a hub name, a folder with `hparams.yaml` and `checkpoints/model.ckpt`, or a checkpoint
    file whose `hparams.yaml` is one folder up, as `comet-train` leaves it.
    """
    with loading("COMET", name):
        return _build(_import_model_classes(), *_locate(name))


def _import_model_classes() -> dict[str, Any]:
    with keeping_root_logger():
        from comet.models import str2model
    return str2model


def _locate(name: str) -> tuple[Path, Path]:
    """The paths of `hparams.yaml` and of the checkpoint."""
    from huggingface_hub import snapshot_download

    # Not resolved: in the hub's cache both files are links into a folder of blobs.
    path = Path(name).absolute()
    if path.is_file():
        return path.parent.parent / "hparams.yaml", path
    files = ["hparams.yaml", "checkpoints/model.ckpt"]
    if not path.is_dir():
        try:
            path = Path(snapshot_download(name, allow_patterns=files))
        except (OSError, ValueError) as error:
            raise WumbrError(
                "there is no such file or folder, and the Hugging Face hub did not supply it "
                f"({first_line(error)}); check the name, or name a local copy"
            ) from None
    return path / files[0], path / files[1]


def _build(classes: dict[str, Any], hparams_path: Path, checkpoint_path: Path) -> Any:
    import yaml

    hparams = yaml.safe_load(hparams_path.read_bytes())
    if not isinstance(hparams, dict) or hparams.get("class_identifier") not in classes:
        raise WumbrError(f"{hparams_path} needs a class_identifier, one of {', '.join(classes)}")
    model_class = classes[hparams["class_identifier"]]

    checkpoint = _read(checkpoint_path)

    # As in COMET, the checkpoint's own settings count and hparams.yaml has one say besides the
    # class: it marks the models that name sparsemax but were trained with softmax.
    settings = {**checkpoint["hyper_parameters"], "load_pretrained_weights": False}
    if hparams.get("layer_transformation") == "sparsemax_patch":
        settings["layer_transformation"] = "softmax"
    # Whether the training machine was offline says nothing about this one.
    settings.pop("local_files_only", None)
    accepted = inspect.signature(model_class).parameters
    model = model_class(**{key: value for key, value in settings.items() if key in accepted})

    # Not strict: older releases of transformers saved buffers and a pooler that are gone.
    weights = checkpoint["state_dict"]
    missing = [key for key, _ in model.named_parameters() if key not in weights]
    if missing:
        raise WumbrError(f"{checkpoint_path} lacks {len(missing)} weights, such as {missing[0]}")
    model.load_state_dict(weights, strict=False)
    return model.eval().requires_grad_(False)


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream, torch.serialization.safe_globals(_OLD_CALLBACKS):
        try:
            checkpoint = torch.load(stream, map_location="cpu", weights_only=True)
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError):
            raise WumbrError(
                "its checkpoint is damaged, or holds objects that could run code when loaded"
            ) from None
    if not isinstance(checkpoint, dict) or not {"hyper_parameters", "state_dict"} <= set(
        checkpoint
    ):
        raise WumbrError(f"{path} is not a checkpoint that COMET saved")
    return checkpoint
