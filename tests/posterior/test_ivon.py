import itertools
import math
from dataclasses import replace

import pytest
import torch
from training_rig import assert_same_bits

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.arithmetic import FusedArithmetic, TorchArithmetic
from fairseq_wumbr.posterior.hyperparameters import Hyperparameters
from fairseq_wumbr.posterior.ivon import IVON

NUMBERS = {
    "ess": 200,
    "hess_init": 0.5,
    "beta1": 0.9,
    "beta2": 0.9,
    "weight_decay": 0.01,
    "clip_radius": 0.3,
}
SETTINGS = Hyperparameters(**NUMBERS)
MIRRORED = replace(SETTINGS, hessian_estimator="mirrored", mirror_interval=2)


def network(width=9):
    torch.manual_seed(0)
    layers = torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
    return torch.nn.Sequential(*layers)


def loss_of(model, step):
    inputs = torch.randn(6, model[0].in_features, generator=torch.Generator().manual_seed(step))
    inputs = inputs.to(model[0].weight.device)
    return (model(inputs) - inputs[:, :1]).square().mean()


def optimizer_for(model, arithmetic=FusedArithmetic, seed=1, settings=SETTINGS):
    optimizer = IVON(model.parameters(), 0.1, settings)
    optimizer.bind(dict(model.named_parameters()), seed)
    optimizer.arithmetic = arithmetic(optimizer.slots)
    return optimizer


def flat(optimizer, part):
    return torch.cat([getattr(slot, part).detach().reshape(-1) for slot in optimizer.slots])


def update(model, optimizer, step, draws=1):
    """One update; returns the noise of each draw, as seen from the weights."""
    optimizer.zero_grad()
    mean = flat(optimizer, "mean")
    inverse_sigma = (SETTINGS.ess * (flat(optimizer, "hess") + SETTINGS.weight_decay)).sqrt()
    noises = []
    for _ in range(draws):
        with optimizer.sampled_weights():
            noises.append((flat(optimizer, "weight") - mean) * inverse_sigma)
            loss_of(model, step).backward()
        optimizer.count(1)
    for parameter in model.parameters():
        parameter.grad /= draws
    optimizer.step()
    return noises


@pytest.mark.parametrize("draws", [1, 3])
@pytest.mark.parametrize(
    ("arithmetic", "device"),
    [
        (FusedArithmetic, "cpu"),
        (TorchArithmetic, "cpu"),
        pytest.param(TorchArithmetic, "cuda", marks=pytest.mark.cuda),
    ],
)
def test_each_step_agrees_with_ivon_opt_given_the_same_noise(
    arithmetic, device, draws, monkeypatch
):
    ivon = pytest.importorskip("ivon")
    model, their_model = network().to(device), network().to(device)
    ours = optimizer_for(model, arithmetic)
    theirs = ivon.IVON(their_model.parameters(), lr=0.1, rescale_lr=False, **NUMBERS)
    randn = torch.randn
    for step in range(30):
        for noise in update(model, ours, step, draws):
            monkeypatch.setattr(torch, "randn", lambda *_, noise=noise, **__: noise)
            with theirs.sampled_params(train=True):
                monkeypatch.setattr(torch, "randn", randn)
                theirs.zero_grad()
                loss_of(their_model, step).backward()
        theirs.step()
        group = theirs.param_groups[0]
        expected = {"mean": torch.nn.utils.parameters_to_vector(their_model.parameters()), **group}
        for part in ("mean", "hess", "momentum"):
            torch.testing.assert_close(flat(ours, part), expected[part], rtol=1e-3, atol=1e-4)


def trained(arithmetic, threads=1, settings=SETTINGS):
    before = torch.get_num_threads()
    model = network(width=150)  # large enough for the kernel to use its threads
    optimizer = optimizer_for(model, arithmetic, settings=settings)
    for step in range(3):
        optimizer.zero_grad()
        for sign in optimizer.signs * 2:
            torch.set_num_threads(threads)
            with optimizer.sampled_weights(sign):
                # Element-wise, so that torch's own threads cannot change a gradient's rounding.
                sum(
                    (weight * weight * (step + 1)).sum() for weight in model.parameters()
                ).backward()
            optimizer.count(2)
        optimizer.step()
    torch.set_num_threads(before)
    return {part: flat(optimizer, part) for part in ("mean", "hess", "momentum")}


@pytest.mark.parametrize("settings", [SETTINGS, MIRRORED])
def test_the_fused_kernel_equals_plain_torch(settings):
    fused, plain = (trained(each, settings=settings) for each in (FusedArithmetic, TorchArithmetic))
    torch.testing.assert_close(fused, plain, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("arithmetic", "device"),
    [
        (FusedArithmetic, "cpu"),
        (TorchArithmetic, "cpu"),
        pytest.param(TorchArithmetic, "cuda", marks=pytest.mark.cuda),
    ],
)
def test_a_mirrored_pair_sees_the_curvature_and_not_the_slope(arithmetic, device):
    """For the loss 3 w² / 2 + 50 w, a pair gives ĥ = 3 ε² exactly."""
    model = torch.nn.ParameterList([torch.zeros(500)]).to(device)
    optimizer = optimizer_for(model, arithmetic, settings=MIRRORED)
    for signs in [(1,), (1, -1)]:
        assert optimizer.signs == signs and (flat(optimizer, "hess") == 0.5).all()
        mean, offsets = flat(optimizer, "mean"), []
        for sign in signs:
            with optimizer.sampled_weights(sign):
                offsets.append(flat(optimizer, "weight") - mean)
                (1.5 * model[0] ** 2 + 50 * model[0]).sum().backward()
            optimizer.count(1)
        optimizer.step()
    torch.testing.assert_close(offsets[1], -offsets[0])
    estimate, beta2 = 3 * offsets[0] ** 2 * 200 * 0.51, 0.9**2
    expected = beta2 * 0.5 + (1 - beta2) * estimate.sum() * estimate**2 / (estimate**2).sum()
    torch.testing.assert_close(flat(optimizer, "hess"), expected, rtol=1e-3, atol=1e-3)
    assert optimizer.initial_share == pytest.approx(beta2)


def test_no_bit_depends_on_the_thread_count():
    assert_same_bits(trained(FusedArithmetic, threads=3), trained(FusedArithmetic))


def test_noise_is_independent_across_seeds_updates_and_draws():
    noises = []
    for seed in (1, 2, 3, 4):
        model = network(width=100)
        optimizer = optimizer_for(model, seed=seed)
        for step in range(4):
            noises += update(model, optimizer, step, draws=2)
    correlations = torch.corrcoef(torch.stack(noises)) - torch.eye(len(noises))
    assert correlations.abs().max() < 4.5 / math.sqrt(len(noises[0]))


def test_tensors_of_one_shape_get_different_noise():
    model = torch.nn.ParameterList(torch.zeros(10_000) for _ in range(3))
    with optimizer_for(model).sampled_weights():
        for first, second in itertools.combinations(model, 2):
            assert torch.corrcoef(torch.stack([first, second]))[0, 1].abs() < 0.04


@pytest.mark.parametrize("arithmetic", [FusedArithmetic, TorchArithmetic])
def test_the_exact_mean_comes_back_after_an_error(arithmetic):
    optimizer = optimizer_for(network(), arithmetic)
    mean = flat(optimizer, "weight")
    with pytest.raises(KeyboardInterrupt), optimizer.sampled_weights():
        assert not flat(optimizer, "weight").equal(mean)
        raise KeyboardInterrupt
    assert_same_bits(flat(optimizer, "weight"), mean)


def test_a_step_without_a_draw_is_an_error():
    model = network()
    optimizer = optimizer_for(model)
    update(model, optimizer, 0)
    loss_of(model, 1).backward()
    with pytest.raises(RuntimeError, match="sampled_weights"):
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ess", 0),
        ("ess", math.inf),
        ("hess_init", -1),
        ("weight_decay", 0),
        ("beta1", 1),
        ("beta2", 1.5),
        ("clip_radius", 0),
        ("hessian_estimator", "other"),
        ("mirror_interval", 0),
        ("clip_radius", math.nan),
    ],
)
def test_an_impossible_setting_names_its_flag(name, value):
    with pytest.raises(WumbrError, match="--" + name.replace("_", "-")):
        replace(SETTINGS, **{name: value})
