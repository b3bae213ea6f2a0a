"""PyTorch's `varlen_attn` is served by Rapt while SDPA is rerouted, however it is reached."""

import inspect

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rapt.compat import install
from support.rerouting import leaving, serving

if torch.__version__ < (2, 11):
    pytest.skip("this PyTorch lacks varlen_attn, or its window_size", allow_module_level=True)

from torch.nn.attention import varlen
from torch.nn.attention.varlen import varlen_attn

LENGTHS = [3, 6]
OFFSETS = torch.tensor([0, 3, 9], dtype=torch.int32)


def attend(q):
    return varlen_attn(
        q, q, q, OFFSETS.to(q.device), OFFSETS.to(q.device), 6, 6, window_size=(-1, 0)
    )


def plain(q):
    def one(x):
        scores = x @ x.mT / x.shape[-1] ** 0.5
        return scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf).softmax(-1) @ x

    return torch.cat([one(x) for x in q.transpose(0, 1).split(LENGTHS, 1)], 1).transpose(0, 1)


@pytest.mark.parametrize(
    "function",
    [attend, torch.compile(attend, backend="aot_eager", fullgraph=True)],
    ids=["eager", "compiled"],
)
def test_an_early_import_is_served_until_the_rerouting_ends(function):
    q, signature = torch.randn(9, 2, 8, requires_grad=True), inspect.signature(varlen_attn)
    with install(False, True, False), serving(1):
        out = function(q)
        assert inspect.signature(varlen_attn) == signature
    assert_close(out, plain(q))
    assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in (out, plain(q))))
    with install(sdpa=False), pytest.raises(NotImplementedError, match="CPU"):
        attend(q)


def test_a_checkpoint_repeats_it_on_rapt_after_the_rerouting():
    q = torch.randn(9, 2, 8, requires_grad=True)
    with install():
        out = checkpoint(attend, q, use_reentrant=False)
    assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in (out, plain(q))))


@pytest.mark.skipif(not hasattr(varlen, "varlen_attn_out"), reason="this PyTorch lacks it")
def test_the_form_with_an_output_is_served():
    q, out = torch.randn(2, 9, 2, 8)
    with install(), serving(1):
        varlen.varlen_attn_out(out, q, q, q, OFFSETS, OFFSETS, 6, 6, window_size=(-1, 0))
    assert_close(out, plain(q))


def test_another_device_is_left_to_pytorch():
    q = torch.empty(9, 2, 8, device="meta")
    with install(), serving(0), leaving("varlen: a device that Rapt cannot use"):
        assert attend(q).shape == q.shape
