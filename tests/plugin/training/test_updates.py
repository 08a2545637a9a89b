"""The arithmetic of an update, through fairseq's real Trainer."""

import functools

import numpy as np
import pytest
import torch
from fairseq.logging import metrics
from fairseq.models import BaseFairseqModel
from training_rig import (
    MIRRORED,
    SummedLoss,
    assert_learns_the_bowl,
    assert_same_bits,
    snapshot,
    toy_trainer,
    translation_trainer,
)

from fairseq_wumbr.posterior import ivon
from fairseq_wumbr.posterior.checkpoint import posterior_in

BATCH = {"size": 4}
PRECISIONS = {
    "fp32": {},
    "fp16": {"fp16": True, "fp16_init_scale": 8, "fp16_scale_window": 100},
    "fp16 unflattened": {"fp16": True, "fp16_init_scale": 8, "fp16_no_flatten_grads": True},
    "amp": {"amp": True, "amp_batch_retries": 0},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def common(request, monkeypatch):
    """From a name in PRECISIONS to its options. On the CPU, fairseq's few CUDA calls are rerouted.

    Its loss scalers and master copies then run unchanged.
    """
    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
        scaler = functools.partial(torch.amp.GradScaler, "cpu")
        monkeypatch.setattr(torch.cuda.amp, "GradScaler", scaler)
    return lambda precision: PRECISIONS[precision] | {"cpu": request.param == "cpu"}


@pytest.fixture
def fixed_noise(monkeypatch):
    monkeypatch.setattr(ivon, "noise_key", lambda *parts: 0)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [4]),
        ({"optimizer": {"mc_samples": 3}}, [4]),
        ({"optimizer": {"mc_samples": 2}}, [1, 7]),
        ({"optimizer": MIRRORED | {"mc_samples": 2}}, [1, 7]),
    ],
)
def test_known_curvatures_are_recovered(options, sizes):
    assert_learns_the_bowl(toy_trainer(**options), [{"size": size} for size in sizes])


@pytest.mark.parametrize("optimizer", [{}, MIRRORED])
@pytest.mark.parametrize("precision", ["fp16", "amp"])
def test_known_curvatures_are_recovered_under_a_loss_scale(common, precision, optimizer):
    trainer = toy_trainer(common=common(precision), optimizer=optimizer)
    assert_learns_the_bowl(trainer, [BATCH, BATCH])


def test_both_passes_of_a_mirrored_pair_get_the_same_dropout_and_the_next_batch_does_not(common):
    optimizer = MIRRORED | {"mirror_interval": 1}
    trainer, masks = toy_trainer(common=common("fp32"), optimizer=optimizer), []
    trainer.get_model().register_forward_pre_hook(
        lambda model, _: masks.append((torch.rand_like(model.steep)[0].item(), np.random.rand()))
    )
    trainer.train_step([BATCH, BATCH])
    assert masks[0] == masks[1] and masks[2] == masks[3]
    assert masks[1][0] != masks[2][0] and masks[1][1] != masks[2][1]


@pytest.mark.parametrize("precision", ["fp16", "fp16 unflattened", "amp"])
def test_a_loss_scale_does_not_change_the_gradients_scale(common, precision):
    """Stock --amp divides by the scale twice, which Adam hides and IVON would not."""
    results = []
    for name in ("fp32", precision):
        trainer = toy_trainer(common=common(name), optimizer={"mc_samples": 2})
        trainer.train_step([BATCH, BATCH])
        results.append(snapshot(trainer))
    for part in ("mean", "hess", "momentum"):
        torch.testing.assert_close(results[1][part], results[0][part], rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("optimizer", [{}, MIRRORED])
@pytest.mark.parametrize("precision", ["fp16", "fp16 unflattened", "amp"])
def test_an_overflow_leaves_no_trace(common, precision, optimizer, fixed_noise):
    troubled, clean = (toy_trainer(common=common(precision), optimizer=optimizer) for _ in range(2))
    for trainer in (troubled, clean):
        trainer.train_step([BATCH])
    assert troubled.train_step([BATCH, BATCH | {"factor": 1e38}]) is None
    assert_same_bits(snapshot(troubled), snapshot(clean))
    assert troubled.optimizer.optimizer.steps == troubled.get_num_updates() == 1
    # The scale has been halved, and halving is exact.
    for trainer in (troubled, clean):
        trainer.train_step([BATCH])
    torch.testing.assert_close(snapshot(troubled), snapshot(clean))


def test_the_batch_after_an_overflow_gets_fresh_noise(common):
    trainer = toy_trainer(common=common("fp16"))
    seen = []
    trainer.get_model().register_forward_pre_hook(lambda model, _: seen.append(model.steep.clone()))
    trainer.train_step([BATCH | {"factor": 1e38}])
    trainer.train_step([BATCH])
    assert not seen[0].equal(seen[1])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_batch_that_runs_out_of_memory_leaves_no_trace(common, precision, fixed_noise):
    troubled, clean = (toy_trainer(common=common(precision)) for _ in range(2))
    assert troubled.train_step([BATCH, BATCH | {"out_of_memory": True}]) is None
    assert_same_bits(snapshot(troubled), snapshot(clean))
    for trainer in (troubled, clean):
        trainer.train_step([BATCH])
    assert_same_bits(snapshot(troubled), snapshot(clean))


@pytest.mark.parametrize("resumed_in", PRECISIONS)
def test_a_half_precision_checkpoint_keeps_the_fp32_mean(common, resumed_in, tmp_path):
    trainer = toy_trainer(common=common("fp16"))
    for _ in range(3):
        trainer.train_step([BATCH])
    path = str(tmp_path / "checkpoint.pt")
    trainer.consolidate_optimizer()
    trainer.save_checkpoint(path, {"train_iterator": {"epoch": 1}})
    before = snapshot(trainer)
    assert not before["weight"].float().equal(before["mean"])
    posterior = posterior_in(torch.load(path), path)
    assert_same_bits(posterior.mean["steep"], before["mean"][400:].cpu())
    assert not posterior.edited

    resumed = toy_trainer(common=common(resumed_in))
    resumed.load_checkpoint(path)
    for part in ("mean", "hess", "momentum"):
        assert_same_bits(snapshot(resumed)[part], before[part])
    resumed.train_step([BATCH])
    assert resumed.optimizer.optimizer.steps == 4


def after_one_update(corpus, batches, **options):
    trainer, batch = translation_trainer(corpus, **options)
    trainer.train_step([batch(ids) for ids in batches])
    return snapshot(trainer)


@pytest.mark.parametrize("sentence_avg", [False, True])
def test_a_batch_of_8_equals_two_of_4(corpus, fixed_noise, sentence_avg):
    # The rounding of a gradient that is nearly 0 would decide the sign of a clipped step.
    options = {"optimization": {"sentence_avg": sentence_avg}, "optimizer": {"hess_init": 1.0}}
    whole = after_one_update(corpus, [range(8)], **options)
    halves = after_one_update(corpus, [range(4), range(4, 8)], **options)
    torch.testing.assert_close(halves, whole, rtol=1e-4, atol=1e-6)


def test_sentence_avg_scales_the_gradient_and_the_hessian_estimate_alike(corpus, fixed_noise):
    optimizer = {"hess_init": 1.0, "beta2": 0.99999}  # so that the update is linear in the estimate
    per_token, per_sentence = (
        after_one_update(corpus, [range(8)], optimizer=optimizer, optimization={"sentence_avg": on})
        for on in (False, True)
    )
    length = translation_trainer(corpus)[1](range(8))["ntokens"] / 8
    torch.testing.assert_close(per_sentence["momentum"], length * per_token["momentum"])
    ratio = (per_sentence["hess"] - 1).norm() / (per_token["hess"] - 1).norm()
    assert ratio.item() == pytest.approx(length, rel=0.02)


def test_two_samples_give_the_mean_of_two_gradients_each_paired_with_its_noise(corpus):
    trainer, batch = translation_trainer(corpus, optimizer={"mc_samples": 2, "beta2": 0.9999})
    model, sample = trainer.get_model(), batch(range(8))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    as_vector = torch.nn.utils.parameters_to_vector
    mean, draws = as_vector(trained).detach(), []
    hook = model.register_forward_pre_hook(lambda *_: draws.append(as_vector(trained).detach()))
    trainer.train_step([sample])
    hook.remove()
    result = snapshot(trainer)
    assert metrics.get_smoothed_value("train", "wpb") == sample["ntokens"]

    gradients = []
    for draw in draws:
        torch.nn.utils.vector_to_parameters(draw, trained)
        loss, size, _ = trainer.criterion(model, sample)
        gradients.append(as_vector(torch.autograd.grad(loss / size, trained)))
    assert len(gradients) == 2 and not gradients[0].allclose(gradients[1])
    torch.testing.assert_close(result["momentum"], 0.1 * sum(gradients) / 2)
    h, variance = 1e-3, 1 / (1e7 * (1e-3 + 1e-5))
    estimate = (
        sum(g * (draw - mean) / variance for g, draw in zip(gradients, draws, strict=True)) / 2
    )
    expected = 0.9999 * h + 1e-4 * estimate + 0.5e-8 * (h - estimate) ** 2 / (h + 1e-5)
    torch.testing.assert_close(result["hess"], expected, rtol=1e-3, atol=0)


def test_clip_norm_changes_the_step_but_not_the_hessian(corpus):
    free = after_one_update(corpus, [range(8)])
    clipped = after_one_update(corpus, [range(8)], optimization={"clip_norm": 1e-3})
    assert clipped["momentum"].norm().item() == pytest.approx(0.1 * 1e-3, rel=1e-3)
    assert not clipped["mean"].allclose(free["mean"])
    assert_same_bits(clipped["hess"], free["hess"])


def test_validation_sees_the_mean(corpus):
    trainer, batch = translation_trainer(corpus, optimizer={"ess": 1e4})
    trainer.train_step([batch(range(8))])
    other, _ = translation_trainer(corpus)
    other.get_model().load_state_dict(trainer.get_model().state_dict())
    other.get_model().train()(**batch(range(8))["net_input"])  # leaves 0.12.2's shadow weights
    losses = [each.valid_step(batch(range(8)))["loss"] for each in (trainer, trainer, other)]
    assert len(set(losses)) == 1


class Odd(BaseFairseqModel):
    def __init__(self):
        super().__init__()
        self.scalar = torch.nn.Parameter(torch.tensor(1.0))
        self.frozen = torch.nn.Parameter(torch.ones(3), requires_grad=False)
        self.unused = torch.nn.Parameter(torch.ones(3))
        self.empty = torch.nn.Parameter(torch.ones(0))
        self.first = torch.nn.Parameter(torch.ones(3))
        self.second = self.first

    def forward(self):
        return self.scalar**2 + (self.frozen * self.first * self.second).sum() + self.empty.sum()


class LearnedWeight(SummedLoss):
    def __init__(self, task):
        super().__init__(task)
        self.weight = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, model, sample):
        return super().forward(lambda: model() + self.weight**2, sample)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_odd_parameters(common, precision):
    trainer = toy_trainer(Odd(), LearnedWeight, common=common(precision))
    for _ in range(40):
        trainer.train_step([BATCH])
    trainer.consolidate_optimizer()
    posterior = posterior_in(trainer.state_dict(), "odd")
    mean, draw = posterior.mean, posterior.draw(1, 0)
    for trained in (mean["scalar"], mean["first"], trainer.get_criterion().weight):
        assert trained.abs().max() < 0.3
    assert mean["unused"].tolist() == mean["frozen"].tolist() == draw["frozen"].tolist() == [1] * 3
    assert draw["second"] is draw["first"]
    assert draw["scalar"].shape == () and draw["scalar"] != mean["scalar"]


def test_a_learning_rate_of_0_leaves_the_mean_and_learns_the_hessian():
    trainer = toy_trainer(lr_scheduler={"lr": [0.0]})
    before = snapshot(trainer)
    trainer.train_step([BATCH])
    assert_same_bits(snapshot(trainer)["mean"], before["mean"])
    assert snapshot(trainer)["hess"].isfinite().all()
    assert not snapshot(trainer)["hess"].equal(before["hess"])


def test_the_logged_share_of_clipped_weights_is_the_share_that_moved_the_full_radius():
    trainer = toy_trainer(common={"log_interval": 1}, optimizer={"clip_radius": 0.2})
    for _ in range(4):
        before = snapshot(trainer)["mean"]
        trainer.train_step([BATCH])
    after = snapshot(trainer)
    at_radius = ((after["mean"] - before).abs() > 0.15 * 0.2 * 0.9999).float().mean().item()
    logged = metrics.get_smoothed_values("train")
    assert 0.2 < at_radius < 0.8
    assert logged["clipped_pct"] == pytest.approx(100 * at_radius, abs=0.5)
    assert logged["hess_p99"] == pytest.approx(after["hess"].quantile(0.99).item(), rel=0.01)
