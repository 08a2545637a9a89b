"""The posterior as a value that can be sampled, and the repeatable noise that its draws use."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.shadow_weights import drop_shadows
from fairseq_wumbr_native import ivon as kernel


def noise_key(*parts: int | str) -> int:
    """The 64-bit key of a stream of standard normal numbers, which `parts` name.

    A hash, not a sum: with `seed + update`, runs with neighbouring seeds would share their noise.
    """
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def fill_normal(out: torch.Tensor, key: int) -> None:
    """Fill a contiguous fp32 tensor. A GPU has its own generator, and so other numbers."""
    if out.is_cpu:
        kernel.normal(out.numpy(), key, torch.get_num_threads())
    else:
        out.normal_(generator=torch.Generator(out.device).manual_seed(key))


MEAN_ONLY = "it can serve only as a mean (--posterior-samples 0)"


class VarianceMisfitError(WumbrError):
    """A checkpoint's variances are not those of its weights, as after trimming its vocabulary."""


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """A diagonal Gaussian over a model's weights, as CPU tensors by state-dict name.

    Floating-point tensors are fp32, and there are no shadow weights.
    """

    mean: Mapping[str, Tensor]  # the whole state dict
    log_sigma: Mapping[str, Tensor]  # the trained parameters, a tied one under its first name only
    tied: Mapping[str, str] = field(default_factory=dict)  # each further name → the first
    initial_share: float | None = None  # of the Hessian that is still its initial value, if known
    edited: bool = False  # whether the mean was changed after training, as by averaging

    def __post_init__(self) -> None:
        for name, log_sigma in self.log_sigma.items():
            if name not in self.mean or self.mean[name].shape != log_sigma.shape:
                raise VarianceMisfitError(
                    f"the variance of {name} fits no weight of that name and shape; {MEAN_ONLY}"
                )

    def draw(
        self, seed: int, index: int, temperature: float = 1.0, component: int = 0
    ) -> dict[str, Tensor]:
        """A state dict of mean + √temperature σ ε, with the same bits on any machine.

        ε depends only on `seed`, `index`, the tensor's name, and `component`, this posterior's
        place in a mixture. Tensors that are not sampled are the mean's own: do not write to them.
        """
        check_temperature(temperature)
        scale, threads = math.sqrt(temperature), torch.get_num_threads()
        weights = dict(self.mean)
        for name, log_sigma in self.log_sigma.items():
            weights[name] = torch.empty(log_sigma.shape, dtype=torch.float32, device="cpu")
            out, mean = weights[name].numpy(), self.mean[name].contiguous().numpy()
            key = noise_key("member", seed, component, index, name)
            kernel.draw(out, mean, log_sigma.contiguous().numpy(), scale, key, threads)
        return weights | {name: weights[first] for name, first in self.tied.items()}


def check_temperature(temperature: float) -> None:
    if not 0 <= temperature < math.inf:
        raise WumbrError(
            f"--posterior-temperature multiplies a variance, so it cannot be {temperature};"
            " give a finite number of 0 or more"
        )


def fp32_weights(
    model: Mapping[str, Tensor], tied: Mapping[str, str] | None = None
) -> dict[str, Tensor]:
    """A state dict as a `Posterior` holds it. Tensors that are in that form are not copied."""
    weights = {
        name: tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
        for name, tensor in drop_shadows(model).items()
    }
    return weights | {name: weights[first] for name, first in (tied or {}).items()}


def log_sigma_from_hessian(name: str, hess: Tensor, ess: float, weight_decay: float) -> Tensor:
    """log σ = −½ log(ess (hess + weight_decay)), of the same shape as `hess`."""
    hess = hess.detach().to("cpu", torch.float32).contiguous()
    if hess.numel():
        lowest, highest = (ess * (bound + weight_decay) for bound in torch.aminmax(hess))
        if not (lowest > 0 and highest < math.inf):
            raise WumbrError(
                f"the Hessian of {name} gives no finite, positive variance;"
                " training diverged, so use an earlier checkpoint"
            )
    result = torch.empty_like(hess)
    kernel.log_sigma(result.numpy(), hess.numpy(), ess, weight_decay, torch.get_num_threads())
    return result


def tied_names(model: torch.nn.Module) -> dict[str, str]:
    """Each further name of a shared parameter, mapped to its first."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    names = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in names if name != first[parameter]}
