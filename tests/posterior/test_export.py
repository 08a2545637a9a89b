import argparse
import shutil

import pytest
import torch
from decoding_rig import generate
from fairseq import checkpoint_utils
from fairseq.models.transformer import TransformerModel
from harness import run
from omegaconf import OmegaConf
from training_rig import IVON, assert_same_bits, edited, train

from fairseq_wumbr import Translator
from fairseq_wumbr.cli import export
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.checkpoint import load_posterior, read_checkpoint
from fairseq_wumbr.posterior.learned import SLIM_KEY
from fairseq_wumbr.posterior.members import plan_members


def wumbr_export(*arguments):
    parser = argparse.ArgumentParser()
    export.add_arguments(parser)
    export.run(parser.parse_args(map(str, arguments)))


def trained_part(weights):
    return {name: value for name, value in weights.items() if name.endswith(("weight", "bias"))}


def test_a_slim_posterior_gives_the_same_members(ivon_checkpoint, tmp_path):
    wumbr_export(ivon_checkpoint, "-o", tmp_path / "slim.pt")
    slim, full = (plan_members([p], None, 2.0, 3) for p in (tmp_path / "slim.pt", ivon_checkpoint))
    assert_same_bits(trained_part(slim[3].weights()), trained_part(full[3].weights()))
    assert not load_posterior(tmp_path / "slim.pt").edited


@pytest.mark.parametrize(("flags", "limit", "error"), [([], 0.70, 0), (["--half"], 0.35, 2e-3)])
def test_a_slim_posterior_is_small_and_loads_in_fairseq(corpus, tmp_path, flags, limit, error):
    # A million weights, so that the configuration is as small a part as it is in real files.
    wide = "--encoder-embed-dim 128 --decoder-embed-dim 128 --encoder-ffn-embed-dim 3000"
    checkpoint = train(corpus, tmp_path, f"{IVON} {wide} --max-update 1 --disable-validation")
    slim = tmp_path / "slim.pt"
    wumbr_export(checkpoint, "-o", slim, *flags)
    assert slim.stat().st_size <= limit * checkpoint.stat().st_size

    (model,), _ = checkpoint_utils.load_model_ensemble([str(slim)], {"data": str(corpus)})
    expected, exported = load_posterior(checkpoint), load_posterior(slim)
    loaded = {name: model.state_dict()[name] for name in expected.log_sigma}
    means = {name: expected.mean[name] for name in expected.log_sigma}
    torch.testing.assert_close(loaded, means, rtol=error, atol=error / 100)
    torch.testing.assert_close(exported.log_sigma, expected.log_sigma, rtol=error, atol=0)
    assert exported.initial_share == expected.initial_share


@pytest.mark.parametrize("flags", ["", "--posterior-samples 0", "--posterior-samples 1"])
def test_no_path_of_the_training_machine_is_left(corpus, ivon_checkpoint, tmp_path, flags):
    url = "https://example.org/encoder.json"

    def hide_paths(state):
        vars(state["cfg"]["model"]).update(
            encoder_embed_path="/home/alice/vectors.txt",
            extra_data="{'mono': '/home/alice/mono'}",
            shards=["relative:/home/alice/b", "~/alice/c", r"C:\alice\d"],
            w2v_args=OmegaConf.create({"task": {"labels": ["/home/alice/labels"]}}),
            gpt2_encoder_json=url,
        )
        state["cfg"]["common"]["user_dir"] = "/home/alice/plugin"
        state["cfg"]["distributed_training"]["distributed_init_method"] = "tcp://alice:1234"

    path = edited(ivon_checkpoint, tmp_path / "private.pt", hide_paths)
    wumbr_export(path, "-o", tmp_path / ("" if flags else "slim.pt"), *flags.split())
    (exported,) = set(tmp_path.glob("*.pt")) - {path}
    content = exported.read_bytes()
    assert b"alice" not in content and bytes(corpus.parent) not in content
    assert url.encode() in content
    if not flags:  # the data's last name is enough to find it from a folder nearby
        translator = Translator(exported, flags=["--cpu"])
        assert corpus / "dict.src.txt" in translator.files


def test_a_newer_slim_format_is_refused(ivon_checkpoint, tmp_path):
    wumbr_export(ivon_checkpoint, "-o", tmp_path / "slim.pt")
    state = read_checkpoint(tmp_path / "slim.pt")
    state[SLIM_KEY]["version"] += 1
    torch.save(state, tmp_path / "newer.pt")
    with pytest.raises(WumbrError, match=r"newer\.pt: its format is version 2"):
        load_posterior(tmp_path / "newer.pt")


def test_draws_are_the_members_of_decoding(ivon_checkpoint, tmp_path):
    flags = "--posterior-samples 2 --posterior-temperature 3 --seed 5 --component 1"
    wumbr_export(ivon_checkpoint, "-o", tmp_path / "new" / "draws", *flags.split())
    for member in plan_members([ivon_checkpoint] * 2, 2, 3.0, 5)[2:]:
        saved = read_checkpoint(tmp_path / "new" / "draws" / f"draw{member.draw}.pt")
        assert_same_bits(trained_part(saved["model"]), trained_part(member.weights()))


def test_no_samples_exports_the_mean(ivon_checkpoint, tmp_path):
    wumbr_export(ivon_checkpoint, "-o", tmp_path, "--posterior-samples", 0)
    saved = read_checkpoint(tmp_path / "mean.pt")
    assert "last_optimizer_state" not in saved
    tied = (saved["model"][f"{side}.embed_tokens.weight"] for side in ("encoder", "decoder"))
    assert len({weight.data_ptr() for weight in tied}) == 1
    assert_same_bits(
        trained_part(saved["model"]), trained_part(load_posterior(ivon_checkpoint).mean)
    )


@pytest.fixture(scope="module")
def exported_draw(ivon_checkpoint, tmp_path_factory):
    """A hot draw, written by the real command."""
    folder = tmp_path_factory.mktemp("draws")
    flags = ["--posterior-samples", "1", "--posterior-temperature", "1e4"]
    result = run("wumbr", "export", ivon_checkpoint, "-o", folder, *flags)
    assert result.stdout == f"{folder / 'draw0.pt'}\n"
    return folder / "draw0.pt"


def test_the_draws_of_a_pruned_model_are_stock_fairseqs(corpus, tmp_path):
    path = train(corpus, tmp_path, f"{IVON} --encoder-layers 2 --decoder-layers 2 --max-update 1")
    draw = "--posterior-samples 1 --posterior-temperature 100"
    wumbr_export(path, "-o", tmp_path, *draw.split())
    kept = {"encoder_layers_to_keep": "1", "decoder_layers_to_keep": "0"}
    flags, pool = f"--model-overrides {str(kept).replace(' ', '')}", tmp_path / "pool"
    stock = generate(corpus, tmp_path / "draw0.pt", flags, pool)
    ours = generate(corpus, path, f"{flags} {draw} --mbr-aggregation seq --mbr-utility none", pool)
    assert ours.lines("P") == stock.lines("P") and ours.outputs == stock.outputs

    hub = TransformerModel.from_pretrained(str(tmp_path), path.name, str(corpus), **kept)
    lines = (corpus / "test.src-tgt.src").read_text().splitlines()
    options = {"posterior_samples": 1, "posterior_temperature": 100, "mbr_utility": "none"}
    assert hub.translate(lines, max_len_b=12, mbr_aggregation="seq", **options) == stock.outputs


def log_probabilities(checkpoint, weights, source, target):
    """Of each target token, in fairseq's model with `weights` loaded over the checkpoint's."""
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(checkpoint)])
    model.load_state_dict(weights)
    source, target = (task.src_dict.encode_line(line).long()[None] for line in (source, target))
    logits, _ = model.eval()(source, torch.tensor([source.numel()]), target.roll(1, dims=1))
    return logits.log_softmax(-1).gather(-1, target[..., None]).flatten().detach()


def test_stock_fairseq_scores_with_a_draw_and_with_the_mean(corpus, ivon_checkpoint, exported_draw):
    # An ensemble of the two shows in one run that both load without the plugin.
    flags = ["--dataset-impl", "raw", "--cpu", "--score-reference", "--num-workers", "0"]
    result = run("fairseq-generate", corpus, "--path", f"{exported_draw}:{ivon_checkpoint}", *flags)
    lines = dict(line.split("\t", 1) for line in result.stdout.splitlines() if "\t" in line)
    members = [plan_members([ivon_checkpoint], k, t, 1)[0] for k, t in ((1, 1e4), (0, None))]
    drawn, mean = (
        log_probabilities(ivon_checkpoint, member.weights(), lines["S-0"], lines["T-0"])
        for member in members
    )
    assert (drawn - mean).abs().max() > 0.1
    printed = torch.tensor([float(score) for score in lines["P-0"].split()])
    torch.testing.assert_close(printed, ((drawn.exp() + mean.exp()) / 2).log2(), atol=1e-3, rtol=0)


def test_ctranslate2_converts_a_draw(corpus, ivon_checkpoint, exported_draw, tmp_path):
    ctranslate2 = pytest.importorskip("ctranslate2")
    converter = ctranslate2.converters.FairseqConverter(str(exported_draw), str(corpus))
    translator = ctranslate2.Translator(converter.convert(str(tmp_path / "converted")))
    (scored,) = translator.score_batch([["w1", "w2", "w3"]], [["w3", "w2", "w1"]])
    (member,) = plan_members([ivon_checkpoint], 1, 1e4, 1)
    expected = log_probabilities(ivon_checkpoint, member.weights(), "w1 w2 w3", "w3 w2 w1")
    torch.testing.assert_close(torch.tensor(scored.log_probs), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("adam.pt -o slim.pt", "adam.pt holds no posterior"),
        ("adam.pt -o draws --posterior-samples 2", "adam.pt holds no posterior"),
        ("ivon.pt -o ivon.pt", "is the checkpoint itself"),
        ("ivon.pt -o - --posterior-samples 0", "--output cannot be standard output"),
        ("ivon.pt -o missing/slim.pt", "cannot write missing/slim.pt"),
        ("ivon.pt -o adam.pt --posterior-samples 2", "cannot make the folder adam.pt"),
        ("ivon.pt -o slim.pt --seed 2", "--seed has no effect"),
        ("ivon.pt -o draws --posterior-samples -1", "--posterior-samples must be"),
        ("ivon.pt -o draws --posterior-samples 1 --component -1", "--component counts from 0"),
        ("ivon.pt -o draws --posterior-samples 1 --posterior-temperature nan", "cannot be nan"),
        ("ivon.pt -o draws --posterior-samples 1 --posterior-temperature 1e20 --half", "too large"),
    ],
)
def test_a_mistake_leaves_no_file(
    ivon_checkpoint, adam_checkpoint, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ivon_checkpoint, "ivon.pt")
    shutil.copy(adam_checkpoint, "adam.pt")
    with pytest.raises(WumbrError, match=message):
        wumbr_export(*arguments.split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adam.pt", "ivon.pt"]
