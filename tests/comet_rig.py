"""Tiny random COMET models, which the real library loads."""

import json
from pathlib import Path

import torch
import yaml

PIECES = 8000


def save_encoder(folder):
    from huggingface_hub import hf_hub_download
    from transformers import XLMRobertaConfig

    # Only the commonest pieces: each model that is built would take a second to load them all.
    path = hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json")
    tokenizer = json.loads(Path(path).read_bytes())
    del tokenizer["model"]["vocab"][PIECES - 1 : -1]
    tokenizer["added_tokens"][-1]["id"] = PIECES - 1  # <mask>
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    XLMRobertaConfig(
        vocab_size=PIECES,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=66,  # so that a long text is truncated
        initializer_range=0.5,
    ).save_pretrained(folder)
    return folder


def build(folder, encoder, kind="regression_metric", **settings):
    """Make a model, and save it as COMET-22 is: by Lightning 1.8, with a stale buffer."""
    from comet.models import str2model

    torch.manual_seed(0)
    if kind != "ranking_metric":
        settings["hidden_sizes"] = [12, 6]
    model = str2model[kind](
        encoder_model="XLM-RoBERTa",
        pretrained_model=str(encoder),
        load_pretrained_weights=False,
        **settings,
    )
    if model.layerwise_attention:
        for weight in model.layerwise_attention.scalar_parameters:
            weight.data.normal_()
    hparams = {**model.hparams, "class_identifier": kind}
    del hparams["load_pretrained_weights"], hparams["local_files_only"]
    stale = {"encoder.model.embeddings.position_ids": torch.arange(66)[None]}
    checkpoint = {
        "pytorch-lightning_version": "1.8.3.post1",
        "state_dict": {**model.state_dict(), **stale},
        "hparams_name": "kwargs",
        "hyper_parameters": hparams,
    }
    (folder / "checkpoints").mkdir(parents=True)
    torch.save(checkpoint, folder / "checkpoints/model.ckpt")
    (folder / "hparams.yaml").write_text(yaml.safe_dump(hparams))
    return model


def cached_on_the_hub(name, cache, monkeypatch):
    """Go offline, and return the folder in `cache` where a download of `name` would be."""
    from huggingface_hub import constants

    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(40 * "a")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    # Sessions made earlier do not know that we are offline.
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", offline)
    return repository / "snapshots" / (40 * "a")


def offline(*_args, **_kwargs):
    from huggingface_hub.errors import OfflineModeIsEnabled

    raise OfflineModeIsEnabled
