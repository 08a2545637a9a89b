"""Posteriors learned by the real ivon-opt package."""

import pytest
import torch
from fairseq import checkpoint_utils
from training_rig import assert_same_bits

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.checkpoint import load_posterior, read_checkpoint
from fairseq_wumbr.posterior.foreign import posterior_from_ivon
from fairseq_wumbr.posterior.inspection import inspect_checkpoint
from fairseq_wumbr.posterior.members import plan_members
from fairseq_wumbr.posterior.shadow_weights import shadow_names

ivon = pytest.importorskip("ivon")


def learn(parameters, groups=None):
    """Gives each tensor a curvature of its own, so that a mix-up of two shows."""
    optimizer = ivon.IVON(groups or parameters, lr=0.01, ess=1e3, hess_init=1.0, beta2=0.8)
    torch.manual_seed(0)
    for _ in range(12):
        with optimizer.sampled_params(train=True):
            optimizer.zero_grad()
            sum(
                i * (p - p.detach().mean()).square().sum() for i, p in enumerate(parameters)
            ).backward()
        optimizer.step()
    return optimizer


def assert_has_the_packages_spread(posterior, model, optimizer, monkeypatch):
    """With its noise fixed at 1, the package moves each weight by its own σ."""
    randn = torch.randn
    with monkeypatch.context() as patch:
        patch.setattr(torch, "randn", lambda *args, **kwargs: randn(*args, **kwargs).fill_(1))
        with optimizer.sampled_params():
            moved = {name: p.detach().clone() for name, p in model.named_parameters()}
    shadows = shadow_names(moved)
    for name in moved.keys() - shadows:
        sigma = posterior.log_sigma[name].exp() if name in posterior.log_sigma else 0
        torch.testing.assert_close(posterior.mean[name] + sigma, moved[name])


def test_a_model_with_groups_ties_buffers_and_a_frozen_weight(monkeypatch):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    )
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    first, second = [model[2].bias, model[0].weight], list(model[1].parameters())
    optimizer = learn(first + second, [{"params": first}, {"params": second, "ess": 10.0}])
    posterior = posterior_from_ivon(model, optimizer)
    assert_has_the_packages_spread(posterior, model, optimizer, monkeypatch)
    assert posterior.initial_share == pytest.approx(0.8**12)

    mean = model[0].weight.detach().clone()
    model.load_state_dict(posterior.draw(seed=1, index=0))
    assert not model[0].weight.equal(mean)
    assert_same_bits(posterior.mean["2.weight"], mean)


def test_other_optimizers_and_models_are_refused():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(WumbrError, match="Adam is not an optimizer of the ivon-opt"):
        posterior_from_ivon(model, torch.optim.Adam(model.parameters()))
    with pytest.raises(WumbrError, match="not this model's"):
        posterior_from_ivon(torch.nn.Linear(2, 2), learn(list(model.parameters())))


def foreign_checkpoint(adam_checkpoint, leave_out=lambda name: False, separate_ties=False):
    (model,), _ = checkpoint_utils.load_model_ensemble([str(adam_checkpoint)])
    optimizer = learn([p for name, p in model.named_parameters() if not leave_out(name)])
    weights = {n: t.clone() if separate_ties else t for n, t in model.state_dict().items()}
    changes = {"model": weights, "last_optimizer_state": optimizer.state_dict()}
    return read_checkpoint(adam_checkpoint) | changes, model, optimizer


@pytest.mark.parametrize("saved_from_gpu", [False, True])
@pytest.mark.parametrize("trains_shadows", [False, True])
def test_a_checkpoint_in_the_flat_layout(
    adam_checkpoint, tmp_path, monkeypatch, trains_shadows, saved_from_gpu
):
    shadows = set() if trains_shadows else shadow_names(read_checkpoint(adam_checkpoint)["model"])
    state, model, optimizer = foreign_checkpoint(
        adam_checkpoint, shadows.__contains__, saved_from_gpu
    )
    path = tmp_path / "foreign.pt"
    torch.save(state, path)
    assert_has_the_packages_spread(load_posterior(path), model, optimizer, monkeypatch)
    members = plan_members([path], None, None, 1)
    assert len(members) == 4
    weights = members[0].weights()
    assert weights["decoder.embed_tokens.weight"] is weights["encoder.embed_tokens.weight"]
    assert inspect_checkpoint(path).settings["ess"] == 1e3


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda groups: groups[0].update(hess=groups[0]["hess"][16:]), "covers .* values but"),
        (lambda groups: groups[0]["params"].pop(), "covers .* tensors but"),
        (lambda groups: groups.append(groups[0]), "2 parameter groups"),
    ],
)
def test_a_layout_that_cannot_be_matched_is_refused(adam_checkpoint, tmp_path, edit, message):
    state, _, _ = foreign_checkpoint(adam_checkpoint)
    edit(state["last_optimizer_state"]["param_groups"])
    torch.save(state, tmp_path / "foreign.pt")
    with pytest.raises(WumbrError, match=f"foreign.pt: .*{message}"):
        load_posterior(tmp_path / "foreign.pt")
