"""PyTorch's deterministic mode reaches the backward pass by every route."""

import pytest
import torch

import rapt
from rapt import _native
from rapt.compat.flex import flex_attention
from rapt.compat.sdpa import scaled_dot_product_attention
from support.graphs import compiled
from support.training import assert_identical, train


def native(x, bias):
    return rapt.attention(x, x, x, layout="bhsd", bias=bias)


def sdpa(x, bias):
    return scaled_dot_product_attention(x, x, x, attn_mask=bias)


def flex(x, bias):
    return flex_attention(x, x, x, score_mod=lambda score, b, h, i, j: score + bias[i, j])


@pytest.mark.parametrize("attend", [native, sdpa, flex])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_the_backward_pass_is_told_of_the_mode(request, monkeypatch, attend, is_compiled):
    def backward(*arguments, **keywords):
        asked.append(arguments[-1])
        real(*arguments, **keywords)

    asked, real = [], _native.differentiate
    monkeypatch.setattr(_native, "differentiate", backward)
    torch.compiler.reset()
    attend = compiled(attend) if is_compiled else attend
    inputs = [torch.randn(2, 2, 4, 16), torch.randn(4, 4)]
    expected = train(attend, inputs)
    request.getfixturevalue("deterministic")
    assert_identical(train(attend, inputs), expected)
    assert asked == [False, True]
