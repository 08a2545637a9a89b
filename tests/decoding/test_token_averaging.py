"""Eq. 8 and 9 against the mean of the probabilities themselves."""

import numpy as np
import pytest
import torch

from fairseq_wumbr.decoding.token_averaging import average_in_place, average_probabilities


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("members", [2, 3, 5, 8])
def test_both_forms_average_probabilities_and_not_their_logs(members, weighted):
    torch.manual_seed(members)
    logprobs = (3 * torch.randn(members, 4, 11)).log_softmax(-1)
    weights = tuple(range(members)) if weighted else None  # the first is 0
    expected = np.log(np.average(logprobs.double().exp(), axis=0, weights=weights))
    np.testing.assert_allclose(average_probabilities(logprobs, weights), expected, atol=1e-5)
    in_place = average_in_place(logprobs, weights, lambda shares: shares)
    np.testing.assert_allclose(in_place, expected, atol=1e-5)
