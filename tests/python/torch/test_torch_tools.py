"""Rapt's own calls among PyTorch's tools: counters, the profiler, batches and collectives."""

import functools

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import rapt
from support.training import as_function, assert_identical, full_call, leaves, train


def flops_of(program):
    with FlopCounterMode(display=False) as counter:
        program()
    return counter.get_total_flops()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_pass_counts_as_its_matrix_products_do(mode):
    q, k, v = torch.randn(2, 4, 5, 8), torch.randn(2, 4, 7, 8), torch.randn(2, 4, 7, 3)
    with mode():
        counted = flops_of(lambda: rapt.attention(q, k[:, :2], v[:, :2], layout="bhsd"))
    assert counted == flops_of(lambda: q @ k.mT @ v)


def test_a_backward_pass_counts_its_products_and_the_recomputed_scores():
    q, k, v = leaves([torch.randn(2, 4, 5, 8), torch.randn(2, 4, 7, 8), torch.randn(2, 4, 7, 3)])
    out, dense = rapt.attention(q, k, v, layout="bhsd"), q @ k.mT @ v
    assert flops_of(out.sum().backward) == flops_of(dense.sum().backward) + flops_of(
        lambda: q @ k.mT
    )


def test_ragged_calls_count_each_sequences_own_pairs():
    x, cache = torch.randn(7, 2, 8), torch.randn(2, 9, 2, 8)
    for_a_pair = 2 * 2 * (8 + 8)
    packed = flops_of(lambda: rapt.attention_packed(x, x, x, [0, 3, 7], [0, 5, 7]))
    assert packed == (3 * 5 + 4 * 2) * for_a_pair
    cached = flops_of(lambda: rapt.attention_cached(cache[:, :2], cache, cache, [4, 6]))
    assert cached == 2 * (4 + 6) * for_a_pair


def test_eager_calls_show_in_the_profiler_with_their_shapes():
    x = torch.randn(1, 5, 2, 8)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        rapt.attention(x, x, x)
        rapt.attention_cached(x, x, x, [5])
        rapt.attention(*leaves([x, x, x])).sum().backward()
    events = [event for event in profile.function_events if event.name.startswith("rapt::")]
    names = [event.name.removeprefix("rapt::") for event in events]
    assert names == ["forward", "attend_cached", "forward", "backward"]
    assert all(event.input_shapes == [[1, 5, 2, 8]] * 3 for event in events)


def test_the_other_calls_show_in_the_profiler():
    x, lse = torch.randn(1, 5, 2, 8), torch.randn(1, 2, 5)
    with torch.autograd.profiler.profile() as profile:
        rapt.weights(x, x)
        rapt.merge([x, x], [lse, lse])
        rapt.write_cache(x.clone(), x.clone(), x[0, :1], x[0, :1], [3])
    names = [event.name for event in profile.function_events if event.name.startswith("rapt::")]
    assert names == ["rapt::weigh", "rapt::merge", "rapt::write_cache"]


def test_bad_input_gets_rapts_error_in_the_profiler():
    x = torch.randn(1, 5, 2, 8)
    profile = torch.autograd.profiler.profile(record_shapes=True)
    with profile, pytest.raises(rapt.ArgumentTypeError, match="k is"):
        rapt.attention(x, x.numpy(), None)


@pytest.mark.parametrize("storage", ["dense", "packed"])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["out", "lse", "both"])
def test_batched_gradients_equal_a_loop(storage, used):
    attend, inputs = as_function(full_call(storage))
    inputs = leaves(inputs)
    results = [result for index, result in enumerate(attend(*inputs)) if index in used]
    incoming = [torch.randn(3, *result.shape) for result in results]
    pull = functools.partial(torch.autograd.grad, results, inputs, retain_graph=True)
    expected = zip(*(pull(entry) for entry in zip(*incoming, strict=True)), strict=True)
    assert_close(pull(incoming, is_grads_batched=True), tuple(map(torch.stack, expected)))


def test_batched_gradients_pass_through_a_merge():
    def attend(x):
        parts = [rapt.attention(x, half, half, return_lse=True) for half in x.chunk(2)]
        return rapt.merge(*zip(*parts, strict=True))[0]

    jacobian = functools.partial(torch.autograd.functional.jacobian, attend, torch.randn(4, 1, 2))
    assert_close(jacobian(vectorize=True), jacobian())


def test_what_was_made_in_inference_mode_may_be_needed_by_the_backward_pass():
    call = full_call("packed")
    with torch.inference_mode():
        made = {name: call[name].clone() for name in ("mask", "key_mask", "cu_seqlens_q", "alibi")}
    assert_identical(train(*as_function(call | made)), train(*as_function(call)))


class Arriving(AsyncCollectiveTensor):
    """Its memory holds its values only once it has been waited for."""

    @staticmethod
    def __new__(cls, values):
        pending = super().__new__(cls, torch.zeros_like(values))
        pending.arrival = values
        return pending

    def trigger_wait(self):
        return self.elem.copy_(self.arrival)


def test_a_collectives_pending_result_is_waited_for():
    q, k, v, gradient = torch.randn(4, 1, 5, 2, 8)
    bias = torch.randn(5, 5)

    def results(wrap):
        tracked = q.clone().requires_grad_()
        out = rapt.attention(tracked, wrap(k), wrap(v), bias=wrap(bias))
        return [
            *torch.autograd.grad(out, tracked, wrap(gradient)),
            rapt.attention(wrap(q), wrap(k), wrap(v)),
            rapt.attention_cached(wrap(q), k, v, [5]),
            rapt.weights(wrap(q), wrap(k)),
        ]

    assert_identical(results(Arriving), results(lambda tensor: tensor))
