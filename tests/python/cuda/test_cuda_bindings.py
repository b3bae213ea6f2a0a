"""What PyTorch's routes ask of the module, with the stand-in's arrays in place of tensors."""

import pytest
import torch
from stand_in import GpuArray, count, side_stream

import rapt
from rapt import _native
from rapt._arrays import kind_of, view
from rapt._calls import ATTEND
from support.accuracy import Expectation, GradientExpectation
from support.arrays import map_arrays
from support.calls import dense_call
from support.gradients import normal_upstream


def lend_queue(monkeypatch, array, stream, workspace):
    queue = _native.Queue(stream, workspace, False)
    monkeypatch.setattr(kind_of("q", array), "queue", lambda like: queue)


def decoding():
    """Its keys are split, which takes a workspace."""
    call = dense_call((1, 2, 1, 16), (1, 1, 5000, 16))
    arrays = map_arrays(GpuArray, call | {"out": torch.zeros(1, 2, 1, 16)})
    rapt.attention(**arrays)
    return call, arrays | {"out": GpuArray(torch.zeros(1, 2, 1, 16))}


def test_a_call_takes_its_stream_and_its_workspace_from_the_queue(monkeypatch):
    (call, arrays), lent = decoding(), []

    def workspace(size):
        lent.append(GpuArray(torch.empty(size, dtype=torch.uint8)))
        return view("workspace", lent[-1])

    with side_stream() as stream:
        lend_queue(monkeypatch, arrays["q"], stream, workspace)
        before = count("allocations"), count("synchronisations")
        rapt.attention(**arrays)
        assert (count("allocations"), count("synchronisations")) == before
        assert not arrays["out"].fetch().any()  # That waits for the default stream alone.
    assert lent
    Expectation(call).check_output(arrays["out"].fetch())


def test_the_allocators_own_error_reaches_the_caller(monkeypatch):
    def workspace(size):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    _, arrays = decoding()
    lend_queue(monkeypatch, arrays["q"], 0, workspace)
    with pytest.raises(torch.OutOfMemoryError):
        rapt.attention(**arrays)


def backward_of(call):
    arguments = _native.Arguments(kind_of("q", call["q"]).lender, ATTEND, call["q"], dict(call))
    out, _, statistics, backend, _ = _native.attend(arguments, saves=True)
    return lambda upstream, gradients, deterministic: _native.differentiate(
        arguments, out, statistics, GpuArray(upstream.out), None,
        lambda key, *_: gradients.get(key), backend, deterministic,
    )  # fmt: skip


def test_the_backward_pass_takes_a_start_and_a_seed_from_the_gpu():
    call = dense_call((2, 2, 9, 16), (2, 1, 12, 16), causal=True, q_start=2, dropout=0.5, seed=3)
    arrays = map_arrays(GpuArray, call | {"q_start": torch.tensor(2), "seed": torch.tensor(3)})
    upstream, gradients = normal_upstream(call), {name: GpuArray(call[name]) for name in "qkv"}
    backward_of(arrays)(upstream, gradients, False)
    GradientExpectation(call, upstream).check({name: x.fetch() for name, x in gradients.items()})


def test_a_deterministic_backward_pass_gives_a_shared_bias_the_same_bits():
    call = dense_call((8, 2, 9, 16), (8, 2, 12, 16), bias=torch.randn(1, 12))
    backward, upstream = backward_of(map_arrays(GpuArray, call)), normal_upstream(call)

    def bias_gradient(deterministic):
        gradient = GpuArray(call["bias"])
        backward(upstream, {"bias": gradient}, deterministic)
        return gradient.fetch()

    varying, fixed = ([bias_gradient(flag) for _ in range(6)] for flag in (False, True))
    assert all(torch.equal(each, fixed[0]) for each in fixed)
    assert not all(torch.equal(each, varying[0]) for each in varying)
    torch.testing.assert_close(fixed[0], varying[0])
