"""Mask and score functions under torch.compile."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import and_masks
from torch.utils.checkpoint import checkpoint

import rapt
from rapt.compat import flex
from support.graphs import needs_joined_objects
from support.tracing import RoundedWithSlope
from support.training import assert_identical, train

IDS = rapt.table(np.arange(64) // 3)


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def draw_inputs(length=9):
    """q, k and v, and a table with an entry for each head and distance."""
    return [*torch.randn(3, 1, length, 2, 4), torch.randn(2, 2 * length)]


def closures(q, k, v, table):
    slopes, offset = table[:, 0] * 2, (table[0, 0] > 0).long()

    def score_mod(score, b, h, q_idx, kv_idx):
        row = table[h]
        spread = torch.dot(row[:2], table[:, kv_idx]) + row[1:4][kv_idx % 3] + slopes[offset]
        return score * slopes[h].sigmoid() + row[q_idx - kv_idx] + spread

    mask = and_masks(lambda b, h, i, j: i + offset >= j, lambda b, h, i, j: IDS[i] <= IDS[j] + 1)
    return rapt.attention(q, k, v, mask=mask, score_mod=score_mod)


def own_backward(q, k, v, table):
    def score_mod(score, b, h, q_idx, kv_idx):
        with torch.no_grad():
            factor = table[h, q_idx].tanh()
        return factor * RoundedWithSlope.apply(4 * score, table[h, kv_idx])

    return rapt.attention(q, k, v, score_mod=score_mod)


def numpy_functions(q, k, v, table):
    return rapt.attention(q, k, v * table[0, 0], mask=lambda b, h, i, j: np.abs(IDS[i] - j) < 4)


def block_mask_inside(q, k, v, table):
    ids, length = (table[0] > 0).cumsum(0), q.shape[1]
    mask = rapt.block_mask(lambda b, h, i, j: ids[i] == ids[j], length, length)
    return rapt.attention(q, k, v * table[0, 0], mask=mask)


def checkpointed(*inputs):
    return checkpoint(closures, *inputs, use_reentrant=False)


@pytest.mark.parametrize(
    "attend", [closures, own_backward, numpy_functions, block_mask_inside, checkpointed]
)
def test_eager_results_and_gradients(attend):
    inputs = draw_inputs()
    torch.testing.assert_close(train(compiled(attend), inputs), train(attend, inputs))


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_other_compilers(backend):
    def attend(q, k, v, table):
        return rapt.attention(
            q, k, v, mask=lambda b, h, i, j: i >= j, score_mod=lambda s, b, h, i, j: s + table[h, j]
        )

    inputs = draw_inputs()
    assert_identical(train(compiled(attend, backend), inputs), train(attend, inputs))


class RelativeBias(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.buckets = torch.nn.Embedding(8, 2)

    def forward(self, score, b, h, q_idx, kv_idx):
        return score + self.buckets((q_idx - kv_idx).clamp(0, 7))[h]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = RelativeBias()

    def forward(self, x):
        return rapt.attention(x, x, x, score_mod=self.bias)


def test_a_module_is_trained_and_exported():
    model, x = Model(), torch.randn(1, 9, 2, 4)
    weight = model.bias.buckets.weight
    assert_identical(
        *(list(torch.autograd.grad(f(x).sum(), weight)) for f in (compiled(model), model))
    )
    for strict in (True, False):
        assert torch.equal(torch.export.export(model, (x,), strict=strict).module()(x), model(x))


def with_closures(x, ids, width, gain):
    return rapt.attention(
        x,
        x,
        x,
        mask=lambda b, h, i, j: (ids[i] == ids[j]) & (i - j < width),
        score_mod=lambda score, b, h, i, j: score * gain - (i - j) / x.shape[1],
    )


def with_masks(x, ids, width, gain):
    return rapt.attention(x, x, x, mask=rapt.masks.documents(ids) & rapt.masks.window(width, 0))


def with_flex(x, ids, width, gain):
    def mask(b, h, i, j):
        return (ids[i] == ids[j]) & (i - j < width)

    x, length = x.transpose(1, 2), x.shape[1]
    blocks = flex.create_block_mask(mask, None, None, length, length, device="cpu")
    return flex.flex_attention(x, x, x, lambda score, b, h, i, j: score * gain, blocks)


@pytest.mark.parametrize(
    "model", [with_closures, pytest.param(with_masks, marks=needs_joined_objects), with_flex]
)
def test_new_masks_lengths_and_numbers_compile_twice_at_most(model):
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(model, counter)
    for step in range(20):
        x = torch.randn(1, 10 + 13 * step, 2, 4)
        rest = ((torch.rand(x.shape[1]) < 0.1).cumsum(0), 3 + step, 0.5 + step / 8)
        assert_identical(
            *(train(lambda x, f=f, rest=rest: f(x, *rest), [x]) for f in (fast, model))
        )
    assert counter.frame_count <= 2


def test_a_function_that_dynamo_cannot_follow_is_traced_eagerly():
    calls = []

    def attend(x, width):
        def mask(b, h, i, j):
            calls.append(width)
            torch._dynamo.graph_break()
            return i - j < width

        return rapt.attention(x, x, x, mask=mask) + 1

    x, fast = torch.randn(1, 9, 2, 4), torch.compile(attend, backend="aot_eager")
    for width in (1, 2, 3):
        assert torch.equal(fast(x, width), attend(x, width))
    assert calls == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (lambda b, h, i, j: torch.lgamma(i) > j, "lgamma is not an operation"),
        (lambda b, h, i, j: i > j if h > 0 else i < j, "used as a Python bool"),
    ],
)
def test_a_refusal_shows_the_line(mask, words):
    attend = torch.compile(lambda x: rapt.attention(x, x, x, mask=mask), backend="aot_eager")
    with pytest.raises(rapt.Error, match=words) as raised:
        attend(torch.randn(1, 3, 1, 4))
    assert f"line {mask.__code__.co_firstlineno}" in str(raised.value)


@pytest.mark.parametrize("prepare", [lambda function: function, compiled], ids=["eager", "graph"])
def test_values_converted_to_the_type_of_a_float64_score_keep_their_digits(prepare):
    def attend(q, k, v, table):
        def score_mod(s, b, h, i, j):
            return s + table.to(s.dtype)[h, j] + (i - j).to(s.dtype) * 0.1

        return rapt.attention(q, k, v, score_mod=score_mod)

    q, k, v, table = (x.double() / 3 for x in draw_inputs())
    places = torch.arange(9, dtype=torch.float64)
    bias = table[None, :, None, :9] + (places[:, None] - places) * 0.1
    expected = rapt.attention(q, k, v, bias=bias)
    torch.testing.assert_close(prepare(attend)(q, k, v, table), expected, rtol=0, atol=1e-13)
