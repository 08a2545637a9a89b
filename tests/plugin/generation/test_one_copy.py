"""A model starts without random weights, and decodes with one copy of each weight."""

import gc
import re
import sys
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from decoding_rig import dictionary, untrained
from fairseq.checkpoint_utils import load_model_ensemble
from fairseq.dataclass.configs import GenerationConfig
from fairseq.models.transformer import TransformerModel
from omegaconf import OmegaConf
from training_rig import edited

from fairseq_wumbr import Translator, WumbrError
from fairseq_wumbr.decoding.fast_engine import best_ops
from fairseq_wumbr.decoding.stacked_weights import Stack
from fairseq_wumbr.plugin.generation.engines import describe, own_weights
from fairseq_wumbr.plugin.loading import forgetting_checkpoints, read_once
from fairseq_wumbr.posterior.shadow_weights import drop_shadows

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks /proc")
WORDS, WIDTH = 30_000, 512
FLAGS = ["-s", "src", "-t", "tgt", "--cpu", "--max-len-b", "3"]
PLAIN = ["--mbr-utility", "none"]
GENERATION = [field.name for field in fields(GenerationConfig)]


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
def test_the_peak_is_well_below_two_copies(large, adam_checkpoint, corpus, names, monkeypatch):
    """For a moment there are also fairseq's shadow weights, and a table that is being stacked."""
    monkeypatch.setattr("fairseq_wumbr.posterior.mapped.PIECE_BYTES", 2**22)
    Translator(adam_checkpoint, corpus, flags=FLAGS).translate(["w1"])  # imports take memory too
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, paths = status("VmRSS"), [large / name for name in names]
    Translator(paths, large, aggregation="tok", flags=FLAGS).translate(["w1 w2"])
    assert status("VmHWM") - before < 1.8 * sum(path.stat().st_size for path in paths)


@pytest.mark.parametrize(("precision", "most"), [("float32", 1.05), ("int8", 0.7)])
def test_the_decoder_stores_each_weight_once(large, precision, most):
    """int8 takes a quarter, and the tied table, which is 40% of the file, stays in float32."""
    (model,), _ = load_model_ensemble([str(large / "model.pt")], {"data": str(large)})
    ops = best_ops(torch.device("cpu"), torch.float32, precision)
    weights = own_weights(model, model.state_dict())
    stack = Stack(describe(model), [lambda: weights], 1, ops)
    stored = {each.data_ptr(): each.nbytes for each in stack._tensors.values()}
    assert sum(stored.values()) < most * (large / "model.pt").stat().st_size
    assert all(name.endswith(("embed_tokens.weight", "projection.weight")) for name in weights)


@pytest.mark.parametrize("draws", ["0", "1"])
def test_a_model_gives_its_weights_to_one_generator(ivon_checkpoint, corpus, draws):
    translator = Translator(ivon_checkpoint, corpus, flags=[*FLAGS, "--posterior-samples", draws])
    (model,) = models = translator._loaded.models
    assert all(each.untyped_storage().nbytes() == 4 for each in model.parameters())
    generation = OmegaConf.create({k: getattr(translator._args, k, None) for k in GENERATION})
    with pytest.raises(WumbrError, match="has given its weights to a generator"):
        translator._task.build_generator(models, generation)


@pytest.mark.parametrize("is_half", [False, True])
def test_large_weights_arrive_whole_in_both_decoders(large, tmp_path, is_half):
    def halve(state):
        state["model"] = {name: weight.half() for name, weight in state["model"].items()}

    path = (
        edited(large / "model.pt", tmp_path / "half.pt", halve) if is_half else large / "model.pt"
    )
    stock = Translator(path, large, beam=2, flags=[*FLAGS, *PLAIN, "--mbr-decoder", "stock"])
    stored = torch.load(path)["model"]
    for name, parameter in stock._loaded.models[0].named_parameters():
        assert parameter.dtype == torch.float32 and parameter.equal(stored[name].float())

    fast = Translator(path, large, beam=2, flags=[*FLAGS, *PLAIN])
    (ours,), (expected,) = (each.translate([f"w1 w{WORDS - 1}"]) for each in (fast, stock))
    for one, other in zip(ours.pool.hypotheses, expected.pool.hypotheses, strict=True):
        assert one.text == other.text and one.logprob == pytest.approx(other.logprob, abs=1e-3)


def test_no_weight_is_drawn_only_to_be_overwritten(adam_checkpoint, corpus):
    before = torch.get_rng_state()
    Translator(adam_checkpoint, corpus, flags=FLAGS)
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


def test_a_tied_and_an_untied_model_share_the_fast_decoder(
    generate, adam_checkpoint, tmp_path, logs
):
    def with_table(name, tied):
        def change(state):
            weights, settings = state["model"], state["cfg"]["model"]
            table = weights["decoder.embed_tokens.weight"]
            weights["decoder.output_projection.weight"] = table if tied else table.flip(1)
            settings.share_all_embeddings, settings.share_decoder_input_output_embed = False, tied

        return edited(adam_checkpoint, tmp_path / name, change)

    paths = [with_table("tied.pt", True), with_table("untied.pt", False)]
    fast = generate("--mbr-aggregation tok --beam 2", paths)
    assert "with the fast decoder" in logs.text
    stock = generate("--mbr-aggregation tok --beam 2 --mbr-decoder stock", paths)
    assert np.allclose(fast.hypotheses("score"), stock.hypotheses("score"), atol=1e-4)


def test_a_users_own_models_keep_their_parameters(adam_checkpoint, corpus):
    names = f"{adam_checkpoint.name}:{adam_checkpoint.name}"
    hub = TransformerModel.from_pretrained(str(adam_checkpoint.parent), names, str(corpus))
    before = [each.data_ptr() for each in hub.parameters()]
    hub.translate("w1 w2", beam=2, mbr_aggregation="tok", max_len_b=3)
    assert [each.data_ptr() for each in hub.parameters()] == before
