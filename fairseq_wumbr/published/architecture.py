"""Reads a model's `config.json`, and finds the flags of the fairseq Transformer that equals it."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.published.repository import Repository

SUPPORTED = "BART, mBART, mBART-50, M2M-100, dense NLLB and FSMT"


@dataclass(frozen=True)
class Family:
    """What transformers fixes for one `model_type`."""

    pre_norm: bool
    #: Learned positions come with a layer norm after the embeddings. The others are sinusoids.
    learned_positions: bool
    #: The values of what `config.json` leaves out.
    defaults: dict[str, Any]


_BART = {"activation_function": "gelu", "scale_embedding": False, "forced_eos_token_id": 2}
_M2M = {"activation_function": "relu", "scale_embedding": True}
_FSMT = {
    **_M2M,
    "tie_word_embeddings": False,
    "forced_eos_token_id": 2,
    "max_length": 200,
    "num_beams": 5,
}
# mBART-50 has mBART's `model_type`, and NLLB has M2M-100's. They differ in their tokenizers.
FAMILIES = {
    "bart": Family(pre_norm=False, learned_positions=True, defaults=_BART),
    "mbart": Family(pre_norm=True, learned_positions=True, defaults=_BART),
    "m2m_100": Family(pre_norm=True, learned_positions=False, defaults=_M2M),
    "fsmt": Family(pre_norm=False, learned_positions=False, defaults=_FSMT),
}

# transformers' names of activation functions, and fairseq's.
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_accurate",
    "gelu_pytorch_tanh": "gelu_accurate",
    "gelu_accurate": "gelu_accurate",
}
# A fairseq dictionary always has these ids.
SPECIAL_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}

Size = Annotated[int, msgspec.Meta(ge=1)]
Layers = Annotated[int, msgspec.Meta(ge=1, le=1000)]


class Architecture(msgspec.Struct, frozen=True):
    """The entries of `config.json` that describe the network, under their own names."""

    model_type: str
    d_model: Size
    encoder_layers: Layers
    decoder_layers: Layers
    encoder_ffn_dim: Size
    decoder_ffn_dim: Size
    encoder_attention_heads: Size
    decoder_attention_heads: Size
    src_vocab_size: Size
    tgt_vocab_size: Size
    activation_function: str
    scale_embedding: bool
    max_position_embeddings: Size = 1024
    tie_word_embeddings: bool = True
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def fairseq_flags(self) -> list[str]:
        """The flags of `fairseq-train` for this network, except those that tie its embeddings."""
        flags = ["--arch=transformer"]
        for side in ("encoder", "decoder"):
            flags += [
                f"--{side}-layers={getattr(self, f'{side}_layers')}",
                f"--{side}-embed-dim={self.d_model}",
                f"--{side}-ffn-embed-dim={getattr(self, f'{side}_ffn_dim')}",
                f"--{side}-attention-heads={getattr(self, f'{side}_attention_heads')}",
            ]
            if self.family.pre_norm:
                flags.append(f"--{side}-normalize-before")
            if self.family.learned_positions:
                flags.append(f"--{side}-learned-pos")
        if self.family.learned_positions:
            flags.append("--layernorm-embedding")
        if not self.scale_embedding:
            flags.append("--no-scale-embedding")
        return [
            *flags,
            f"--activation-fn={ACTIVATIONS[self.activation_function]}",
            f"--max-source-positions={self.max_position_embeddings}",
            f"--max-target-positions={self.max_position_embeddings}",
            f"--dropout={self.dropout}",
            f"--attention-dropout={self.attention_dropout}",
            f"--activation-dropout={self.activation_dropout}",
        ]


def read_config(repository: Repository) -> dict[str, Any]:
    """`config.json` with its family's defaults. Refuses a model of any other family."""
    config, name = repository.table("config.json"), repository.name
    if config.get("auto_map"):
        raise WumbrError(
            f"{name} brings its own code (auto_map in config.json), which is never run; "
            f"`wumbr import` takes {SUPPORTED}"
        )
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise WumbrError(
            f"{name} has the model_type {config.get('model_type')!r}, which is no fairseq "
            f"Transformer; `wumbr import` takes {SUPPORTED}. For other models, sample with "
            "transformers and give the samples to `wumbr rerank`"
        )
    classes = config.get("architectures")
    if classes and not re.search(r"(ForConditionalGeneration|Model)'", str(classes)):
        raise WumbrError(
            f"{name} has the architectures {classes}, which write no text from a source; "
            "`wumbr import` takes a model for conditional generation"
        )
    if config.get("quantization_config"):
        raise WumbrError(
            f"{name} has quantised weights (quantization_config in config.json); import the "
            "original model, and translate with --precision int8"
        )
    return family.defaults | config


def read_architecture(repository: Repository, config: dict[str, Any]) -> Architecture:
    # Only FSMT has two vocabularies.
    sizes = dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), config.get("vocab_size"))
    try:
        architecture = msgspec.convert(sizes | config, Architecture)
    except msgspec.ValidationError as error:
        raise repository.damaged("config.json", error) from None
    for heads in (architecture.encoder_attention_heads, architecture.decoder_attention_heads):
        if architecture.d_model % heads:
            raise repository.damaged("config.json", f"{heads} heads do not divide d_model")
    if architecture.activation_function not in ACTIVATIONS:
        raise WumbrError(
            f"{repository.name} has the activation_function {architecture.activation_function!r}, "
            f"which fairseq lacks; `wumbr import` takes {', '.join(ACTIVATIONS)}"
        )
    for name, expected in SPECIAL_IDS.items():
        if config.get(name) not in (None, expected):
            raise WumbrError(
                f"{repository.name} has the {name} {config[name]}, and fairseq's is always "
                f"{expected}, so it cannot be imported"
            )
    return architecture
