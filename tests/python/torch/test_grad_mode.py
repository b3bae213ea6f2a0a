"""The forward result never depends on grad mode, and no gradient is silently lost."""

import contextlib
import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import rapt
from support.arrays import to_numpy
from support.calls import dense_call, entry_point, packed_call
from support.errors import UNTOUCHED, assert_refused
from support.training import assert_identical, loss_of

DIFFERENTIABLE = ["q", "k", "v", "bias", "sinks"]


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


def attend(call):
    return entry_point(call)(**call, return_lse=True)


def step(model, tokens, wrap=lambda block: block):
    """The output of a training step, and the gradient of each parameter that has one."""
    model.zero_grad()
    out = tokens
    for block in model:
        out = wrap(block)(out)
    loss_of(out).backward()
    return out.detach(), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_gives_the_same_output_with_grad_mode_off(model, tokens, mode):
    with mode():
        out = model(tokens)
    assert not out.requires_grad
    assert_identical(out, model(tokens))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_model_gives_the_same_output_and_gradients_under_a_checkpoint(model, tokens, reentrant):
    # A reentrant checkpoint runs its forward pass with grad mode off.
    def wrap(block):
        return functools.partial(checkpoint, block, use_reentrant=reentrant)

    tokens.requires_grad_()
    expected = step(model, tokens)
    assert len(expected[1]) == 24
    assert_identical(step(model, tokens, wrap), expected)


@pytest.mark.parametrize("learned", range(3), ids=list("qkv"))
def test_a_model_may_learn_only_one_of_q_k_and_v(model, tokens, learned):
    out, gradients = step(model, tokens)
    model.requires_grad_(False)[0].projections[learned].requires_grad_()
    names = [f"0.projections.{learned}.{name}" for name in ("weight", "bias")]
    assert_identical(step(model, tokens), (out, {name: gradients[name] for name in names}))


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "alibi"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parameter_is_accepted_with_grad_mode_off(call, mode, name):
    expected = attend(call)
    call[name] = torch.nn.Parameter(call[name])
    with mode():
        assert_identical(attend(call), expected)


@pytest.mark.parametrize("mode", [torch.inference_mode, contextlib.nullcontext])
def test_tensors_made_in_inference_mode_are_accepted(call, mode):
    with torch.inference_mode():
        inferred = call | {name: call[name].clone() for name in "qkv"}
    with mode():
        result = attend(inferred)
    assert_identical(result, attend(call))


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "out"])
def test_out_is_refused_when_a_gradient_is_needed(call, name):
    call["out"] = torch.full_like(call["q"], UNTOUCHED)
    call[name].requires_grad_()
    assert_refused(call, rapt.UnsupportedError, name, "out")
    with torch.no_grad():
        assert attend(call)[0] is call["out"]


def test_slopes_that_need_a_gradient_are_refused(call):
    call["alibi"].requires_grad_()
    with pytest.raises(rapt.UnsupportedError, match="alibi requires a gradient"):
        attend(call)


@pytest.mark.parametrize("name", ["scale", "softcap", "dropout"])
def test_a_scalar_that_needs_a_gradient_is_refused(call, name):
    call["out"] = torch.full_like(call["q"], UNTOUCHED)
    assert_refused(call | {name: torch.ones((), requires_grad=True)}, rapt.UnsupportedError, name)


@pytest.mark.parametrize("name", ["bias", "alibi", "sinks"])
def test_a_gradient_that_a_numpy_result_cannot_carry_is_refused(call, name):
    call["out"] = torch.full_like(call["q"], UNTOUCHED)
    call |= {key: to_numpy(call[key]) for key in ("q", "k", "v", "out")}
    call[name].requires_grad_()
    assert_refused(call, rapt.UnsupportedError, name)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_forward_mode_tangent_reaches_out_in_any_grad_mode(call, mode, name):
    tangent, expected = torch.randn_like(call[name]), attend(call)
    pushed = torch.func.jvp(lambda x: attend(call | {name: x}), (call[name],), (tangent,))[1]
    with forward_ad.dual_level(), mode():
        assert_identical(attend(call), expected)
        out = torch.full_like(call["q"], UNTOUCHED)
        attend(call | {name: forward_ad.make_dual(call[name], tangent), "out": out})
        assert_identical(tuple(forward_ad.unpack_dual(out)), (expected[0], pushed[0]))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_tangent_of_the_slopes_is_refused_and_not_dropped(call, mode):
    with forward_ad.dual_level(), mode():
        call["out"] = torch.full_like(call["q"], UNTOUCHED)
        dual = forward_ad.make_dual(call["alibi"], torch.ones_like(call["alibi"]))
        assert_refused(call | {"alibi": dual}, rapt.UnsupportedError, "alibi", "tangent")


def test_a_call_that_needs_gradients_can_be_explained():
    q = torch.randn(5, 2, 8)
    assert rapt.explain(torch.nn.Parameter(q), q, q, dropout=0.5) == rapt.explain(q, q, q)


def test_autograd_notices_that_out_was_overwritten(call):
    out = torch.ones_like(call["q"])
    loss = (torch.ones(1, requires_grad=True) * out).sum()
    attend(call | {"out": out})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
