"""The oracle and the accuracy rule are themselves right, and strict enough to catch faults."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support import oracle
from support.accuracy import (
    Expectation,
    GradientExpectation,
    check_gradients_tightly,
    check_tightly,
)
from support.calls import Result, dense_call, packed_call
from support.gradients import differentiate, normal_upstream
from support.magnitudes import gradient_magnitudes


def plain_result(call):
    return Result(*oracle.evaluate(call, torch.float32)[:2])


def fused_output(call):
    return scaled_dot_product_attention(call["q"], call["k"], call["v"], scale=call.get("scale"))


def plain_gradients(call, upstream):
    return differentiate(plain_result, call, upstream)


def test_the_oracle_agrees_with_pytorch():
    mask = torch.rand(2, 1, 9, 13) < 0.7
    bias = torch.randn(1, 4, 9, 13, dtype=torch.float64)
    call = dense_call((2, 4, 9, 8), (2, 2, 13, 8), dtype=torch.float64, mask=mask, bias=bias)
    expected = scaled_dot_product_attention(
        call["q"], call["k"], call["v"], bias.masked_fill(~mask, -math.inf), enable_gqa=True
    )
    torch.testing.assert_close(oracle.evaluate(call).out, expected)


def test_the_oracle_applies_the_options_in_order():
    call = {
        "q": torch.tensor([[[2.0]]]),
        "k": torch.tensor([[[1.0]], [[-3.0]], [[5.0]]]),
        "v": torch.tensor([[[10.0]], [[20.0]], [[30.0]]]),
        "bias": torch.tensor([[0.25, 1.5, 9.0]]),
    }
    options = {"causal": True, "q_start": 1, "scale": 0.5, "softcap": 2.0}
    result = oracle.evaluate(call | options | {"alibi": [0.75], "sinks": [0.5]})

    first = math.exp(2 * math.tanh(1 / 2) - 0.75 + 0.25)
    second = math.exp(2 * math.tanh(-3 / 2) + 1.5)
    total = first + second + math.exp(0.5)
    assert result.out.item() == pytest.approx((10 * first + 20 * second) / total, rel=1e-14)
    assert result.lse.item() == pytest.approx(math.log(total), rel=1e-14)


def test_the_oracle_has_right_gradients_beside_empty_rows_and_hidden_nan():
    call = packed_call([3, 2], [2, 3], heads=(2, 1), dim=2, dtype=torch.float64, causal=True)
    call |= {"softcap": 2.0, "key_mask": torch.tensor([[1, 1, 1], [1, 0, 1]])}
    call["k"][3] = call["v"][3] = math.nan

    def output(q, k, v, bias):
        return oracle.evaluate(call | {"q": q, "k": k, "v": v, "bias": bias}).out

    inputs = [call["q"], call["k"], call["v"], torch.randn(3, 3, dtype=torch.float64)]
    assert torch.autograd.gradcheck(output, [x.requires_grad_() for x in inputs])


def test_unseen_keys_are_those_hidden_from_the_whole_group():
    mask = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 0], [0, 0, 1]]).bool()[:, None]
    unseen = oracle.unseen_keys(dense_call((4, 1, 8), (2, 3, 8), mask=mask))
    assert unseen[..., 0].tolist() == [[False, False, True], [True, True, False]]


def test_a_correct_fused_kernel_passes_both_checks():
    check_tightly(lambda: dense_call((1, 2, 100, 64)), fused_output)


@pytest.mark.parametrize(
    "fault",
    [
        {"scale": 0.25 * (1 + 1e-4)},
        {"window": (41, 0)},
        {"q_start": 1},
        {"softcap": 30.1},
        {"alibi": [0.1, 0.0101]},
        {"sinks": [0.0, 1.001]},
    ],
    ids=lambda fault: next(iter(fault)),
)
def test_the_stable_bound_catches_a_planted_fault(fault):
    options = {"window": (40, 0), "softcap": 30.0, "alibi": [0.1, 0.01], "sinks": [0.0, 1.0]}
    call = dense_call((1, 2, 100, 16), **options)
    expectation, right, wrong = Expectation(call), plain_result(call), plain_result(call | fault)
    expectation.check(right)
    with pytest.raises(AssertionError, match="out is off"):
        expectation.check(right._replace(out=wrong.out))
    with pytest.raises(AssertionError, match="lse is off"):
        expectation.check(right._replace(lse=wrong.lse))


def test_the_tight_check_catches_a_fault_that_the_stable_bound_lets_through():
    def slightly_wrong(call):
        return oracle.evaluate(call | {"scale": (1 + 3e-6) / 8}).out.float()

    with pytest.raises(AssertionError, match="median error"):
        check_tightly(lambda: dense_call((1, 1, 64, 64), (1, 1, 2000, 64)), slightly_wrong)


def test_a_silencing_bias_does_not_loosen_the_bound():
    bias = torch.zeros(50, 50).index_fill(1, torch.arange(10), torch.finfo(torch.float32).min)
    call = dense_call((1, 1, 50, 16), bias=bias)
    with pytest.raises(AssertionError, match="out is off"):
        Expectation(call).check(plain_result(call | {"scale": 0.25 * (1 + 1e-4)}))


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e-30])
def test_an_empty_row_must_be_exactly_zero(value):
    call = dense_call((1, 1, 4, 8), (1, 1, 3, 8), causal=True)
    result = plain_result(call)
    result.out[0, 0, 0, 0] = value
    with pytest.raises(AssertionError):
        Expectation(call).check(result)


def test_a_bound_that_would_accept_anything_is_refused():
    with pytest.raises(ValueError, match="too large"):
        Expectation(dense_call((1, 1, 4, 8), scale=1e6))


def test_the_oracle_drops_after_the_softmax_and_scales_the_survivors():
    call = dense_call((1, 1, 4), (1, 4, 4), scale=0.0) | {"v": torch.eye(4)[None]}
    result = oracle.evaluate(call | {"dropout": 0.75, "kept": torch.tensor([[1, 0, 0, 1]]).bool()})
    assert result.out.flatten().tolist() == [1, 0, 0, 1]
    assert result.lse.item() == pytest.approx(math.log(4), rel=1e-14)


def test_the_magnitudes_are_the_gradients_on_absolute_values():
    call = dense_call((1, 5, 4), (1, 7, 4), dtype=torch.float64, bias=torch.randn(1, 7).double())
    upstream = normal_upstream(call)
    weights = (call["q"] @ call["k"].mT / 2 + call["bias"]).softmax(-1)
    terms = weights * (upstream.out.abs() @ call["v"].abs().mT)
    expected = {
        "q": terms @ call["k"].abs() / 2,
        "k": terms.mT @ call["q"].abs() / 2,
        "v": weights.mT @ upstream.out.abs(),
        "bias0": terms.sum(1),
    }
    torch.testing.assert_close(gradient_magnitudes(call, upstream, torch.float32), expected)


def test_a_correct_fused_backward_pass_passes_both_checks():
    def fused_gradients(call, upstream):
        return differentiate(lambda call: (fused_output(call), None), call, upstream)

    check_gradients_tightly(lambda: dense_call((1, 2, 100, 64)), fused_gradients)


@pytest.mark.parametrize(
    "fault",
    [{"scale": 0.25 * (1 + 1e-2)}, {"window": (41, 0)}, {"softcap": 5.5}, {"dropout": 0.11}],
    ids=lambda fault: next(iter(fault)),
)
def test_the_stable_bound_catches_a_planted_fault_in_every_gradient(fault, monkeypatch):
    monkeypatch.setattr("support.accuracy.for_oracle", lambda call: call)
    learned = {"bias": [torch.randn(100, 100), torch.randn(1, 100)], "sinks": torch.randn(2)}
    call = dense_call((1, 2, 100, 16), window=(40, 0), softcap=5.0, **learned)
    call |= {"dropout": 0.1, "kept": torch.rand(1, 2, 100, 100) < 0.9}
    upstream = normal_upstream(call, lse=True)
    expectation = GradientExpectation(call, upstream)
    expectation.check(plain_gradients(call, upstream))
    for name, wrong in plain_gradients(call | fault, upstream).items():
        with pytest.raises(AssertionError, match=f"d{name} is off"):
            expectation.check({name: wrong})


def test_the_tight_check_catches_a_gradient_that_the_stable_bound_lets_through():
    def slightly_wrong(call, upstream):
        return differentiate(plain_result, call | {"scale": (1 + 8e-6) / 8}, upstream, "q")

    with pytest.raises(AssertionError, match="median error"):
        check_gradients_tightly(lambda: dense_call((1, 1, 64, 64), (1, 1, 500, 64)), slightly_wrong)


@pytest.mark.parametrize("value", [math.nan, 1e-30])
@pytest.mark.parametrize("name", "qkv")
def test_the_gradient_of_an_empty_row_or_an_unseen_key_must_be_exactly_zero(name, value):
    call = dense_call((1, 1, 4, 8), causal=True, key_mask=torch.tensor([[0, 1, 1, 1]]))
    upstream = normal_upstream(call)
    gradients = plain_gradients(call, upstream)
    gradients[name][0, 0, 0, 0] = value
    with pytest.raises(AssertionError, match=f"d{name}"):
        GradientExpectation(call, upstream).check(gradients)
