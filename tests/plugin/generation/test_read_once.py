"""Decoding reads a checkpoint once, and afterwards depends on the file no longer."""

import gc
import os
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from fairseq.models.transformer import TransformerModel
from training_rig import edited

from fairseq_wumbr import Translator, WumbrError

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks /proc")


@pytest.fixture
def loads(monkeypatch):
    """How often torch has unpickled each file, by name."""
    counts, load = Counter(), torch.load

    def counted(file, *args, **kwargs):
        counts[os.path.basename(getattr(file, "name", file))] += 1
        return load(file, *args, **kwargs)

    monkeypatch.setattr(torch, "load", counted)
    return counts


@pytest.fixture
def checkpoint(ivon_checkpoint, tmp_path):
    return Path(shutil.copy(ivon_checkpoint, tmp_path / "a.pt"))


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def is_mapped(path):
    gc.collect()
    return str(path) in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("flags", ["", "--posterior-samples 1"])
def test_each_file_is_unpickled_once(generate, checkpoint, tmp_path, loads, flags):
    old = tmp_path / "old.pt"  # this format cannot be mapped
    torch.save(torch.load(checkpoint), old, _use_new_zipfile_serialization=False)
    loads.clear()
    run = generate(f"--mbr-aggregation seq --beam 1 {flags}", [checkpoint, old])
    assert len(run.outputs) == 8 and loads == {"a.pt": 1, "old.pt": 1}


@on_linux
def test_its_bytes_are_read_once(generate, checkpoint, tmp_path):
    flags = "--mbr-aggregation seq --beam 1 --posterior-samples 1"
    generate(flags, checkpoint)  # imports are reads too
    big = edited(checkpoint, tmp_path / "big.pt", lambda s: s.update(pad=torch.ones(5_000_000)))
    before = bytes_read()
    generate(flags, big)
    assert 1 <= (bytes_read() - before) / big.stat().st_size < 1.2


def test_a_replaced_file_is_read_afresh(generate, checkpoint, adam_checkpoint):
    """A run that is refused has read the file, and fairseq never took that reading over."""
    flags = "--mbr-aggregation seq --beam 1 --posterior-samples 0"
    with pytest.raises(WumbrError, match="--mbr-member-weights"):
        generate(f"{flags} --mbr-member-weights 1,2", checkpoint)
    os.replace(shutil.copy(adam_checkpoint, checkpoint.with_name("new.pt")), checkpoint)
    scores = [generate(flags, path).hypotheses("score") for path in (checkpoint, adam_checkpoint)]
    assert scores[0] == scores[1]


@on_linux
@pytest.mark.parametrize("decoder", ["auto", "stock"])
@pytest.mark.parametrize("draws", [0, 2])
def test_a_translator_lets_go_of_its_file(generate, checkpoint, corpus, loads, decoder, draws):
    members = f"--posterior-samples {draws} --mbr-decoder {decoder}"
    flags = f"-s src -t tgt --cpu --max-len-b 12 {members}"
    expected = generate(f"--mbr-aggregation seq --beam 2 {members}").outputs
    with pytest.raises(WumbrError, match="--mbr-member-weights"):
        Translator(checkpoint, corpus, flags=f"{flags} --mbr-member-weights 1,2,3".split())
    assert not is_mapped(checkpoint)

    loads.clear()
    translator = Translator(checkpoint, corpus, beam=2, flags=flags.split())
    assert not is_mapped(checkpoint)
    checkpoint.write_bytes(bytes(checkpoint.stat().st_size))
    results = translator.translate((corpus / "test.src-tgt.src").read_text().splitlines())
    assert [each.output for each in results] == expected and loads == {"a.pt": 1}


@on_linux
def test_so_does_the_hub_interface(checkpoint, corpus, loads):
    hub = TransformerModel.from_pretrained(
        str(checkpoint.parent), "a.pt", str(corpus), mbr_aggregation="seq", max_len_b=3
    )
    assert loads == {"a.pt": 1} and not is_mapped(checkpoint)
    for _ in range(2):  # the first call reads the posterior
        hub.translate("w1 w2", beam=1)
        assert loads == {"a.pt": 2} and not is_mapped(checkpoint)
