"""The backward pass on its own, from an lse."""

import math
import random

import numpy as np
import pytest
import torch

import rapt
from support.accuracy import GradientExpectation, assert_same_bits
from support.arrays import map_arrays, to_torch
from support.calls import (
    Result,
    backend_or_torch,  # noqa: F401
    backends_for,
    dense_call,
    run,
)
from support.gradients import from_lse, normal_upstream
from support.random_calls import describe, draw_call, draw_dropout


def gradients_of(call, upstream, backend=None):
    return from_lse(call | {"backend": backend}, upstream, run(call, backend))


@pytest.mark.parametrize("seed", range(30))
def test_a_random_call_agrees_with_the_definition(seed):
    call, rng = draw_call(seed), random.Random(f"lse {seed}")
    if rng.random() < 0.4:
        call |= draw_dropout(rng)
    upstream = normal_upstream(call, lse=rng.random() < 0.5)
    print(describe(call))
    expectation = GradientExpectation(call, upstream)
    for backend in backends_for(call["q"].dtype):
        print("on", backend)
        expectation.check(gradients_of(call, upstream, backend))


def test_numpy_arrays_give_the_bits_of_tensors():
    call = dense_call((2, 4, 30, 16), (2, 2, 50, 16), value_dim=8, causal=True)
    upstream = normal_upstream(call)
    saved = [x.numpy() for x in run(call)]
    found = from_lse(map_arrays(np.asarray, call), Result(upstream.out.numpy(), None), saved)
    for name, expected in gradients_of(call, upstream).items():
        assert isinstance(found[name], np.ndarray)
        assert_same_bits(to_torch(found[name]), expected)


def test_parts_of_the_keys_share_out_the_gradients(backend, queries):
    call = dense_call((2, 4, queries, 16), (2, 2, 150, 16), causal=True, sinks=torch.randn(4))
    upstream, whole = normal_upstream(call, lse=True), run(call, backend)
    parts = []
    for keys in (slice(0, 1), slice(1, 149), slice(149, 150)):
        part = {name: call[name][:, :, keys] for name in "kv"}
        part |= {"q_start": 150 - queries - keys.start, "backend": backend}
        parts.append(from_lse(call | part, upstream, whole))
    joined = {name: torch.cat([part[name] for part in parts], 2) for name in "kv"}
    GradientExpectation(call, upstream).check(joined | {"q": sum(part["q"] for part in parts)})


@pytest.mark.parametrize("mark", [math.inf, -math.inf])
def test_a_row_whose_lse_is_infinite_takes_no_gradient(backend, queries, mark):
    call = dense_call((1, 1, queries, 8), (1, 1, 70, 8))
    upstream, saved = normal_upstream(call), run(call, backend)
    upstream.out[:, :, 0] = 0
    expectation = GradientExpectation(call, upstream)
    saved.lse[:, :, 0] = mark
    poisoned = upstream.out.index_fill(2, torch.tensor(0), math.nan)
    expectation.check(from_lse(call | {"backend": backend}, Result(poisoned, None), saved))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lse": torch.zeros(1, 5, 2)}, r"lse has shape \(1, 5, 2\); expected \(1, 2, 5\)"),
        ({"lse": torch.zeros(1, 2, 5).half()}, "lse is float16; expected float32"),
        ({"lse": None}, "lse"),
        ({"lse": np.zeros((1, 2, 5), np.float32)}, "lse"),
        ({"out": torch.zeros(1, 5, 2, 4)}, "out has shape"),
        ({"grad_out": torch.zeros(1, 5, 2, 4)}, "the gradient of out has shape"),
        ({"dropout": 0.5}, "dropout is given without seed"),
        ({"cu_seqlens_q": [0, 5]}, "expected both"),
        ({"return_lse": True}, "unexpected keyword"),
    ],
)
def test_bad_input_is_refused_by_name(change, message):
    arrays = dict.fromkeys(("grad_out", "q", "k", "v", "out"), torch.zeros(1, 5, 2, 8))
    with pytest.raises(rapt.Error, match=message):
        rapt.attention_backward(**arrays | {"lse": torch.zeros(1, 2, 5)} | change)


def test_it_compiles_whole_and_maps():
    q, k, v, grad_out = torch.randn(4, 3, 9, 2, 8)

    def both(q, k, v, grad_out):
        saved = rapt.attention(q, k, v, causal=True, return_lse=True)
        return rapt.attention_backward(grad_out, q, k, v, *saved, causal=True)

    for other in (torch.compile(both, fullgraph=True, backend="aot_eager"), torch.vmap(both)):
        for pair in zip(other(q, k, v, grad_out), both(q, k, v, grad_out), strict=True):
            assert_same_bits(*pair)


def test_its_results_are_never_differentiated_to_zero():
    call = dense_call((1, 2, 5, 8))
    saved, upstream = run(call), normal_upstream(call)
    gradients = from_lse(call | {"q": call["q"].requires_grad_()}, upstream, saved)
    with pytest.raises(rapt.UnsupportedError, match="attention_backward"):
        gradients["k"].sum().backward()
