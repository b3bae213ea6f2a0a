"""The one rule for how far a result may lie from the oracle. No test has a tolerance of its own.

The *plain bound* is twice the largest error of the plain formula, run in the type of q, plus one
rounding of the largest entry. Alone it fails correct kernels, since the plain formula is often
lucky. So every result is held to the *stable bound*,

    plain bound + eps * (1 + N) * M,

and fp32 kernels also to the *tight check*: on unit-normal inputs with 16 keys or more, the median
over 9 seeds of error / plain bound stays under 2.

eps is that of the type of the sums, M is the largest entry of P|V|, and N is the size of a score.
A score off by d changes its weight by a factor of 1 + d, and so the output by up to p * d * |v|.
Rounding makes d about eps times the size of the score's terms. For the product that is at most
|scale| * max ‖q‖ * max ‖k‖, and softcap only shrinks it. ALiBi, each bias and the sink are rounded
in the same way, so their sizes add to N; but as each acts through its own weight p, they enter as
a mean under the weights. A bias of finfo.min on a key that it silences thus loosens nothing.
What a score function changes counts as one more bias; those of the tests have slopes near 1.

lse moves by the weighted mean of d, and holds the logarithm of a sum of up to Lk + 1 terms. It
obeys the same bound with M = 1 + log(Lk + 1), and with the plain formula run in the type of the
sums.

With dropout, W takes the place of P in M: the surviving weights, times 1 / (1 - dropout).

For a gradient, the plain bound has three times the plain formula's error, and the stable bound is

    plain bound + 4 * eps * (1 + N) * M.

M is the largest entry of the gradient computed on absolute values; `support.magnitudes` derives it
for each input. The rest follows from how the backward pass rounds:

- It takes each row's delta = dO . out from the stored output. A 16-bit output thus adds a quarter
  of its own eps times M: 2^-9 * M for bf16, and 2^-12 * M for fp16.
- The gradient of a sink is proportional to the sink's weight, however small that is. So there the
  sink's size enters N in full, and not as a mean.
- The slope of softcap is at most 1, so it only shrinks M. A score off by d moves that slope by less
  than d / softcap, which the factor of 4 covers for the caps of 1/2 and more that the tests use.

Where M is zero, as in empty rows and unseen keys, a result must be exactly zero.
"""

import math
import statistics
from functools import partial
from typing import NamedTuple

import torch

from support import oracle
from support.calls import run, token_axis
from support.dropout import for_oracle
from support.gradients import (
    differentiable_inputs,
    differentiate,
    normal_upstream,
    run_backward,
    with_inputs,
)
from support.magnitudes import gradient_magnitudes

TIGHT_SEEDS = 9
TIGHT_LIMIT = 2
# Past this relative error in a weight the bound would accept almost anything.
LOOSEST_WEIGHT_ERROR = 1e-2


class Tolerance(NamedTuple):
    """What one array should hold, and the terms of its bound."""

    exact: torch.Tensor
    precision: torch.dtype
    plain_term: float
    stable_term: float

    def error(self, actual):
        return _largest(actual.double() - self.exact)

    def plain_bound(self, stored_as):
        types = [torch.finfo(self.precision), torch.finfo(stored_as)]
        rounding = max(t.eps / 2 * max(_largest(self.exact), t.tiny) for t in types)
        return self.plain_term + rounding

    def share_of_plain_bound(self, actual):
        return self.error(actual) / self.plain_bound(actual.dtype)

    def check(self, name, actual):
        assert actual.shape == self.exact.shape, f"{name} has the wrong shape"
        for special in (torch.isnan, torch.isposinf, torch.isneginf):
            wrong = (special(actual) != special(self.exact)).nonzero()
            assert len(wrong) == 0, f"{name}{wrong[0].tolist()} differs in {special.__name__}"
        error, bound = self.error(actual), self.plain_bound(actual.dtype) + self.stable_term
        assert error <= bound, f"{name} is off by {error:.3g}, over the bound of {bound:.3g}"


class Expectation:
    """The oracle's answer to a call, worked out once to judge any number of results."""

    def __init__(self, call):
        call = for_oracle(call)
        precision = call["q"].dtype
        self.sum_type = torch.promote_types(precision, torch.float32)
        exact = oracle.evaluate(call)
        magnitude = oracle.evaluate(call | {"v": call["v"].abs()}).out
        self.zeros = magnitude == 0

        weight_error = _weight_error(call, exact, self.sum_type)
        plain = {
            t: oracle.evaluate(call, _measurable(t))
            for t in dict.fromkeys([precision, self.sum_type])
        }
        self.out = _tolerance(
            exact.out, plain[precision].out, precision, weight_error * _largest(magnitude)
        )
        self.lse = _tolerance(
            exact.lse,
            plain[self.sum_type].lse,
            self.sum_type,
            weight_error * (1 + math.log1p(call["k"].shape[token_axis(call)])),
        )

    def check_output(self, out):
        self.out.check("out", out)
        assert not out[self.zeros].any(), "an empty row of out is not exactly 0"

    def check(self, result):
        self.check_output(result.out)
        assert result.lse.dtype == self.sum_type
        self.lse.check("lse", result.lse)


class GradientExpectation:
    """The oracle's gradients of a call, worked out once to judge any number of results."""

    def __init__(self, call, upstream):
        inputs = differentiable_inputs(call)
        self.types = {name: array.dtype for name, array in inputs.items()}
        precision = call["q"].dtype
        sum_type = torch.promote_types(precision, torch.float32)
        # Wide inputs keep autograd from rounding the oracle's gradients to the inputs' types.
        call = with_inputs(for_oracle(call), {name: x.double() for name, x in inputs.items()})
        exact, plain = (
            differentiate(partial(oracle.evaluate, precision=t), call, upstream)
            for t in (torch.float64, _measurable(precision))
        )
        magnitudes = gradient_magnitudes(call, upstream, sum_type)
        self.zeros = {name: magnitude == 0 for name, magnitude in magnitudes.items()}

        weight_error = _weight_error(call, oracle.evaluate(call), sum_type)
        delta_error = torch.finfo(precision).eps / 4 if precision != sum_type else 0
        self.tolerances = {}
        for name in inputs:
            own_error = torch.finfo(sum_type).eps * _largest(call[name]) if name == "sinks" else 0
            term = (4 * (weight_error + own_error) + delta_error) * _largest(magnitudes[name])
            self.tolerances[name] = _tolerance(exact[name], plain[name], precision, term, times=3)

    def check(self, gradients):
        for name, gradient in gradients.items():
            assert gradient.dtype == self.types[name]
            self.tolerances[name].check(f"d{name}", gradient)
            assert not gradient[self.zeros[name]].any(), f"d{name} is not exactly 0 where unused"


def check(call, backend=None):
    """Runs `call`, holds its result to the stable bound, and returns it."""
    result = run(call, backend)
    Expectation(call).check(result)
    return result


def check_gradients(call, backend=None, upstream=None):
    """Holds the gradients of every input of `call` to the stable bound, and returns them."""
    upstream = upstream or normal_upstream(call)
    gradients = run_backward(call, upstream, backend)
    GradientExpectation(call, upstream).check(gradients)
    return gradients


def check_tightly(make_call, compute):
    """The tight check of `compute(call)`, an output, on the calls that `make_call()` draws."""

    def shares(call):
        expectation, out = Expectation(call), compute(call)
        expectation.check_output(out)
        return {"out": expectation.out.share_of_plain_bound(out)}

    _check_medians(make_call, shares)


def check_gradients_tightly(make_call, compute, *, through_lse=False):
    """The tight check of each gradient that `compute(call, upstream)` gives."""

    def shares(call):
        upstream = normal_upstream(call, lse=through_lse)
        expectation, gradients = GradientExpectation(call, upstream), compute(call, upstream)
        expectation.check(gradients)
        return {
            f"d{name}": expectation.tolerances[name].share_of_plain_bound(gradient)
            for name, gradient in gradients.items()
        }

    _check_medians(make_call, shares)


def assert_same_bits(actual, expected):
    """Compares two tensors, two results or two sets of gradients, bit for bit."""
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys()
        for name in actual:
            print(f"comparing d{name}")
            assert_same_bits(actual[name], expected[name])
        return
    if isinstance(actual, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    wrong = (actual.view(bits) != expected.view(bits)).nonzero()
    assert len(wrong) == 0, f"{len(wrong)} entries differ, the first at {wrong[0].tolist()}"


def assert_empty_rows(out, lse):
    assert out.numel() > 0
    assert (out == 0).all()
    assert (lse == -math.inf).all()


def _check_medians(make_call, shares):
    draws = []
    for seed in range(TIGHT_SEEDS):
        torch.default_generator.manual_seed(seed)
        draws.append(shares(make_call()))
    for name in draws[0]:
        median = statistics.median(draw[name] for draw in draws)
        assert median < TIGHT_LIMIT, f"{name}'s median error is {median:.3g} times the plain bound"


def _tolerance(exact, plain, precision, stable_term, times=2):
    if (plain.isfinite() != exact.isfinite()).any():
        raise ValueError("the plain formula overflows on this call: assert exact values")
    error = times * _largest(plain.double() - exact)
    if precision != torch.float64:
        return Tolerance(exact, precision, error, stable_term)
    # Nothing is wider than float64, so the plain error is that of float32, scaled down. The oracle
    # then errs as much as the result that it judges, which doubles the distance between them.
    error *= torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps
    return Tolerance(exact, precision, 2 * error, 2 * stable_term)


def _measurable(precision):
    return torch.float32 if precision == torch.float64 else precision


def _weight_error(call, exact, sum_type):
    error = torch.finfo(sum_type).eps * (1 + _score_size(call, exact))
    if error > LOOSEST_WEIGHT_ERROR:
        raise ValueError("these scores are too large for the bound: assert exact values")
    return error


def _score_size(call, exact):
    q_norm, k_norm = (_largest(call[name].double().norm(dim=-1)) for name in "qk")
    scale = oracle.scale_of(call["q"], call.get("scale"))
    return abs(scale) * q_norm * k_norm + _largest(exact.added)


def _largest(values):
    """The largest finite magnitude, or 0."""
    return values.nan_to_num(0, 0, 0).abs().max().item() if values.numel() else 0.0
