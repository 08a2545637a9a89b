"""Beam search against stock fairseq's generator."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from decoding_rig import INSTRUCTION_SETS, copier, decode, search_of, sentences, token_lists
from fairseq.ngram_repeat_block import NGramRepeatBlock
from fairseq.sequence_generator import SequenceGenerator

from fairseq_wumbr.decoding.transformer import Transformer
from fairseq_wumbr.plugin.generation.engines import describe

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
BACKENDS = [*INSTRUCTION_SETS, "cpu", CUDA]
PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}
ARCHITECTURES = {
    "post-norm": {},
    "pre-norm, all tied": {**PRE_NORM, "share_all_embeddings": True},
    "learned positions, gelu, tied decoder": {
        "encoder_learned_pos": True,
        "decoder_learned_pos": True,
        "activation_fn": "gelu",
        "layernorm_embedding": True,
        "no_scale_embedding": True,
        "share_decoder_input_output_embed": True,
    },
    "heads of 128 and 32": {
        **{f"{side}_embed_dim": 128 for side in ("encoder", "decoder")},
        **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
        "encoder_attention_heads": 1,
        "decoder_attention_heads": 4,
    },
    "other widths, no positions, no final norm": {
        **PRE_NORM,
        "no_decoder_final_norm": True,
        "no_token_positional_embeddings": True,
        "encoder_embed_dim": 64,
        "encoder_attention_heads": 1,
        "encoder_layers": 1,
        "decoder_output_dim": 24,
    },
}


class WorkingBlocker(NGramRepeatBlock):
    """fairseq's own, shown only the tokens so far. On its padded buffer it blocks nothing."""

    def forward(self, tokens, lprobs, batch, beam, step):
        return super().forward(tokens[:, : step + 1], lprobs, batch, beam, step)


def assert_stock(found, models, symbols, source, search, **forced):
    generator = SequenceGenerator(
        models,
        symbols,
        beam_size=search.size,
        max_len_b=search.max_length,
        min_len=search.min_length,
        len_penalty=search.length_penalty,
        unk_penalty=search.unk_penalty,
        temperature=search.temperature,
        eos=search.vocabulary.eos,
    )
    if search.no_repeat:
        generator.repeat_ngram_blocker = WorkingBlocker(search.no_repeat, use_extension=False)
    net_input = {"src_tokens": source, "src_lengths": (source != symbols.pad()).sum(1)}
    lists = generator.generate(models, {"net_input": net_input}, **forced)
    for ours, stock in zip(found, lists, strict=True):
        assert token_lists(ours) == [tuple(each["tokens"].tolist()) for each in stock]
        close = {"atol": 1e-4 / min(search.temperature, 1), "rtol": 1e-5}
        np.testing.assert_allclose(ours.scores, [float(each["score"]) for each in stock], **close)
        for row, length, each in zip(ours.token_scores, ours.lengths, stock, strict=True):
            np.testing.assert_allclose(row[:length], each["positional_scores"], **close)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architectures(architecture, backend):
    model, symbols = copier(**ARCHITECTURES[architecture])
    source, search = sentences(symbols, 9, seed=100), search_of(symbols, 5)
    found = decode([[model]], source, search, backend)
    assert len({length for (one,) in found for length in one.lengths}) > 1
    assert_stock([one for (one,) in found], [model], symbols, source, search)


@pytest.mark.parametrize("backend", [-1, "cpu", CUDA])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (20, {}),
        (4, {"max_length": 2}),
        (4, {"min_length": 9}),
        (4, {"min_length": 0, "length_penalty": 0.0}),
        (4, {"length_penalty": 2.0, "unk_penalty": -2.0}),
        (4, {"temperature": 0.05, "max_length": 3}),
        (500, {"max_length": 1}),
    ],
)
def test_length_flags_and_penalties(size, options, backend):
    model, symbols = copier()
    # Scores that tie to the last bit may fall either way, and these sentences give none.
    source = sentences(symbols, 4, seed=104, left_pad=False)
    search = search_of(symbols, size, **options)
    found = decode([[model]], source, search, backend)
    assert_stock([one for (one,) in found], [model], symbols, source, search)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("groups", [[[0], [1], [2]], [[0, 1, 2]], [[0, 1], [2, 0]]], ids=str)
def test_each_group_is_a_stock_ensemble(groups, backend):
    symbols = copier()[1]
    groups = [[copier(seed=seed)[0] for seed in group] for group in groups]
    source, search = sentences(symbols, 8, seed=102), search_of(symbols, 4)
    found = decode(groups, source, search, backend)
    for index, models in enumerate(groups):
        assert_stock([each[index] for each in found], models, symbols, source, search)


@pytest.mark.parametrize("backend", [-1, "cpu", CUDA])
def test_a_member_of_weight_two_counts_twice(backend):
    (first, symbols), second, third = copier(), copier(seed=1)[0], copier(seed=2)[0]
    source, search = sentences(symbols, 4), search_of(symbols, 4, member_weights=(2, 0, 1))
    found = decode([[first, third, second]], source, search, backend)
    assert_stock([one for (one,) in found], [first, first, second], symbols, source, search)


@pytest.mark.parametrize("backend", BACKENDS)
def test_start_token_end_token_and_prefixes(backend):
    (first, symbols), second = copier(), copier(seed=1)[0]
    # More sentences than the kernels take at once.
    source, search = sentences(symbols, 30, seed=105), search_of(symbols, 4, min_length=3)
    search = replace(search, max_length=6, vocabulary=replace(search.vocabulary, eos=9))
    prefix = torch.arange(10, 70).view(30, 2)
    prefix[0, 1], prefix[1, 1], prefix[2] = 9, symbols.pad(), symbols.pad()
    found = decode([[first], [second]], source, search, backend, start=7, prefix=prefix)
    assert token_lists(found[0][0]) == [(10, 9)] * 4
    for index, model in enumerate((first, second)):
        own = [each[index] for each in found]
        assert_stock(own, [model], symbols, source, search, bos_token=7, prefix_tokens=prefix)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_forced_token_takes_one_row_for_each_sentence(backend, monkeypatch):
    rows, advance = [], Transformer.advance

    def counted(model, tokens, parents):
        rows.append(tokens.shape[1])
        advance(model, tokens, parents)

    monkeypatch.setattr(Transformer, "advance", counted)
    model, symbols = copier()
    source, search = sentences(symbols, 3, seed=105), search_of(symbols, 4, max_length=6)
    prefix = torch.arange(10, 16).view(3, 2)
    found = [one for (one,) in decode([[model]], source, search, backend, prefix=prefix)]
    assert rows[:3] == [3, 3, 12]
    assert_stock(found, [model], symbols, source, search, prefix_tokens=prefix)


def repeats(tokens, size):
    ngrams = [tokens[i : i + size] for i in range(len(tokens) - size + 1)]
    return len(set(ngrams)) < len(ngrams)


@pytest.mark.parametrize("backend", [-1, "cpu", CUDA])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_ngram_repeats(size, backend):
    (first, symbols), second = copier(), copier(seed=1)[0]
    source = sentences(symbols, 16, seed=106)

    def repeating(search):
        found = decode([[first], [second]], source, search, backend)
        lists = [token_lists(one) for each in found for one in each]
        assert all(len(each) == 4 for each in lists)
        return any(repeats(tokens, size) for each in lists for tokens in each), found

    for sampling in (True, False):
        search = search_of(symbols, 4, sampling=sampling, temperature=0.3, min_length=8)
        search = replace(search, max_length=10)
        assert repeating(search)[0]
        search = replace(search, no_repeat=size)
        repeated, found = repeating(search)
        assert not repeated
    if size > 1:  # with 1, fairseq bans its own end token
        assert_stock([each[1] for each in found], [second], symbols, source, search)


@pytest.mark.parametrize("backend", [-1, "cpu", CUDA])
def test_samples_follow_a_prefix_even_if_it_repeats(backend):
    model, symbols = copier()
    source, prefix = sentences(symbols, 2), torch.tensor([[5, 5, 5], [6, 7, symbols.pad()]])
    search = search_of(symbols, 9, sampling=True, no_repeat=2)
    (first,), (second,) = decode([[model]], source, search, backend, prefix=prefix)
    assert [tokens[:3] for tokens in token_lists(first)] == [(5, 5, 5)] * 9
    assert {tokens[:2] for tokens in token_lists(second)} == {(6, 7)}
    assert len({tokens[2] for tokens in token_lists(second)}) > 1


def test_linear_activations_are_one_architecture():
    (first, symbols), (second, _) = (copier(70, seed, 5, activation_fn="linear") for seed in (0, 1))
    assert describe(first) == describe(second) != describe(copier()[0])
    source, search = sentences(symbols, 2), search_of(symbols, 2, max_length=4)
    found = decode([[first, second]], source, search)
    assert_stock([one for (one,) in found], [first, second], symbols, source, search)


def test_logprob_leaves_out_the_penalty_for_unknown_words():
    model, symbols = copier()
    source = sentences(symbols, 1)
    ((found,),) = decode([[model]], source, search_of(symbols, 3, unk_penalty=-4.0))
    for tokens, logprob in zip(token_lists(found), found.logprobs, strict=True):
        assert symbols.unk() in tokens
        logits, _ = model(source, None, torch.tensor([[symbols.eos(), *tokens[:-1]]]))
        exact = logits[0].log_softmax(1)[range(len(tokens)), tokens].sum()
        assert logprob == pytest.approx(float(exact), abs=1e-3)


@pytest.mark.parametrize("backend", ["cpu16", pytest.param("cuda16", marks=pytest.mark.cuda)])
def test_half_precision_is_close(backend):
    model, symbols = copier()
    source, search = sentences(symbols, 6), search_of(symbols, 4)
    best = [
        [
            found.scores[0]
            for each in decode([[model], [model]], source, search, b)
            for found in each
        ]
        for b in (-1, backend)
    ]
    np.testing.assert_allclose(*best, atol=0.05)
