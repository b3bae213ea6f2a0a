"""A derivative that Rapt does not give is refused, and is never zero in silence."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp

import rapt
from rapt._trace import trace_score
from rapt.compat import flash_attn
from support.graphs import compiled

X = torch.linspace(-2, 2, 96).sin().view(1, 6, 2, 8)
SLOTS = torch.arange(6)


def write_and_read(scale):
    cache = torch.zeros(1, 6, 2, 8, dtype=torch.int8)
    rapt.write_cache(cache, cache.clone(), X[0], X[0], SLOTS, k_scale=[scale] * 2, v_scale=0.1)
    return cache.float()


def from_a_table(t):
    slopes = rapt.table([t, t])
    return rapt.attention(X, X, X, score_mod=lambda s, b, h, p, j: s * slopes[h])


CALLS = {
    "softcap": lambda t: rapt.attention(X, X, X, softcap=t),
    "dropout": lambda t: rapt.attention(X, X, X, dropout=t, seed=1),
    "sinks": lambda t: rapt.attention(X, X, X, sinks=[t, 1.0]),
    "alibi": lambda t: rapt.attention(X, X, X, alibi=[[0.5, t]]),
    "packed": lambda t: rapt.attention_packed(X[0], X[0], X[0], [0, 6], [0, 6], sinks=(t, t)),
    "cached": lambda t: rapt.attention_cached(X, X, X, [6], softcap=t),
    "cache's scale": write_and_read,
    "table": from_a_table,
    "traced score": lambda t: trace_score(lambda s, b, h, p, j: s * 2)(t, 0, 0, 0, 0),
    "flash": lambda t: flash_attn.flash_attn_func(X, X, X, softmax_scale=t),
    "cached q": lambda t: rapt.attention_cached(X * t, X, X, [6]),
    "cached scale": lambda t: rapt.attention_cached(X, X, X, [6], scale=t),
    "backward pass": lambda t: rapt.attention_backward(X * t, X, X, X, X, X[..., 0].mT)[0],
    "weights of q": lambda t: rapt.weights(X * t, X),
    "weights into out": lambda t: rapt.weights(X * t, X, out=torch.empty(1, 2, 6, 6) * t.detach()),
    "weights of a table": lambda t: rapt.weights(X, X, score_mod=lambda s, *_: s * t),
    "key_weights of k": lambda t: rapt.key_weights(X, X * t),
    "key_weights of sinks": lambda t: rapt.key_weights(X, X, sinks=t.expand(2)),
    "key_weights of slopes": lambda t: rapt.key_weights(X, X, alibi=t.expand(2)),
}


def dual(loss, t):
    with forward_ad.dual_level():
        loss(forward_ad.make_dual(t, torch.ones(())))


def beneath_another_transform(transform):
    """The number is computed inside the inner transform, where it seems to need nothing."""

    def way(loss, t):
        return transform(lambda t: grad(lambda y: y * loss(t * 1))(torch.ones(())))(t)

    return way


WAYS = {
    "backward": lambda loss, t: loss(t.requires_grad_()).backward(),
    "dual": dual,
    "jvp": lambda loss, t: jvp(loss, (t,), (torch.ones(()),)),
    "jacrev": lambda loss, t: jacrev(loss)(t),
    "grad of grad": beneath_another_transform(grad),
    "jacfwd of grad": beneath_another_transform(jacfwd),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("call", CALLS)
def test_a_derivative_is_refused(call, way):
    with pytest.raises(rapt.UnsupportedError):
        WAYS[way](lambda t: CALLS[call](t).square().sum() + t, torch.tensor(0.25))


@pytest.mark.parametrize("call", CALLS)
def test_a_tensor_without_one_serves_as_a_number(call):
    t = torch.tensor(0.25)
    expected = CALLS[call](t)
    with torch.no_grad():
        assert torch.equal(CALLS[call](t.clone().requires_grad_()), expected)
    with forward_ad.dual_level():
        assert torch.equal(CALLS[call](t), expected)


def test_a_list_of_constant_tensors_in_a_graph():
    torch.compiler.reset()
    t = torch.tensor(0.25)
    assert torch.equal(
        compiled(lambda t: rapt.attention(X, X, X, sinks=[t, t]))(t), CALLS["packed"](t)[None]
    )


def test_a_paged_cache_refuses_a_scale_that_needs_a_gradient():
    sizes = {"layers": 1, "kv_heads": 2, "head_size": 8, "pages": 2, "dtype": torch.int8}
    with pytest.raises(rapt.UnsupportedError, match="k_scale requires a gradient"):
        rapt.PagedCache(**sizes, k_scale=torch.ones(2, requires_grad=True), v_scale=1.0)


def test_weights_of_arrays_refuse_a_bias_that_needs_a_gradient():
    with pytest.raises(rapt.UnsupportedError, match="bias requires a gradient"):
        rapt.weights(np.asarray(X), np.asarray(X), bias=torch.zeros(6, 6, requires_grad=True))
