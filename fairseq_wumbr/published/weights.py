"""Reads a published model's weights without running code, and gives them fairseq's names.

The tensors stay mapped from their files, unless they have to be converted to float32.
"""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError, is_out_of_memory
from fairseq_wumbr.published.architecture import Architecture
from fairseq_wumbr.published.repository import Repository

# In transformers' order of preference. Each may instead be an index of shards.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

SOURCE_TABLE = "encoder.embed_tokens.weight"
TARGET_TABLE = "decoder.embed_tokens.weight"
OUTPUT_TABLE = "decoder.output_projection.weight"
# fairseq takes a checkpoint without this number for one so old that it has no final layer norms.
FAIRSEQ_VERSION = 3

# Some files keep what is no weight: tables of sinusoids, and fairseq's own marks.
_NO_WEIGHT = re.compile(r"(en|de)coder\.(version|embed_positions\.(weights?|_float_tensor))")


def read_weights(repository: Repository, architecture: Architecture) -> dict[str, Tensor]:
    """A fairseq state dict in float32. Embedding tables that are equal are one tensor in it."""
    published = {
        name.removeprefix("model."): tensor
        for file in _weight_files(repository)
        for name, tensor in _read_file(repository, file).items()
    }
    bias = published.pop("final_logits_bias", None)
    if bias is not None and bias.any():
        raise WumbrError(
            f"{repository.name} has a final_logits_bias that is not zero, and fairseq's output "
            "layer has no bias, so it cannot be imported"
        )
    published |= _take_tables(repository, published, architecture.tie_word_embeddings)

    weights, converted = {}, {}
    for name, shape in _shapes(architecture):
        tensor = published.pop(name, None)
        if tensor is None or tensor.shape != shape or not tensor.is_floating_point():
            found = "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            raise WumbrError(
                f"the weights of {repository.name} do not fit its config.json: {name} should have "
                f"floats of shape {list(shape)}, and has {found}; get the model again"
            )
        if name in (SOURCE_TABLE, TARGET_TABLE, OUTPUT_TABLE):
            if id(tensor) not in converted:
                converted[id(tensor)] = _as_float32(tensor)
            weights[name] = converted[id(tensor)]
        else:
            weights[name] = _as_float32(tensor)
    for name, table in published.items():
        if name.endswith("embed_positions.weight") and not _is_sinusoidal(table):
            raise WumbrError(
                f"{repository.name} has changed the fixed sinusoids in {name}, which fairseq "
                "computes for itself, so it cannot be imported"
            )
    if unknown := [name for name in published if not _NO_WEIGHT.fullmatch(name)]:
        raise WumbrError(
            f"{repository.name} has the weight {unknown[0]}, for which its config.json has no "
            "place, so it cannot be imported"
        )

    for side in ("encoder", "decoder"):
        weights[f"{side}.version"] = torch.tensor([float(FAIRSEQ_VERSION)])
        if not architecture.family.learned_positions:
            weights[f"{side}.embed_positions._float_tensor"] = torch.zeros(1)
    return weights


def _weight_files(repository: Repository) -> list[str]:
    for file in WEIGHT_FILES:
        if repository.find(file):
            return [file]
        index = f"{file}.index.json"
        if not repository.find(index):
            continue
        shards = repository.table(index).get("weight_map")
        if not isinstance(shards, dict):
            raise repository.damaged(index, 'it has no "weight_map"')
        for shard in shards.values():
            if not isinstance(shard, str) or not re.fullmatch(r"\w[\w.-]*", shard):
                raise repository.damaged(index, f"its shard {shard!r} is not a file beside it")
        return sorted(set(shards.values()))
    raise WumbrError(
        f"{repository.name} has neither {' nor '.join(WEIGHT_FILES)}, whole or in shards; give a "
        "model with weights for PyTorch"
    )


def _read_file(repository: Repository, file: str) -> dict[str, Tensor]:
    path: Path = repository.path(file)
    try:
        if file.endswith(".safetensors"):
            return load_file(path)
        # torch before 1.6 wrote a format that cannot be mapped.
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # damaged bytes can raise anything in an unpickler
        if is_out_of_memory(error):
            raise
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise WumbrError(
                f"{file} of {repository.name} was not loaded, because it names {named[1]}, which "
                "could run code; a file of weights may hold only tensors"
            ) from None
        raise repository.damaged(file, "it is cut short, or no file of weights") from None
    entries = content.items() if isinstance(content, dict) else [(None, None)]
    if not all(isinstance(name, str) and torch.is_tensor(each) for name, each in entries):
        raise repository.damaged(file, "it is not a table of tensors")
    return dict(content)


def _take_tables(
    repository: Repository, published: dict[str, Tensor], tied: bool
) -> dict[str, Tensor]:
    """Remove the embedding tables from `published`, and return them under fairseq's three names.

    A file may store a table that several layers share under any of their names, or under all.
    """
    tables: dict[str, Tensor] = {}
    for name in ("shared.weight", SOURCE_TABLE, TARGET_TABLE, OUTPUT_TABLE, "lm_head.weight"):
        if name in published:
            table = published.pop(name)
            tables[name] = next((each for each in tables.values() if each.equal(table)), table)
    if tied:
        if len(set(map(id, tables.values()))) > 1:
            raise WumbrError(
                f"{repository.name} has tie_word_embeddings in config.json, but its tables "
                f"({', '.join(tables)}) differ; set that to false in a copy of the model"
            )
        stand_ins = {name: list(tables) for name in (SOURCE_TABLE, TARGET_TABLE, OUTPUT_TABLE)}
    else:
        # FSMT, which alone has an `output_projection`, ties it to the target's table in any case.
        stand_ins = {
            SOURCE_TABLE: [SOURCE_TABLE, "shared.weight"],
            TARGET_TABLE: [TARGET_TABLE, "shared.weight", OUTPUT_TABLE],
            OUTPUT_TABLE: ["lm_head.weight", OUTPUT_TABLE, TARGET_TABLE],
        }
    found = {}
    for name, others in stand_ins.items():
        if stored := [other for other in others if other in tables]:
            found[name] = tables[stored[0]]
    return found


def _is_sinusoidal(table: Tensor) -> bool:
    """Whether the first positions, which start at row 2, have their sines and then cosines."""
    if table.dim() != 2:
        return False
    half, rows = table.shape[1] // 2, table[2:64].float()
    frequencies = 10_000 ** -torch.linspace(0, 1, half)
    angles = torch.arange(2, 2 + len(rows))[:, None] * frequencies
    expected = torch.cat([angles.sin(), angles.cos()], dim=1)
    return torch.allclose(rows[:, : 2 * half], expected, atol=0.01)


def _as_float32(tensor: Tensor) -> Tensor:
    """torch saves the whole storage of which a tensor is a part, so such a tensor is copied."""
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor.detach().to(
        torch.float32, copy=not is_whole, memory_format=torch.contiguous_format
    )


def _shapes(architecture: Architecture) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each weight. Apart from the tables, the two libraries agree on them."""
    width, family = architecture.d_model, architecture.family
    yield SOURCE_TABLE, (architecture.src_vocab_size, width)
    yield TARGET_TABLE, (architecture.tgt_vocab_size, width)
    yield OUTPUT_TABLE, (architecture.tgt_vocab_size, width)
    for side in ("encoder", "decoder"):
        hidden = getattr(architecture, f"{side}_ffn_dim")
        layer: dict[str, tuple[int, ...]] = {
            "fc1": (hidden, width),
            "fc2": (width, hidden),
            "final_layer_norm": (width,),
        }
        for attention in ["self_attn"] if side == "encoder" else ["self_attn", "encoder_attn"]:
            layer |= {f"{attention}.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
            layer[f"{attention}_layer_norm"] = (width,)
        modules = {
            f"layers.{number}.{name}": shape
            for number in range(getattr(architecture, f"{side}_layers"))
            for name, shape in layer.items()
        }
        if family.pre_norm:
            modules["layer_norm"] = (width,)
        if family.learned_positions:
            modules["layernorm_embedding"] = (width,)
            # In both libraries the first position is row 2, the one after the padding's.
            yield (
                f"{side}.embed_positions.weight",
                (architecture.max_position_embeddings + 2, width),
            )
        for name, shape in modules.items():
            yield f"{side}.{name}.weight", shape
            yield f"{side}.{name}.bias", shape[:1]
