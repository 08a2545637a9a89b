"""A model starts without random weights, and decodes with one copy of each weight."""

import gc
import re
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from decoding_rig import dictionary, untrained
from training_rig import edited

from fairseq_wumbr import Translator
from fairseq_wumbr.plugin.loading import forgetting_checkpoints, read_once
from fairseq_wumbr.posterior.shadow_weights import drop_shadows

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks /proc")
WORDS, WIDTH = 30_000, 512


@pytest.fixture(scope="module")
def large(adam_checkpoint, tmp_path_factory):
    """A folder whose model has 140 MB of weights, nearly half of them in one tied table."""
    folder, symbols = tmp_path_factory.mktemp("large"), dictionary(WORDS)
    for language in ("src", "tgt"):
        symbols.save(str(folder / f"dict.{language}.txt"))
    sizes = {"embed_dim": WIDTH, "ffn_embed_dim": 8 * WIDTH}
    options = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    options |= {"share_all_embeddings": True, "encoder_layers": 2, "decoder_layers": 2}
    model = untrained(symbols, **options)

    def replace_model(state):
        state["model"] = drop_shadows(model.state_dict())
        state["cfg"]["model"] = Namespace(_name="transformer", arch="transformer", **options)
        del state["last_optimizer_state"]

    for name in ("model.pt", "other.pt"):
        edited(adam_checkpoint, folder / name, replace_model)
    return folder


def status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@on_linux
@pytest.mark.parametrize("names", [["model.pt"], ["model.pt", "other.pt"]])
def test_the_peak_is_little_more_than_the_weights(large, adam_checkpoint, corpus, names):
    flags = ["-s", "src", "-t", "tgt", "--cpu", "--max-len-b", "3"]
    Translator(adam_checkpoint, corpus, flags=flags).translate(["w1"])  # imports take memory too
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, paths = status("VmRSS"), [large / name for name in names]
    Translator(paths, large, aggregation="tok", flags=flags).translate(["w1 w2"])
    assert status("VmHWM") - before < 1.5 * sum(path.stat().st_size for path in paths)


def test_large_weights_arrive_whole_from_half_precision_too(large, tmp_path):
    def halve(state):
        state["model"] = {name: weight.half() for name, weight in state["model"].items()}

    half = edited(large / "model.pt", tmp_path / "half.pt", halve)
    for path in (large / "model.pt", half):
        translator = Translator(path, large, flags=["-s", "src", "-t", "tgt", "--cpu"])
        loaded, stored = translator._loaded.models[0], torch.load(path)["model"]
        for name, parameter in loaded.named_parameters():
            assert parameter.dtype == torch.float32 and parameter.equal(stored[name].float())


def test_no_weight_is_drawn_only_to_be_overwritten(adam_checkpoint, corpus):
    before = torch.get_rng_state()
    Translator(adam_checkpoint, corpus, flags=["-s", "src", "-t", "tgt", "--cpu"])
    assert torch.get_rng_state().equal(before)


def test_adams_state_is_not_held_while_the_other_files_are_read(adam_checkpoint, ivon_checkpoint):
    assert "last_optimizer_state" in torch.load(adam_checkpoint)
    with forgetting_checkpoints():
        assert "last_optimizer_state" not in read_once(adam_checkpoint)
        assert "last_optimizer_state" in read_once(ivon_checkpoint)


def test_draws_keep_the_fast_decoder_without_the_buffers_that_later_versions_dropped(
    generate, ivon_checkpoint, tmp_path, logs
):
    def drop(state):
        for side in ("encoder", "decoder"):
            del state["model"][f"{side}.embed_positions._float_tensor"]

    flags = "--mbr-aggregation seq --beam 2 --posterior-samples 2"
    found = generate(flags, edited(ivon_checkpoint, tmp_path / "later.pt", drop))
    assert "with the fast decoder" in logs.text
    assert found.hypotheses("score") == generate(flags, ivon_checkpoint).hypotheses("score")
