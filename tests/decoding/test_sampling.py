"""Sampling against a model's exact probabilities, and the random numbers behind it."""

import copy
import math
from collections import Counter

import numpy as np
import pytest
import torch
from decoding_rig import INSTRUCTION_SETS, copier, decode, search_of, sentences, token_lists
from fairseq.search import Sampling
from hypothesis import given
from hypothesis import strategies as st

from fairseq_wumbr.decoding import sampling, torch_ops
from fairseq_wumbr.decoding.search import Truncation

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def exact(models, symbols, source, search, prefix=()):
    """Each sequence's chance of being drawn and its log-probability, by fairseq's forward."""
    previous = torch.tensor([[symbols.eos(), *prefix]])
    logits = torch.stack([model(source, None, previous)[0][0, -1] for model in models])
    probabilities = (logits / search.temperature).softmax(1).mean(0)
    allowed = probabilities.clone()
    allowed[symbols.pad()] = 0
    if not prefix:
        allowed[symbols.eos()] = 0
    if len(prefix) == search.max_length:
        allowed[torch.arange(len(symbols)) != symbols.eos()] = 0
    truncation = search.truncation
    if truncation.top_p:
        kept, indices = Sampling(symbols, -1, truncation.top_p)._sample_topp(
            allowed.log()[None, None]
        )
        allowed = torch.zeros_like(allowed).scatter(0, indices[0, 0], kept[0, 0])
    if truncation.top_k:
        allowed[allowed < allowed.topk(truncation.top_k).values[-1]] = 0
    allowed[allowed < min(truncation.epsilon, allowed.max())] = 0

    sequences = {}
    for token in allowed.nonzero().flatten().tolist():
        chance, logprob = float(allowed[token] / allowed.sum()), math.log(probabilities[token])
        rest = {(*prefix, token): (1.0, 0.0)}
        if token != symbols.eos():
            rest = exact(models, symbols, source, search, (*prefix, token))
        sequences |= {tokens: (chance * p, logprob + lp) for tokens, (p, lp) in rest.items()}
    return sequences


@pytest.mark.parametrize("backend", [-1, "cpu", CUDA])
@pytest.mark.parametrize(
    ("members", "options"),
    [
        (1, {}),
        (2, {"temperature": 0.7}),
        (1, {"truncation": Truncation(top_k=3)}),
        (1, {"truncation": Truncation(top_p=0.7)}),
        (1, {"truncation": Truncation(epsilon=0.15)}),
    ],
)
def test_ten_thousand_samples_match_the_exact_probabilities(members, options, backend):
    models, symbols = [copier(3, seed, 4)[0] for seed in range(members)], copier(3, 0, 4)[1]
    source, count = sentences(symbols, 1), 10_000
    search = search_of(symbols, count, sampling=True, max_length=2, **options)
    truth = exact(models, symbols, source, search)
    ((found,),) = decode([models], source, search, backend)
    drawn = token_lists(found)
    np.testing.assert_allclose(found.logprobs, [truth[tokens][1] for tokens in drawn], atol=1e-4)
    assert len(drawn) == count and len(truth) > 3
    # The first tenth has to pass too, as it would not if the samples were sorted.
    for part in (drawn, drawn[: count // 10]):
        seen = Counter(part)
        for tokens, (chance, _) in truth.items():
            expected = chance * len(part)
            assert abs(seen[tokens] - expected) <= 4 * math.sqrt(expected * (1 - chance)) + 1


@pytest.mark.parametrize("backend", [*INSTRUCTION_SETS, CUDA])
@pytest.mark.parametrize(
    "truncation",
    [Truncation(), Truncation(top_k=70), Truncation(top_p=0.9, epsilon=0.005)],
    ids=str,
)
def test_kernels_draw_what_plain_torch_draws(truncation, backend):
    first, symbols = copier()
    groups = [[first, copier(seed=1)[0]], [copier(seed=2)[0], first]]
    source = sentences(symbols, 6)
    search = search_of(symbols, 30, sampling=True, truncation=truncation)
    fast, plain = (
        [t for each in decode(groups, source, search, b) for one in each for t in token_lists(one)]
        for b in (backend, "cpu")
    )
    # Rounding may tip a draw that falls on the border between two tokens.
    assert sum(a != b for a, b in zip(fast, plain, strict=True)) <= 1
    assert len(set(fast)) > 300


@pytest.mark.parametrize("sampling", [True, False])
def test_the_number_of_threads_changes_no_bit(sampling):
    model, symbols = copier()
    source, search = sentences(symbols, 25), search_of(symbols, 13, sampling=sampling)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append([f.token_scores.tolist() for (f,) in decode([[model]], source, search)])
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1]


def test_top_one_is_greedy():
    model, symbols = copier()
    source = sentences(symbols, 6)
    greedy = decode([[model]], source, search_of(symbols, 1))
    search = search_of(symbols, 3, sampling=True, truncation=Truncation(top_k=1))
    for (sampled,), (best,) in zip(decode([[model]], source, search), greedy, strict=True):
        assert token_lists(sampled) == token_lists(best) * 3


def test_samples_depend_on_id_and_index_but_not_on_the_batch():
    model, symbols = copier()
    source, search = sentences(symbols, 7), search_of(symbols, 8, sampling=True)
    whole = decode([[model], [model]], source, search)
    assert token_lists(whole[0][0]) != token_lists(whole[0][1])
    ids, fewer = torch.tensor([5, 2]), search_of(symbols, 3, sampling=True)
    for i, (part,) in zip(ids, decode([[model]], source[ids], fewer, -1, ids, 1), strict=True):
        assert token_lists(part) == token_lists(whole[i][0])[:3]
        assert part.logprobs.tolist() == pytest.approx(whole[i][0].logprobs[:3].tolist(), abs=1e-5)


@pytest.mark.parametrize("backend", [-1, "cpu", CUDA])
@pytest.mark.parametrize("sampling", [True, False])
def test_weights_that_are_not_finite_give_no_hypotheses(sampling, backend):
    model, symbols = copier()
    broken = copy.deepcopy(model)
    broken.decoder.layers[0].fc2.bias[3] = math.nan
    search = search_of(symbols, 3, sampling=sampling)
    for bad, good in decode([[broken], [model]], sentences(symbols, 2), search, backend):
        assert (len(bad.lengths), len(good.lengths)) == (0, 3)


def test_the_hash_is_splitmix64():
    # The generator's published first outputs for the state 0.
    outputs = sampling._child(torch.zeros(1, dtype=torch.long), torch.arange(3)).tolist()
    assert [x % 2**64 for x in outputs] == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
        0x6C45D188009454F,
    ]


def test_neighbouring_streams_share_no_key():
    indices = torch.arange(8)
    keys = [sampling.sample_keys(s, t, indices, indices, 8) for s in range(4) for t in range(2)]
    assert len(torch.stack(keys).unique()) == 4 * 2 * 8**3


@given(
    st.lists(st.sampled_from([0.0, 1e-30, 1e-7, 0.3, 1.0]), min_size=1, max_size=200).filter(any),
    st.sampled_from([0.0, 0.25, 0.5, 1 - 2**-24]),
)
def test_inverse_cdf_lands_on_a_token_with_mass(masses, uniform):
    scores, zero = torch.tensor([masses]).log(), torch.zeros(1, 1, dtype=torch.long)
    token = int(torch_ops.draw(scores, Truncation(), 0, zero, torch.tensor([[uniform]]))[0])
    cdf = np.cumsum([0.0, *masses]) / sum(masses)
    assert masses[token] > 0
    assert cdf[token] - 1e-6 <= uniform <= cdf[token + 1] + 1e-6
