"""Gradients in eager mode: what autograd hands in, what it gets back, and what it may not do."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rapt
from support.arrays import Foreign
from support.calls import entry_point
from support.training import as_function, assert_identical, full_call, leaves, loss_of, train


@pytest.fixture(params=["dense", "packed"])
def storage(request):
    return request.param


def test_the_gradients_of_every_input_pass_gradcheck(storage):
    attend, inputs = as_function(full_call(storage, torch.float64))
    assert torch.autograd.gradcheck(attend, leaves(inputs))


@pytest.mark.parametrize("index", range(6), ids=["q", "k", "v", "bias0", "bias1", "sinks"])
def test_one_gradient_alone_is_what_it_is_among_all(storage, index):
    attend, inputs = as_function(full_call(storage))
    expected = train(attend, inputs)[2:]
    inputs[index].requires_grad_()
    out, lse = attend(*inputs)
    computed = []
    out.grad_fn.register_hook(lambda gradients, _: computed.extend(gradients))
    loss_of((out, lse)).backward()
    assert_identical(inputs[index].grad, expected[index])
    assert sum(gradient is not None for gradient in computed) == 1


def test_each_gradient_has_the_type_of_its_input():
    attend, inputs = as_function(full_call("dense"))
    types = [torch.float32, *[torch.bfloat16] * 3, torch.float64, torch.float16]
    inputs = [tensor.to(dtype) for tensor, dtype in zip(inputs, types, strict=True)]
    exact = train(attend, [tensor.float() for tensor in inputs])[2:]
    expected = [gradient.to(dtype) for gradient, dtype in zip(exact, types, strict=True)]
    torch.testing.assert_close(train(attend, inputs)[2:], expected, rtol=2**-7, atol=1e-5)


def test_a_tensor_in_several_roles_gets_the_sum_of_their_gradients():
    x = torch.randn(1, 4, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: rapt.attention(x, x, x), x)


ODD_GRADIENTS = {
    "stride 0": lambda x: (torch.tensor(2.0).expand_as(x), torch.full_like(x, 2.0)),
    "transposed": lambda x: (x.mT.contiguous().mT, x),
    "negated": lambda x: (torch.complex(x, -x).conj().imag, x),
    "efficient zeros": lambda x: (torch._efficientzerotensor(x.shape), torch.zeros_like(x)),
    "sparse": lambda x: (x.to_sparse(), x),
    "none": lambda x: (None, torch.zeros_like(x)),
}


@pytest.mark.parametrize("result", [0, 1], ids=["out", "lse"])
@pytest.mark.parametrize("kind", ODD_GRADIENTS)
def test_an_incoming_gradient_may_be_stored_in_any_way(kind, result):
    attend, inputs = as_function(full_call("dense"))
    inputs = leaves(inputs)
    results = attend(*inputs)
    incoming = [torch.randn_like(tensor) for tensor in results]

    def gradients(gradient):
        incoming[result] = gradient
        given = [index for index in range(2) if incoming[index] is not None]
        return torch.autograd.grad(
            [results[i] for i in given], inputs, [incoming[i] for i in given], retain_graph=True
        )

    odd, plain = ODD_GRADIENTS[kind](incoming[result])
    assert_identical(gradients(odd), gradients(plain))


def test_create_graph_alone_gives_the_plain_gradients(storage):
    attend, inputs = as_function(full_call(storage))
    inputs = leaves(inputs)
    gradients = torch.autograd.grad(loss_of(attend(*inputs)), inputs, create_graph=True)
    assert_identical(list(gradients), train(attend, inputs)[2:])


READ_AGAIN = ["q_start", "key_mask", "mask", "alibi", "cu_seqlens_q", "cu_seqlens_k"]


@pytest.mark.parametrize("name", [*READ_AGAIN, "k", "sinks"])
def test_a_tensor_changed_between_the_passes_is_an_error(name):
    call = full_call("packed")
    call["q"].requires_grad_()
    out = rapt.attention_packed(**call)
    call[name].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("name", READ_AGAIN)
@pytest.mark.parametrize("wrap", [np.asarray, Foreign], ids=["numpy", "dlpack"])
def test_another_librarys_array_changed_between_the_passes_has_no_effect(name, wrap):
    call = full_call("packed")
    expected = train(*as_function(call))
    array = np.flip(np.flip(call[name].numpy()).copy())
    attend, inputs = as_function(call | {name: wrap(array)})

    def attend_and_change(*inputs):
        results = attend(*inputs)
        array[...] = 0
        return results

    assert_identical(train(attend_and_change, inputs), expected)


def test_a_broadcast_numpy_array_is_saved_without_its_repeats():
    q = torch.randn(1, 64, 2, 4, requires_grad=True)
    row = torch.randn(64).bfloat16()
    bias = np.broadcast_to(row.float().numpy().astype(ml_dtypes.bfloat16), (1, 2, 64, 64))
    out = rapt.attention(q, q, q, bias=bias)
    assert out.grad_fn.saved_tensors[-1].untyped_storage().nbytes() == 64 * 2
    assert_identical(out, rapt.attention(q, q, q, bias=row[None]))


def test_only_autograd_holds_the_inputs():
    q, k, v = (tensor * 2 for tensor in leaves(torch.randn(3, 4, 2, 8)))
    held = weakref.ref(k)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        out = rapt.attention(q, k, v)
    del k
    gc.collect()
    assert held() is None
    out.sum().backward()


@pytest.mark.parametrize("name", ["k", "v"])
def test_q_k_and_v_must_be_of_one_kind(name):
    call = full_call("dense")
    call["q"].requires_grad_()
    with pytest.raises(rapt.ArgumentTypeError, match=f"{name} is a NumPy array"):
        entry_point(call)(**call | {name: call[name].numpy()})


def test_the_backward_pass_runs_on_the_back_end_of_its_forward_pass(backend, monkeypatch):
    inputs = leaves(torch.randn(3, 1, 16, 2, 8))
    expected = train(lambda *qkv: rapt.attention(*qkv, backend=backend), inputs)[1:]
    with rapt.use_backend(backend):
        out = rapt.attention(*inputs)
    monkeypatch.setenv("RAPT_BACKEND", "unknown")
    assert_identical(list(torch.autograd.grad(loss_of(out), inputs)), expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_may_recompute_after_its_back_end_scope_has_ended(backend, reentrant):
    inputs = torch.randn(3, 1, 16, 2, 8)

    def attend(*qkv):
        with rapt.use_backend(backend):
            return checkpoint(rapt.attention, *qkv, use_reentrant=reentrant)

    expected = train(lambda *qkv: rapt.attention(*qkv, backend="reference"), inputs)
    torch.testing.assert_close(train(attend, inputs), expected)


def test_the_backward_pass_follows_a_recomputation_to_its_back_end(backend):
    # Scores this large differ between back ends by enough to ruin each other's saved maxima.
    *inputs, incoming = leaves(1e3 * torch.randn(4, 1, 16, 2, 8))
    with rapt.use_backend(backend):
        out = checkpoint(rapt.attention, *inputs, use_reentrant=False)
    expected = torch.autograd.grad(rapt.attention(*inputs), inputs, incoming)
    assert_identical(torch.autograd.grad(out, inputs, incoming), expected)


def test_a_checkpoint_may_recompute_after_a_dispatch_mode_has_ended():
    attend, inputs = as_function(full_call("dense", q_start=1))

    def watched(*inputs):
        with FlopCounterMode(display=False):
            return checkpoint(attend, *inputs, use_reentrant=False)

    assert_identical(train(watched, inputs), train(attend, inputs))


def test_autocast_unifies_mixed_types_and_gradients_keep_their_own():
    q, k, v = torch.randn(3, 1, 36, 4, 8)
    inputs = [q.bfloat16(), k, v]
    with pytest.raises(rapt.ArgumentTypeError, match="q is bfloat16"):
        rapt.attention(*inputs)
    out, *gradients = train(torch.autocast("cpu")(rapt.attention), inputs)
    assert out.dtype == torch.bfloat16
    assert [gradient.dtype for gradient in gradients] == [tensor.dtype for tensor in inputs]
    expected = train(rapt.attention, [tensor.bfloat16() for tensor in inputs])
    assert_identical([out, *(gradient.bfloat16() for gradient in gradients)], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_gives_the_type_that_sdpa_gives(dtype, target):
    x = torch.randn(1, 2, 4, 8, dtype=dtype)
    with torch.autocast("cpu", target):
        expected = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        assert rapt.attention(x, x, x, layout="bhsd").dtype == expected.dtype


def test_autocast_reads_broadcast_keys():
    q, k = torch.randn(3, 4, 2, 8), torch.randn(1, 4, 2, 8).expand(3, -1, -1, -1)
    with torch.autocast("cpu"), torch.no_grad():
        out = rapt.attention(q, k, k)
    assert_identical(out, rapt.attention(q.bfloat16(), k.bfloat16(), k.bfloat16()))
