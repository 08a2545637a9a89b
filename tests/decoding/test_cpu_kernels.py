"""The CPU kernels' short cuts and reduced precisions, against the same sums in plain PyTorch."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from decoding_rig import INSTRUCTION_SETS
from hypothesis import given, settings
from hypothesis import strategies as st

from fairseq_wumbr.decoding.cpu_ops import CpuOps
from fairseq_wumbr.decoding.ops import Affine, Workspace
from fairseq_wumbr.decoding.search import StepOptions, Truncation, Vocabulary

VOCABULARY = Vocabulary(size=333, pad=1, unk=3, eos=70)


def cpu_ops(instruction_set, precision="float32"):
    return CpuOps(Workspace(torch.device("cpu"), torch.float32), instruction_set, precision)


def packed(ops, weights, biases):
    weights, scales = zip(*map(ops.prepared, weights), strict=True)
    scales = None if scales[0] is None else torch.stack(scales)
    return Affine(torch.stack(weights).contiguous(), biases[:, None], scales)


def plain_attention(query, keys, values, heads):
    """[M, Q, D] over [M, T, D]."""
    parts = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in (query, keys, values))
    return F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)


HEADS = pytest.mark.parametrize(("heads", "size"), [(5, 32), (3, 64), (2, 128), (2, 20), (4, 3)])


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@HEADS
def test_attention_to_a_prefix(instruction_set, heads, size):
    torch.manual_seed(0)
    query, (keys, values) = torch.randn(2, 7, heads * size), torch.randn(2, 2, 50, heads * size)
    for length in (1, 16, 37):
        slots = torch.stack([torch.randperm(50)[:length] for _ in range(7)])
        ops = cpu_ops(instruction_set)
        out = ops.attend_to_prefix(query, keys, values, slots.int().numpy(), heads)
        for row, own in enumerate(slots):
            expected = plain_attention(query[:, [row]], keys[:, own], values[:, own], heads)
            torch.testing.assert_close(out[:, [row]], expected)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@HEADS
def test_attention_to_sources_of_many_lengths(instruction_set, heads, size):
    torch.manual_seed(0)
    ops, width = cpu_ops(instruction_set), heads * size
    lengths, rows = np.array([1, 16, 5, 131, 49]), [2, 1, 0, 13, 6]
    query, (keys, values) = torch.randn(2, sum(rows), width), torch.randn(2, 2, sum(lengths), width)
    source = torch.full((2, 1, ops.source_size(lengths, heads, width)), math.nan)
    ops.arrange_source(keys, values, lengths, heads, source)
    out = ops.attend_to_source(query, source, lengths, np.arange(5).repeat(rows), heads)

    parts = query.split(rows, 1), *(each.split(list(lengths), 1) for each in (keys, values))
    expected = [plain_attention(*own, heads) for own in zip(*parts, strict=True)]
    torch.testing.assert_close(out, torch.cat(expected, 1))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_gelu_is_as_exact_as_torchs(instruction_set):
    x = torch.cat([torch.linspace(-12, 12, 9999), torch.tensor([0, 1e20, -1e20, math.nan])])
    ours = cpu_ops(instruction_set).activate(x.clone().view(1, 7, -1), F.gelu).flatten()
    torch.testing.assert_close(
        ours, F.gelu(x.double()).float(), atol=5e-7, rtol=3e-7, equal_nan=True
    )


@settings(max_examples=40, derandomize=True, deadline=None)
@given(*[st.integers(1, 170)] * 3, st.booleans(), st.sampled_from(INSTRUCTION_SETS))
def test_a_product_of_any_shape_is_the_same_in_any_batch(rows, inputs, outputs, add, kind):
    torch.manual_seed(0)
    ops, x, before = cpu_ops(kind), torch.randn(2, rows, inputs), torch.randn(2, rows, outputs)
    weights, biases = torch.randn(2, outputs, inputs), torch.randn(2, outputs)
    layer = packed(ops, weights, biases)
    out = ops.linear(x, layer, before.clone(), add=add)
    expected = x @ weights.mT + biases[:, None] + add * before
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-5)
    assert out[:, -1:].equal(ops.linear(x[:, -1:], layer, before[:, -1:].clone(), add=add))


@st.composite
def steps(draw):
    """Logits [M, R, V] from flat to so sharp that floats underflow, and options for them."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    members, rows = draw(st.sampled_from([1, 3])), 6
    logits = torch.randn(members, rows, VOCABULARY.size, generator=generator)
    logits *= draw(st.sampled_from([0.3, 4, 300]))
    limits = None
    if draw(st.booleans()):
        # One row is forced, and the others lose their best tokens.
        limits = torch.cat([torch.full((rows, 1), VOCABULARY.pad), logits[0].topk(4).indices], 1)
        limits[0, 0] = 200
    options = StepOptions(
        VOCABULARY,
        temperature=draw(st.sampled_from([1, 0.5])),
        unk_penalty=draw(st.sampled_from([0, 2, -30])),
        may_end=True,
        must_end=limits is None and draw(st.booleans()),
        truncation=draw(st.sampled_from([Truncation(), Truncation(5), Truncation(epsilon=0.02)])),
        member_weights=None,
        limits=None if limits is None else limits[None],
    )
    return logits, options


def plain_log_probabilities(logits, options):
    x = (logits.double() / options.temperature).log_softmax(-1).logsumexp(0) - math.log(len(logits))
    x[:, VOCABULARY.unk] -= options.unk_penalty
    allowed = torch.ones_like(x, dtype=torch.bool)
    if options.must_end:
        allowed &= torch.arange(VOCABULARY.size) == VOCABULARY.eos
    if options.limits is not None:
        allowed.scatter_(1, options.limits[0], False)
        allowed[0] = torch.arange(VOCABULARY.size) == options.limits[0, 0, 0]
    allowed[:, VOCABULARY.pad] = False
    return x.masked_fill(~allowed, -math.inf)


def as_output_layer(ops, logits):
    """Features and a layer whose product is `logits`."""
    members, rows, size = logits.shape
    return torch.eye(rows).repeat(members, 1, 1), packed(ops, logits.mT, torch.zeros(members, size))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(steps(), st.sampled_from(INSTRUCTION_SETS))
def test_skipping_spans_loses_no_continuation(step, instruction_set):
    (logits, options), ops = step, cpu_ops(instruction_set)
    totals = -torch.arange(6.0).view(1, 2, 3)
    scores, indices = ops.extend(*as_output_layer(ops, logits), options, totals, 6)
    every = (
        plain_log_probabilities(logits, options).view(1, 2, 3, -1) + totals[..., None]
    ).flatten(2)
    torch.testing.assert_close(scores, every.topk(6).values.float(), atol=1e-3, rtol=1e-5)
    found = scores > -math.inf
    torch.testing.assert_close(
        scores[found], every.gather(2, indices)[found].float(), atol=1e-3, rtol=1e-5
    )


@settings(max_examples=60, derandomize=True, deadline=None)
@given(steps(), st.sampled_from(INSTRUCTION_SETS))
def test_a_draw_inverts_the_whole_distribution(step, instruction_set):
    (logits, options), ops = step, cpu_ops(instruction_set)
    rows, uniform = torch.arange(6).repeat_interleave(20), torch.linspace(0.01, 0.99, 20).repeat(6)
    tokens, scores = ops.draw(*as_output_layer(ops, logits), options, rows[None], uniform[None])

    x = plain_log_probabilities(logits, options)
    lowest = x.topk(options.truncation.top_k or VOCABULARY.size).values[:, -1]
    if options.truncation.epsilon:
        lowest = x.amax(1).clamp(max=math.log(options.truncation.epsilon))
    masses = x.masked_fill(x < lowest[:, None], -math.inf).softmax(1)
    own, above = masses[rows, tokens[0]], masses.cumsum(1)[rows, tokens[0]]
    assert ((own > 0) & (above - own - 1e-3 < uniform) & (uniform < above + 1e-3)).all()
    torch.testing.assert_close(scores[0], x[rows, tokens[0]].float(), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(("entries", "width"), [(1, 1), (16, 4), (67, 21)])
def test_a_prepared_table_gives_back_every_row(instruction_set, entries, width):
    ops, tables = cpu_ops(instruction_set), torch.randn(2, entries, width)
    prepared = packed(ops, tables, torch.zeros(2, entries)).weight
    assert ops.look_up(prepared, np.arange(entries)[None]).equal(tables)


def rounded(x, precision, is_input=False):
    if precision == "bfloat16":
        return x.bfloat16().float()
    outliers, scale = torch.zeros_like(x), x.abs().amax(-1, keepdim=True) / 127
    if is_input:
        places = x.abs().argsort(descending=True, stable=True)[..., :4]
        x = x - outliers.scatter_(-1, places, x.gather(-1, places))
        fours = F.pad(x, (0, -x.shape[-1] % 8)).unflatten(-1, (2, -1, 2))
        totals = [(sign * fours).relu().sum((-3, -1)) for sign in (1, -1)]
        scale = torch.cat(totals, -1).amax(-1, keepdim=True) / 126
    return (x / scale).nan_to_num().round() * scale + outliers


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 1e-4), ("bfloat16", 2**-8)])
@pytest.mark.parametrize(("rows", "relu", "add"), [(1, True, False), (1100, False, True)])
def test_a_reduced_product_is_that_of_the_rounded_factors(
    instruction_set, precision, tolerance, rows, relu, add
):
    torch.manual_seed(0)
    ops = cpu_ops(instruction_set, precision)
    # Whole numbers, so that no entry lies on the edge between two roundings.
    x, weights = (torch.randint(-999, 1000, (2, n, 41)).float() for n in (rows, 23))
    x[..., [0, 1, 24, 25]] = torch.tensor([1000.0, 1000, 1000, 1001])  # they set the scale
    x[..., [2, 9, 19, 40]], weights[..., 0] = -3000, 1009
    x[1, 0], biases, before = 0, torch.randn(2, 23) * 1e6, torch.randn(2, rows, 23) * 1e6
    out = ops.linear(x, packed(ops, weights, biases), before.clone(), relu=relu, add=add)

    sums = rounded(x, precision, is_input=True) @ rounded(weights, precision).mT
    expected = sums + biases[:, None]
    expected = expected.relu() if relu else before + expected
    assert ((out - expected).abs() <= tolerance * sums.abs() + 5).all()


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_the_largest_integers_do_not_overflow(instruction_set):
    """Inputs that are all rounded up, with every pattern of signs, against the largest weights."""
    ops = cpu_ops(instruction_set, "int8")
    pairs = torch.tensor([[31.5, 31.5], [-31.5, -31.5], [63, -63], [-63, 63], [0, 63]])
    signs = torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]]) * 127.0
    x, weights = pairs.repeat(1, 1, 2048), signs.repeat(1, 1, 2048)
    out = ops.linear(x, packed(ops, weights, torch.zeros(1, 4)), torch.empty(1, 5, 4))
    torch.testing.assert_close(out, x @ weights.mT, rtol=0.02, atol=1)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("inputs", [3, 64, 1001])
def test_a_few_huge_inputs_do_not_round_the_others_away(instruction_set, inputs):
    """As in BART, the weights all but ignore the huge ones."""
    torch.manual_seed(0)
    ops, x = cpu_ops(instruction_set, "int8"), torch.randn(1, 9, inputs)
    weights, huge = torch.randn(1, 50, inputs), [0, inputs - 1]
    x[..., huge], weights[..., huge] = 500 * x[..., huge], 0
    out = ops.linear(x, packed(ops, weights, torch.zeros(1, 50)), torch.empty(1, 9, 50))
    assert (out - x @ weights.mT).norm() < 0.025 * out.norm()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_rounding_to_integers_hides_no_broken_value(bad):
    ops, x = cpu_ops(-1, "int8"), torch.ones(1, 2, 8)
    x[0, 1, 5] = bad
    layer = packed(ops, torch.ones(1, 4, 8), torch.zeros(1, 4))
    out = ops.linear(x, layer, torch.empty(1, 2, 4), relu=True)
    assert out[0, 0].tolist() == pytest.approx([8] * 4, rel=0.02) and out[0, 1].isnan().all()


def test_a_large_product_comes_in_pieces_that_fit_together():
    """So many multiplications take two calls, between which Python can hear a signal."""
    torch.manual_seed(0)
    ops, weights, x = cpu_ops(-1), torch.randn(2, 1024, 1024), torch.randn(2, 4800, 1024)
    out = ops.linear(x, packed(ops, weights, torch.zeros(2, 1024)), torch.ones_like(x), add=True)
    torch.testing.assert_close(out[:, ::47], x[:, ::47] @ weights.mT + 1, atol=1e-3, rtol=1e-4)
