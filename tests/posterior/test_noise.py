import hashlib
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fairseq_wumbr.posterior.gaussian import Posterior, log_sigma_from_hessian, noise_key
from fairseq_wumbr_native import ivon as kernel


def normal(size, key, threads=1):
    out = np.empty(size, np.float32)
    kernel.normal(out, key, threads)
    return out


def test_the_stream_is_threefry_and_box_muller():
    # The published answer of Threefry-2x32-20 for a zero key and counter.
    radial, angular = 0x6B200159, 0x99BA4EFE
    radius = math.sqrt(-2 * math.log(radial / 2**32))
    angle = 2 * math.pi * angular / 2**32
    expected = [radius * math.cos(angle), radius * math.sin(angle)]
    assert normal(256, key=0)[[0, 128]] == pytest.approx(expected, abs=1e-6)


def test_the_numbers_are_standard_normal():
    size = 1 << 21
    values = torch.from_numpy(np.sort(normal(size, noise_key("test")))).double()
    distance = (torch.special.ndtr(values) - torch.arange(1, size + 1) / size).abs().max()
    assert distance < 1.95 / math.sqrt(size)  # Kolmogorov and Smirnov's bound at the 0.1% level
    expected_in_tails = size * math.erfc(4 / math.sqrt(2))
    assert abs((values.abs() > 4).sum() - expected_in_tails) < 4 * math.sqrt(expected_in_tails)


def test_positions_are_uncorrelated_even_in_their_squares():
    values = normal(1 << 20, noise_key("test"))
    for lag, power in itertools.product((1, 2, 16, 128, 256), (1, 2)):
        assert abs(np.corrcoef(values[lag:] ** power, values[:-lag] ** power)[0, 1]) < 0.004


@given(st.integers(0, 40_000), st.integers(0, 2**64 - 1), st.integers(1, 3))
def test_a_value_depends_on_neither_the_length_nor_the_threads(size, key, threads):
    assert np.array_equal(normal(size, key, threads), normal(40_000, key)[:size])


def test_draws_keep_their_bits():
    """A published seed names the same member on every machine, and in every later release."""
    values = torch.arange(1000, dtype=torch.float32)
    log_sigma = log_sigma_from_hessian("w", values / 1024, 1e7, 1e-5)
    draw = Posterior({"w": values / 4096}, {"w": log_sigma}).draw(seed=1, index=2, temperature=0.5)
    assert hashlib.sha256(draw["w"].numpy().tobytes()).hexdigest()[:16] == "61ed1d554eed0bdb"


def test_the_kernels_logarithm_and_exponential_match_torchs():
    hess = torch.logspace(-12, 6, 5000)
    log_sigma = log_sigma_from_hessian("w", hess, 1e7, 1e-9)
    expected = -0.5 * (1e7 * (hess.double() + 1e-9)).log()
    torch.testing.assert_close(log_sigma.double(), expected, rtol=3e-7, atol=3e-7)

    def spread(log_sigma):
        return Posterior({"w": torch.zeros(5000)}, {"w": log_sigma}).draw(0, 0)["w"]

    sigma = spread(log_sigma) / spread(torch.zeros(5000))
    torch.testing.assert_close(sigma, log_sigma.exp(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "other", [np.zeros(8), np.zeros(7, np.float32), np.zeros(16, np.float32)[::2]]
)
def test_the_kernel_refuses_an_array_that_it_would_have_to_copy_or_overrun(other):
    with pytest.raises(ValueError, match="contiguous float32"):
        kernel.correlate(np.zeros(8, np.float32), other, True, 1.0, 0, 1)
