"""The simulated GPU itself: it refuses what a real one refuses, and counts what is known."""

import pytest
import torch
from gpu_rig import launches, waits
from simulated_gpu import MixedDevices, SimulatedGpu

MISTAKES = {
    "sum": lambda here, there: here + there,
    "product": lambda here, there: here @ there,
    "join": lambda here, there: torch.cat([here, there]),
    "gather": lambda here, there: there.gather(0, here.long()),
    "index": lambda here, there: here[there.long()],
    "new tensor": lambda here, there: there * torch.arange(3),
    "numpy": lambda here, there: there.numpy(),
    "generator": lambda here, there: there.normal_(generator=torch.Generator()),
    "module": lambda here, there: torch.nn.Linear(3, 1)(there),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mixed_devices_are_refused(mistake):
    with SimulatedGpu(), pytest.raises(MixedDevices):
        MISTAKES[mistake](torch.ones(3), torch.ones(3, device="cuda"))


def test_modules_gradients_and_views_follow_the_device():
    with SimulatedGpu():
        layer = torch.nn.Linear(3, 2).cuda()
        (layer(torch.ones(4, 3).cuda())[1:] * torch.tensor(2.0)).sum().backward()
        assert layer.bias.grad.device == torch.device("cuda:0") and layer.weight[0].is_cuda
        assert layer.bias.grad.cpu().numpy().tolist() == [6, 6]
    assert not torch.cuda.is_available()


@pytest.mark.parametrize(
    ("action", "counts"),
    [
        (lambda x: x.view(2, 2).T[0], (0, 0)),
        (lambda x: (x + 1).exp_(), (2, 0)),
        (lambda x: x.view(2, 2).T.flatten(), (1, 0)),
        (lambda x: torch.baddbmm(x[:2], x.view(1, 2, 2), x.view(1, 2, 2)), (2, 0)),
        (lambda x: x.topk(2), (22, 0)),
        (lambda x: x[0].item(), (1, 1)),
        (lambda x: x.tolist(), (1, 1)),
        (lambda x: x[x > 0], (8, 1)),
        (lambda x: x.new_tensor([1.0]), (1, 1)),
        (lambda x: torch.ones(2).to(x.device, non_blocking=True), (1, 1)),
        (lambda x: torch.ones(2).pin_memory().to(x.device, non_blocking=True), (1, 0)),
    ],
)
def test_launches_and_waits(action, counts):
    with SimulatedGpu() as gpu:
        x = torch.ones(4, device="cuda")
        gpu.events.clear()
        action(x)
    assert (launches(gpu.events), waits(gpu.events)) == counts


def test_a_copy_that_does_not_wait_has_not_arrived():
    with SimulatedGpu():
        copy = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
        assert copy.tolist() != [1, 1]
        torch.cuda.synchronize()
        assert copy.tolist() == [1, 1]


def test_memory_is_counted_and_runs_out():
    with SimulatedGpu(capacity=1000) as gpu:
        kept = torch.zeros(100, device="cuda")
        (kept + 1)[:5].sum()
        assert (gpu.peak, torch.cuda.mem_get_info()) == (804, (600, 1000))
        with pytest.raises(torch.OutOfMemoryError):
            kept.double()
