"""Attention over parts of the keys, merged, is attention over them all."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rapt
from support import oracle
from support.accuracy import Expectation, assert_empty_rows, assert_same_bits
from support.arrays import to_numpy, to_torch
from support.calls import (
    Result,
    backend_or_torch,  # noqa: F401
    dense_call,
    token_axis,
)
from support.errors import assert_names
from support.graphs import compiled


def in_parts(call, edges=(0, 5, 5, 21, 30)):
    """Causal attention. Some rows of the later parts are empty, and all of the second."""
    parts = []
    for first, end in itertools.pairwise(edges):
        keys = {name: call[name].narrow(token_axis(call), first, end - first) for name in "kv"}
        parts.append(rapt.attention(**call | keys, q_start=-first, return_lse=True))
    return [list(column) for column in zip(*parts, strict=True)]


def causal_call(layout, dtype=torch.float32):
    shape = (2, 3, 30, 17) if layout == "bhsd" else (2, 30, 3, 17)
    return dense_call(shape, dtype=dtype, layout=layout, causal=True)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_merged_parts_equal_the_whole(backend, layout):
    call = causal_call(layout)
    with rapt.use_backend(backend):
        Expectation(call).check(Result(*rapt.merge(*in_parts(call), layout=layout)))


def test_numpy_arrays_and_stacked_parts_give_the_same_bits(dtype):
    outputs, lses = in_parts(causal_call("bshd", dtype))
    expected = rapt.merge(outputs, lses)
    assert (expected[0].dtype, expected[1].dtype) == (dtype, torch.float32)
    stacked = torch.stack(outputs), torch.stack(lses)
    assert_same_bits(rapt.merge(*stacked), expected)
    as_numpy = rapt.merge(*map(to_numpy, stacked))
    assert all(isinstance(array, np.ndarray) for array in as_numpy)
    assert_same_bits(tuple(map(to_torch, as_numpy)), expected)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize(("tokens", "size"), [(1, 64), (53, 7), (70, 72), (5, 1024)])
def test_every_row_of_every_strip_is_its_weighted_mean(backend, layout, tokens, size):
    parts, lses = torch.randn(3, 2, 5, tokens, size), torch.randn(3, 2, 5, tokens) * 3
    expected = (lses.double().softmax(0)[..., None] * parts).sum(0)
    if layout == "bshd":
        parts, expected = parts.transpose(2, 3).contiguous(), expected.transpose(1, 2)
    with rapt.use_backend(backend):
        out, lse = rapt.merge(parts, lses, layout=layout)
    torch.testing.assert_close(out.double(), expected, atol=2e-6, rtol=0)
    torch.testing.assert_close(lse.double(), lses.double().logsumexp(0), atol=2e-6, rtol=0)


def test_empty_parts_add_nothing_whatever_they_hold():
    zeros, nothing = torch.zeros(1, 1, 64).half(), torch.full((1, 1), -math.inf)
    assert_empty_rows(*rapt.merge([zeros, zeros], [nothing, nothing]))
    out, lse = torch.randn(1, 1, 64).half(), torch.randn(1, 1)
    assert_same_bits(rapt.merge([zeros + math.nan, out], [nothing, lse]), (out, lse))


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_gradients_through_the_parts_are_those_of_the_whole(layout):
    call = causal_call(layout, torch.float64)
    inputs = [call[name].requires_grad_() for name in "qkv"]
    merged, whole = rapt.merge(*in_parts(call), layout=layout), oracle.evaluate(call)[:2]
    upstream = [torch.randn_like(result) for result in whole]
    assert_close(*(torch.autograd.grad(results, inputs, upstream) for results in (merged, whole)))


def parts_with_empty_rows():
    """Row 0 is empty in every part, and row 1 in the first. Their outputs hold NaN."""
    outputs, lses = torch.randn(3, 4, 2, 5).double(), torch.randn(3, 2, 4).double()
    outputs[:, 0] = outputs[0, 1] = math.nan
    lses[..., 0] = lses[0, :, 1] = -math.inf
    return outputs.requires_grad_(), lses.requires_grad_()


def gradients_of(merge, parts):
    results = merge(*parts)
    return torch.autograd.grad(results, parts, [torch.ones_like(result) for result in results])


def test_empty_parts_get_zero_gradients_and_spread_no_nan():
    parts = parts_with_empty_rows()
    grad_outputs, grad_lses = gradients_of(rapt.merge, parts)
    assert torch.equal(grad_outputs == 0, parts[0].isnan())
    assert torch.equal(grad_lses == 0, parts[1].isinf())
    assert grad_outputs.isfinite().all()
    assert grad_lses.isfinite().all()


def test_huge_equal_lses_share_the_gradient():
    outputs = torch.ones(2, 1, 1, 1, requires_grad=True)
    rapt.merge(outputs, torch.full((2, 1, 1), 1e30))[0].backward()
    assert outputs.grad.flatten().tolist() == [0.5, 0.5]


def test_first_and_second_derivatives_match_finite_differences():
    parts = [torch.randn(shape).double().requires_grad_() for shape in [(2, 2, 1, 3), (2, 1, 2)]]
    assert torch.autograd.gradcheck(rapt.merge, parts, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(rapt.merge, parts, check_fwd_over_rev=True)


def test_it_compiles_and_transforms():
    parts = parts_with_empty_rows()
    function = compiled(lambda outputs, lses: rapt.merge(outputs, lses))
    assert_close(function(*parts), rapt.merge(*parts))
    assert_close(gradients_of(function, parts), gradients_of(rapt.merge, parts))

    def loss(outputs):
        return rapt.merge(outputs, parts[1].detach())[0].sum()

    mapped = torch.vmap(torch.func.grad(loss))(parts[0].detach().expand(2, -1, -1, -1, -1))
    assert_close(mapped[1], gradients_of(rapt.merge, parts)[0])
    assert_close(torch.func.jacfwd(loss)(parts[0].detach()), mapped[1])


OUT, LSE = torch.zeros(4, 2, 8), torch.zeros(2, 4)
REFUSALS = {
    "no parts": ([], [], ValueError, "outputs"),
    "fewer lses": ([OUT, OUT], [LSE], ValueError, "lses"),
    "another shape": ([OUT, OUT[1:]], [LSE, LSE], ValueError, "outputs"),
    "transposed lses": ([OUT, OUT], [LSE.T, LSE.T], ValueError, "lses"),
    "16-bit lses": ([OUT, OUT], [LSE.half(), LSE.half()], TypeError, "lses"),
    "two kinds": ([OUT, OUT], [LSE, LSE.numpy()], TypeError, "lses"),
    "scalars": ([OUT.sum()], [LSE.sum()], ValueError, "outputs"),
    "no list": (None, [LSE], TypeError, "outputs"),
}


@pytest.mark.parametrize(("outputs", "lses", "error_type", "word"), REFUSALS.values(), ids=REFUSALS)
def test_bad_input_is_refused_by_name(outputs, lses, error_type, word):
    with pytest.raises(error_type) as raised:
        rapt.merge(outputs, lses)
    assert isinstance(raised.value, rapt.Error)
    assert_names(raised.value, word)
