"""cuda-sm90 on CUDA tensors, against the oracle. Each test has "forward" or "backward" in its name,
by which tools/check-gpu.sh proves one pass at a time."""

import pytest
import torch

import rapt
from support.accuracy import Expectation, GradientExpectation, assert_same_bits
from support.caches import FLOAT8, dequantise, in_cache, quantise, run_cached
from support.calls import Result, dense_call, packed_call, run
from support.devices import on, on_host
from support.gpu import captured, never_waiting
from support.gradients import normal_upstream, run_backward
from support.training import assert_identical, train

# A call that fell back on cuda-sm80 would prove nothing.
pytestmark = pytest.mark.filterwarnings("error:NVRTC has serialised")

SM90 = "cuda-sm90"
BF16 = torch.bfloat16


def long_call(dim=128, dtype=BF16, heads=(4, 2), **options):
    """It has more tiles than a ring has stages, and every block of rows or keys ends ragged."""
    return dense_call((2, heads[0], 450, dim), (2, heads[1], 710, dim), dtype=dtype, **options)


CALLS = {
    "64": lambda: long_call(64),
    "128 causal": lambda: long_call(causal=True),
    "256 causal": lambda: long_call(256, causal=True),
    "192 and 128": lambda: long_call(192, value_dim=128, causal=True),
    "72 float16": lambda: long_call(72, torch.float16, window=(200, 30)),
    "odd group": lambda: long_call(heads=(3, 1), causal=True),
    "key mask": lambda: long_call(key_mask=torch.rand(2, 710) > 0.3),
    "function": lambda: long_call(mask=lambda b, h, p, j: (p // 200 == j // 200) | (j < 4)),
    "score terms": lambda: long_call(
        softcap=5.0, alibi=torch.rand(4) / 16, sinks=torch.randn(4), dropout=0.1, seed=3
    ),
    "packed": lambda: packed_call([300, 0, 1, 9], [650, 5, 90, 700], dim=128, dtype=BF16),
}


@pytest.mark.parametrize("name", CALLS)
def test_forward(device, name):
    call = CALLS[name]()
    Expectation(call).check(on_host(run(on(device, call), SM90)))


@pytest.mark.parametrize("name", CALLS)
def test_backward(device, name):
    call = CALLS[name]()
    upstream = normal_upstream(call, lse=True)
    gradients = run_backward(on(device, call), Result(*(x.to(device) for x in upstream)), SM90)
    GradientExpectation(call, upstream).check(on_host(gradients))


@pytest.mark.parametrize("page_size", [None, 16, 128])
@pytest.mark.parametrize(("dtype", "scale"), [(BF16, None), (torch.int8, 1 / 32), (FLOAT8, 1 / 4)])
def test_forward_from_a_cache(device, dtype, scale, page_size):
    lengths = [1, 8, 16, 150], [1500, 3000, 17, 700]
    call = packed_call(*lengths, heads=(8, 2), dim=128, dtype=BF16, causal=True)
    stored = {name: quantise(call[name], dtype, scale or 1) for name in "kv"}
    call |= {name: dequantise(stored[name], scale or 1).to(BF16) for name in "kv"}
    arguments = in_cache(call | stored, page_size) | {"k_scale": scale, "v_scale": scale}
    Expectation(call).check(on_host(run_cached(on(device, arguments), SM90)))


def crowd(device):
    """q, k and v with several work items for each block of a whole GPU."""
    return list(torch.randn(3, 6, 2000, 8, 128, dtype=BF16, device=device))


def attend(q, k, v):
    return rapt.attention(q, k, v, causal=True, backend=SM90)


def test_forward_gives_a_sequence_its_own_bits_in_a_crowd(device):
    inputs = crowd(device)
    alone = torch.cat([attend(*(x[n, None] for x in inputs)) for n in range(len(inputs[0]))])
    for _ in range(5):
        assert torch.equal(attend(*inputs), alone)


def test_backward_adds_in_the_same_order_at_each_run(device):
    inputs = crowd(device)
    expected = train(attend, inputs)
    for _ in range(10):
        assert_identical(train(attend, inputs), expected)


def test_forward_never_waits_and_can_be_replayed(device):
    """Each replay must find the counter of work items at zero again."""
    call = on(device, long_call(causal=True))
    replay = captured(lambda: run(call, SM90))
    for _ in range(2):
        call["q"].normal_()
        with never_waiting():
            expected = run(call, SM90)
        assert_same_bits(replay(), expected)


def test_backward_can_be_replayed(device):
    """Each replay must find the sums of dQ and their turns at zero again."""
    inputs = crowd(device)

    def gradients():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(attend(*leaves), leaves, inputs[0])

    replay = captured(gradients)
    for _ in range(2):
        inputs[0].normal_()
        assert_identical(replay(), gradients())
