"""Prepares the data of the decoding benchmarks, and reads what fairseq-generate printed."""

import shutil
from pathlib import Path

import torch
from fairseq.data import indexed_dataset

from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.posterior.checkpoint import read_checkpoint


def excerpt(data: Path, out: Path, sentences: int, subset: str = "test") -> Path:
    """A folder whose test set is `sentences` of `subset`, evenly spread."""
    out.mkdir(parents=True)
    for dictionary in data.glob("dict.*.txt"):
        shutil.copy(dictionary, out)
    for index in data.glob(f"{subset}.*.idx"):
        whole = indexed_dataset.make_dataset(str(index.with_suffix("")), "mmap")
        prefix = out / f"test{index.stem.removeprefix(subset)}"
        builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap")
        count = min(sentences, len(whole))
        for place in range(count):
            builder.add_item(whole[place * len(whole) // count])
        builder.finalize(f"{prefix}.idx")
    return out


def widen(data: Path, checkpoint: Path, vocabulary: int) -> Path:
    """Adds entries to the dictionaries of `data`, and writes a checkpoint of the mean to match.

    Each new entry has the weights of the start symbol, which the model has learned not to write.
    So searches stay nearly the same, while the output layer costs as much as a real one.
    """
    state = read_checkpoint(checkpoint)
    size = len(state["model"]["decoder.output_projection.weight"])
    for dictionary in data.glob("dict.*.txt"):
        with dictionary.open("a", encoding="utf-8") as file:
            file.writelines(f"unused{entry} 0\n" for entry in range(size, vocabulary))
    weights = {}
    for name, tensor in state["model"].items():
        if name.endswith(("embed_tokens.weight", "output_projection.weight")):
            tensor = torch.cat([tensor, tensor[:1].expand(vocabulary - size, -1)])
        weights[name] = tensor
    history = [{**state["optimizer_history"][-1], "optimizer_name": "FairseqAdam"}]
    plain = {"cfg": state["cfg"], "extra_state": {"train_iterator": {"epoch": 1}}}
    torch.save({**plain, "model": weights, "optimizer_history": history}, data / "wide.pt")
    return data / "wide.pt"


def printed_lines(path: Path, kind: str) -> list[str]:
    """The texts of fairseq-generate's lines of one kind, such as `T`, in source order."""
    rows = [line.split("\t") for line in read_lines(path) if line.startswith(f"{kind}-")]
    return [row[-1] for row in sorted(rows, key=lambda row: int(row[0].partition("-")[2]))]
