import math

import pytest
import torch
from decoding_rig import generate
from training_rig import IVON, assert_same_bits, train

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.generation.generator import plan_ensemble
from fairseq_wumbr.posterior.checkpoint import load_posterior, read_checkpoint
from fairseq_wumbr.posterior.members import plan_members
from fairseq_wumbr.posterior.shadow_weights import shadow_names

WEIGHT = "encoder.layers.0.fc1.weight"


def places(members):
    return [(member.checkpoint, member.draw) for member in members]


def test_the_default_follows_the_paper_and_is_logged(ivon_checkpoint, adam_checkpoint, logs):
    assert places(plan_members([ivon_checkpoint], None, None, 1)) == [(0, i) for i in range(4)]
    assert "using 4 draws" in logs.text
    assert places(plan_members([ivon_checkpoint] * 2, None, None, 1)) == [(0, None), (1, None)]
    assert "using the means of the 2 checkpoints" in logs.text
    assert places(plan_members([adam_checkpoint], None, None, 1)) == [(0, None)]
    assert "which holds no posterior" in logs.text
    assert "WARNING" not in logs.text


def test_a_mixture_has_its_own_noise_for_each_member(ivon_checkpoint):
    members = plan_members([ivon_checkpoint] * 2, 2, None, 1)
    assert places(members) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    members += plan_members([ivon_checkpoint], 2, None, 2) + plan_members(
        [ivon_checkpoint], 0, None, 1
    )
    assert len({member.weights()[WEIGHT][0, 0].item() for member in members}) == 7


def test_a_member_does_not_depend_on_how_many_there_are(ivon_checkpoint):
    few, many = (plan_members([ivon_checkpoint], count, None, 7) for count in (2, 9))
    assert_same_bits(few[1].weights()[WEIGHT], many[1].weights()[WEIGHT])


@pytest.mark.parametrize("temperature", [None, 0.25, 9.0])
def test_each_tensors_spread_is_the_checkpoints_sigma(ivon_checkpoint, temperature):
    state = read_checkpoint(ivon_checkpoint)
    draws = [member.weights() for member in plan_members([ivon_checkpoint], 100, temperature, 1)]
    for name, hess in state["last_optimizer_state"]["hess"].items():
        variance = (temperature or 1) / (1e7 * (hess + 1e-5))
        noise = (
            torch.stack([draw[name] for draw in draws]) - state["model"][name]
        ) / variance.sqrt()
        tolerance = 4.5 / math.sqrt(noise.numel())
        assert noise.mean().item() == pytest.approx(0, abs=tolerance)
        assert noise.std().item() == pytest.approx(1, abs=tolerance)


def test_temperature_zero_is_the_mean(ivon_checkpoint):
    (cold,) = plan_members([ivon_checkpoint], 1, 0.0, 1)
    assert_same_bits(cold.weights()[WEIGHT], read_checkpoint(ivon_checkpoint)["model"][WEIGHT])


def test_a_draw_is_a_whole_state_dict_whose_tied_names_share_their_noise(ivon_checkpoint):
    draw = load_posterior(ivon_checkpoint).draw(1, 0)
    saved = read_checkpoint(ivon_checkpoint)["model"]
    assert list(draw) == list(saved)
    assert draw["decoder.output_projection.weight"] is draw["encoder.embed_tokens.weight"]
    assert_same_bits(draw["encoder.version"], saved["encoder.version"])


def test_an_adam_checkpoint_is_a_mean_without_shadow_weights(adam_checkpoint):
    (member,) = plan_members([adam_checkpoint], 0, None, 1)
    assert not any(name.endswith("in_proj_weight") for name in member.weights())
    assert_same_bits(member.weights()[WEIGHT], read_checkpoint(adam_checkpoint)["model"][WEIGHT])


def test_the_real_weights_of_torchs_own_attention_are_not_taken_for_shadows():
    assert not shadow_names(torch.nn.TransformerEncoderLayer(4, 2).state_dict())


@pytest.mark.parametrize(
    ("paths", "samples", "temperature", "message"),
    [
        (["ivon", "adam"], 2, None, r"adam.*checkpoint_last.pt holds no posterior"),
        (["ivon"], -1, None, "--posterior-samples must be between"),
        (["ivon"], 10**9, None, "--posterior-samples must be between"),
        (["ivon"], 2, -1.0, "--posterior-temperature .* cannot be -1"),
        (["ivon"], 2, math.nan, "--posterior-temperature .* cannot be nan"),
        (["ivon"], 2, math.inf, "--posterior-temperature .* cannot be inf"),
        (["ivon"], 0, 1.0, "--posterior-temperature has no effect"),
        (["ivon", "ivon"], None, 2.0, "--posterior-temperature has no effect"),
        (["adam"], None, 2.0, "--posterior-temperature has no effect"),
        ([], None, None, "--path"),
    ],
)
def test_refusals(ivon_checkpoint, adam_checkpoint, paths, samples, temperature, message):
    files = {"ivon": ivon_checkpoint, "adam": adam_checkpoint}
    with pytest.raises(WumbrError, match=message):
        plan_members([files[name] for name in paths], samples, temperature, 1)


def test_an_averaged_checkpoint_gives_draws_only_when_asked(
    ivon_checkpoint, adam_checkpoint, tmp_path, logs
):
    # As fairseq's scripts/average_checkpoints.py does: the first input, with the models averaged.
    state, other = read_checkpoint(ivon_checkpoint), read_checkpoint(adam_checkpoint)["model"]
    state["model"] = {name: (value + other[name]) / 2 for name, value in state["model"].items()}
    torch.save(state, tmp_path / "averaged.pt")
    assert places(plan_members([tmp_path / "averaged.pt"], None, None, 1)) == [(0, None)]
    assert "WARNING" not in logs.text
    assert len(plan_members([tmp_path / "averaged.pt"], 2, None, 1)) == 2
    assert "averaged.pt: the weights were changed after training" in logs.text


def test_an_unlearned_hessian_gives_draws_only_when_asked(corpus, tmp_path, logs):
    checkpoint = train(corpus, tmp_path, f"{IVON} --max-update 2")
    logs.clear()
    flags, pool = "--mbr-aggregation seq --mbr-utility none", tmp_path / "pool"
    ours = generate(corpus, checkpoint, flags, pool)
    assert ours.outputs == generate(corpus, checkpoint, "", pool).outputs
    assert "|draws:0|" in ours.records[0]["signature"]
    assert f"using the mean of {checkpoint}, since the Hessian is still 100% its" in logs.text
    assert "WARNING" not in logs.text

    asking = {"samples": None, "temperature": None, "weights": None, "seed": 1}
    assert plan_ensemble([checkpoint], "hier", **asking).draws == 4
    assert plan_ensemble([checkpoint], "seq", **asking | {"temperature": 2.0}).draws == 4
    assert plan_ensemble([checkpoint], "seq", **asking | {"samples": 2}).draws == 2
