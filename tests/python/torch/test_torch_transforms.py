"""torch.func: vmap, grad, and one inside the other."""

import pytest
import torch

import rapt
from support.calls import entry_point
from support.training import as_function, assert_identical, full_call, loss_of, train

EVERY_INPUT = tuple(range(6))


@pytest.fixture(params=["dense", "packed"])
def call(request):
    return full_call(request.param)


def stacked(rows):
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def other_value(name, tensor):
    if name.startswith("cu_seqlens"):
        return tensor - torch.tensor([0, 1, 0], dtype=tensor.dtype)
    return tensor.flip(0)


@pytest.mark.parametrize(
    "name", ["q", "k", "v", "q_start", "key_mask", "mask", "alibi", "sinks", "cu_seqlens_k"]
)
def test_vmap_over_any_array_equals_a_loop(name):
    call = full_call("packed")

    def attend(value):
        return entry_point(call)(**call | {name: value}, return_lse=True)

    values = [call[name], other_value(name, call[name])]
    actual = torch.vmap(attend, in_dims=1)(torch.stack(values, 1))
    assert_identical(list(actual), stacked(map(attend, values)))


def test_vmaps_nest_and_may_be_empty():
    x = torch.randn(2, 3, 5, 2, 4)
    attend = torch.vmap(torch.vmap(lambda x: rapt.attention(x, x, x)))
    assert_identical(attend(x), rapt.attention(x, x, x))
    assert torch.vmap(lambda x: rapt.attention(x, x, x))(x[:0]).shape == (0, 3, 5, 2, 4)


def test_grad_and_vjp_equal_autograd(call):
    attend, inputs = as_function(call)
    out, lse, *expected = train(attend, inputs)
    gradients = torch.func.grad(lambda *inputs: loss_of(attend(*inputs)), EVERY_INPUT)(*inputs)
    assert_identical(list(gradients), expected)
    _, pull_back = torch.func.vjp(attend, *inputs)
    assert_identical(list(pull_back((2 * out, 2 * lse))), expected)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_vmap_of_grad_gives_each_sample_the_gradients_of_shared_inputs(call, is_compiled):
    attend, (q, *shared) = as_function(call)
    samples = torch.randn(2, *q.shape)
    gradients = torch.func.grad(lambda *inputs: loss_of(attend(*inputs)), EVERY_INPUT)
    function = torch.vmap(gradients, in_dims=(0, *[None] * 5))
    if is_compiled:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    expected = stacked(train(attend, [sample, *shared])[2:] for sample in samples)
    assert_identical(list(function(samples, *shared)), expected)


def test_autograd_reaches_through_vmap():
    inputs = torch.randn(3, 2, 5, 2, 4)
    assert_identical(train(torch.vmap(rapt.attention), inputs), train(rapt.attention, inputs))


def test_jacrev_equals_the_jacobian_of_autograd():
    q, k, v = torch.randn(3, 3, 1, 2)
    expected = torch.autograd.functional.jacobian(lambda q: rapt.attention(q, k, v), q)
    assert_identical(torch.func.jacrev(rapt.attention)(q, k, v), expected)


def test_slopes_are_refused_a_gradient_inside_a_transform():
    x = torch.randn(3, 1, 2)
    with pytest.raises(rapt.UnsupportedError, match="alibi requires a gradient"):
        torch.func.grad(lambda slopes: rapt.attention(x, x, x, alibi=slopes).sum())(torch.ones(1))
