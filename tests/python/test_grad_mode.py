"""The forward result never depends on grad mode, and no gradient is silently lost."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import rapt
from support.accuracy import assert_same_bits, check
from support.calls import dense_call, packed_call, run
from support.errors import UNTOUCHED, assert_refused

DIFFERENTIABLE = ["q", "k", "v", "bias", "alibi", "sinks"]


class Block(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend
        self.projections = torch.nn.ModuleList(torch.nn.Linear(128, 128) for _ in "qkv")

    def forward(self, x):
        q, k, v = (linear(x).unflatten(-1, (4, 32)) for linear in self.projections)
        return x + rapt.attention(q, k, v, causal=True, backend=self.backend).flatten(-2)


@pytest.fixture
def model(backend):
    return torch.nn.Sequential(*(Block(backend) for _ in range(4))).bfloat16()


@pytest.fixture
def tokens():
    return torch.randn(2, 16, 128).bfloat16()


@pytest.fixture(params=["dense", "packed"])
def call(request):
    options = {"bias": torch.randn(5, 5), "alibi": torch.rand(4), "sinks": torch.randn(4)}
    if request.param == "dense":
        return dense_call((1, 4, 5, 8), **options)
    return packed_call([2, 5], [2, 5], **options)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_gives_the_same_output_with_grad_mode_off(model, tokens, mode):
    with mode():
        out = model(tokens)
    assert_same_bits(out, model.requires_grad_(False)(tokens))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_model_gives_the_same_output_under_a_checkpoint(model, tokens, reentrant):
    expected = model.requires_grad_(False)(tokens)
    # A reentrant checkpoint runs its forward pass with grad mode off.
    out = tokens.requires_grad_(reentrant)
    for block in model:
        out = checkpoint(block, out, use_reentrant=reentrant)
    assert_same_bits(out.detach(), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parameter_is_accepted_with_grad_mode_off(call, backend, mode, name):
    expected = check(call, backend)
    call[name] = torch.nn.Parameter(call[name])
    with mode():
        result = run(call, backend)
    assert_same_bits(result, expected)


@pytest.mark.parametrize("mode", [torch.inference_mode, contextlib.nullcontext])
def test_tensors_made_in_inference_mode_are_accepted(call, mode):
    with torch.inference_mode():
        inferred = call | {name: call[name].clone() for name in "qkv"}
    with mode():
        result = run(inferred)
    assert_same_bits(result, run(call))


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "out"])
def test_a_tensor_that_needs_a_gradient_is_refused_and_not_detached(call, name):
    call["out"] = torch.full_like(call["q"], UNTOUCHED)
    call[name].requires_grad_()
    assert_refused(call, rapt.UnsupportedError, name)


def test_one_bias_among_several_that_needs_a_gradient_is_refused(call):
    call["out"] = torch.full_like(call["q"], UNTOUCHED)
    call["bias"] = [call["bias"], torch.zeros(5, 5, requires_grad=True)]
    assert_refused(call, rapt.UnsupportedError, "bias")


@pytest.mark.parametrize("name", ["scale", "softcap"])
def test_a_scalar_that_needs_a_gradient_is_refused(call, name):
    call["out"] = torch.full_like(call["q"], UNTOUCHED)
    assert_refused(call | {name: torch.ones((), requires_grad=True)}, rapt.UnsupportedError, name)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_forward_mode_tangent_is_refused_and_not_dropped(call):
    call["out"] = torch.full_like(call["q"], UNTOUCHED)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(call["q"], torch.ones_like(call["q"]))
        assert_refused(call | {"q": dual}, rapt.UnsupportedError, "q")


def test_autograd_notices_that_out_was_overwritten(call):
    out = torch.ones_like(call["q"])
    loss = (torch.ones(1, requires_grad=True) * out).sum()
    run(call | {"out": out})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
