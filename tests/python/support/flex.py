"""FlexAttention's meaning in dense float64, with its functions run by PyTorch alone."""

import contextlib
import math

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.testing import assert_close


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def flex_inputs(batch=2, heads=2, q_len=70, kv_len=None, *, kv_heads=None, kv_batch=None):
    keys = kv_batch or batch, kv_heads or heads, kv_len or q_len
    shapes = (batch, heads, q_len, 16), (*keys, 16), (*keys, 8)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def on_every_pair(function, shape, *scores):
    """Runs a function as PyTorch defines it: on one pair at a time."""
    for axis in reversed(range(4)):
        mapped = [0 if index == axis else None for index in range(4)]
        function = torch.vmap(function, in_dims=(*[0] * len(scores), *mapped))
    with _indexing():
        return function(*scores, *(torch.arange(size) for size in shape))


def _indexing():
    """Older releases need help to index by a mapped scalar. It breaks the gradient of a row."""
    try:
        torch.vmap(lambda index: torch.ones(1)[index])(torch.arange(1))
    except RuntimeError:
        return TransformGetItemToIndex()
    return contextlib.nullcontext()


def dense_flex(q, k, v, score_mod=None, mask=None, scale=None):
    """The result, the lse and the maxima. `mask` is a function or bools."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = on_every_pair(score_mod, scores.shape, scores)
    if mask is not None:
        visible = on_every_pair(mask, scores.shape) if callable(mask) else mask
        scores = torch.where(visible, scores, -math.inf)
    maxima = scores.detach().amax(-1)
    is_empty = maxima == -math.inf
    scores = torch.where(is_empty[..., None], 0, scores)
    weights = torch.where(is_empty[..., None], 0, scores.softmax(-1))
    return weights @ v, torch.where(is_empty, -math.inf, scores.logsumexp(-1)), maxima


def assert_near(actual, expected):
    """For float32 results of unit-normal inputs, on short sequences."""
    assert_close(actual.double(), expected.double(), rtol=2e-5, atol=2e-5)


def assert_matches(out, expected, leaves):
    """Compares two results, and their gradients with respect to `leaves`."""
    assert_near(out, expected)
    upstream = torch.randn_like(out)
    gradients = [torch.autograd.grad(x, leaves, upstream.to(x.dtype)) for x in (out, expected)]
    for pair in zip(*gradients, strict=True):
        assert_near(*pair)
