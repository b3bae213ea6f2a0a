"""Runs a Python expression through the tracer and the evaluator, to compare it with PyTorch."""

import numpy as np
import torch

import rapt
from rapt._trace import trace_score


@torch.no_grad()
def _scores(function, count):
    answers = trace_score(lambda score, b, h, q, k: function(k))(0.0, 0, 0, 0, np.arange(count))
    return torch.from_numpy(answers)


def traced_values(function, count):
    """`function(k)` for each k below `count`, with the type and the shape that tracing gives it."""
    seen = []

    def look(score, b, h, q, k):
        seen.append(function(k))
        return score

    trace_score(look)
    dtype, shape = seen[0].dtype, seen[0].shape
    columns = []
    for index in np.ndindex(shape):
        if dtype.is_floating_point:
            columns.append(_scores(lambda k, at=index: function(k)[at], count).to(dtype))
        else:
            # A score cannot hold 64 bits, so the halves come apart.
            high = _scores(lambda k, at=index: function(k)[at].long() >> 32, count)
            low = _scores(lambda k, at=index: function(k)[at].long() & 0xFFFFFFFF, count)
            columns.append((high.long() << 32 | low.long()).to(dtype))
    return torch.stack(columns, -1).reshape(count, *shape)


def is_exactly_a_tensor(x):
    return type(x) is torch.Tensor


def eager_values(function, count):
    return torch.stack([function(k) for k in torch.arange(count)])


def assert_same_gradients(function, count, leaves):
    """The lse of one query whose scores are `function(k)` has PyTorch's gradients."""
    weights = torch.linspace(0.5, 1.5, 64, dtype=torch.float64)

    def scalar(k):
        flat = function(k).reshape(-1)
        return (flat * weights[: flat.shape[0]]).sum()

    q, keys = torch.zeros(1, 1, 1, 2).double(), torch.zeros(1, count, 1, 2).double()
    _, lse = rapt.attention(
        q, keys, keys, score_mod=lambda s, b, h, q, k: scalar(k), return_lse=True
    )
    expected = eager_values(scalar, count).logsumexp(0)
    torch.testing.assert_close(lse.sum(), expected)
    torch.testing.assert_close(
        torch.autograd.grad(lse.sum(), leaves, materialize_grads=True),
        torch.autograd.grad(expected, leaves, materialize_grads=True),
    )


@torch.library.custom_op("rapt_tests::rounded", mutates_args=())
def rounded(x: torch.Tensor) -> torch.Tensor:
    return torch.floor(x + 0.5).to(x.dtype)


rounded.register_fake(torch.empty_like)


class RoundedWithSlope(torch.autograd.Function):
    """Its forward is an operator, and its backward is nothing like that operator's derivative."""

    @staticmethod
    def forward(x, slope):
        return rounded(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx, gradient):
        x, slope, output = ctx.saved_tensors
        return torch.where(x > 0, gradient * slope, 0.0), -gradient * output / 2
