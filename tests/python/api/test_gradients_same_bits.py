"""On one back end, a sequence's gradients depend on nothing but its own inputs and options."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rapt
from support import oracle
from support.accuracy import GradientExpectation, assert_same_bits
from support.calls import Result, backends_for, dense_call, packed_call, token_axis
from support.gradients import differentiable_inputs, normal_upstream, run_backward
from support.random_calls import describe, draw_call, store_at_random, with_garbage

# Far from the seeds of the property test, so that these are other calls.
SEEDS = range(2 * 10**6, 2 * 10**6 + 12)
DROPOUT = {"dropout": 0.2, "seed": 5}

# Threads must share a head where there are too few, and take turns at a gradient that heads share.
WORKLOADS = {
    "one head": lambda: dense_call((1, 1, 1100, 8), (1, 1, 900, 8)),
    "one causal head": lambda: dense_call((1, 1, 1300, 8), causal=True, **DROPOUT),
    "one head in a window": lambda: dense_call((1, 1, 1300, 8), window=(300, 40)),
    "one group": lambda: dense_call((1, 3, 500, 8), (1, 1, 700, 8), dtype=torch.bfloat16),
    "long decode": lambda: dense_call((1, 4, 1, 16), (1, 1, 8000, 16), sinks=torch.randn(4)),
    "ragged": lambda: packed_call([1, 400, 0, 3, 50], [3000, 400, 9, 700, 1], dim=8, causal=True),
    "biases of one head": lambda: dense_call(
        (1, 1, 800, 8),
        bias=[torch.randn(shape) for shape in [(800, 800), (1, 800), (800, 1), (1, 1)]],
        sinks=torch.randn(1),
    ),
    "bias shared by all": lambda: dense_call((3, 2, 300, 8), bias=torch.randn(300, 300)),
    "bias shared by the batch": lambda: dense_call(
        (5, 4, 130, 8), (5, 2, 130, 8), bias=torch.randn(1, 4, 130, 130), sinks=torch.randn(4)
    ),
    "bias shared by the heads": lambda: dense_call((4, 5, 130, 8), bias=torch.randn(4, 1, 1, 130)),
    "triangle": lambda: dense_call(
        (1, 40, 2, 40, 8), bias=[torch.randn(1, 40, 1, 1, 40), torch.randn(1, 1, 2, 40, 40)]
    ),
}


def each_backend(call):
    print(describe(call))
    for backend in backends_for(call["q"].dtype):
        print("on", backend)
        yield backend


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_run_and_the_thread_count_change_no_bit(workload):
    call = WORKLOADS[workload]()
    upstream = normal_upstream(call, lse=True)
    expectation = GradientExpectation(call, upstream)
    for backend in each_backend(call):
        rapt.set_num_threads(1)
        expected = run_backward(call, upstream, backend)
        expectation.check(expected)
        for threads in (3,) if backend == "reference" else (2, 2, 3, 7, 32):
            rapt.set_num_threads(threads)
            assert_same_bits(run_backward(call, upstream, backend), expected)


def test_backward_passes_from_several_threads_at_once_change_no_bit():
    calls = [make() for make in WORKLOADS.values()]
    upstreams = [normal_upstream(call) for call in calls]
    expected = tuple(map(run_backward, calls, upstreams))
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(tuple(pool.map(run_backward, calls, upstreams)), expected)


@pytest.mark.parametrize(("q_length", "k_length"), [(1, 1000), (300, 200)])
def test_batch_mates_change_no_bit(dtype, q_length, k_length):
    options = {
        "causal": True,
        "q_start": torch.randint(-q_length // 2, k_length // 2, (6,)),
        "key_mask": torch.rand(6, k_length) < torch.linspace(0, 1.2, 6)[:, None],
        "alibi": torch.rand(6, 2) / 100,
    }
    call = dense_call((6, 2, q_length, 8), (6, 1, k_length, 8), dtype=dtype)
    upstream = normal_upstream(call, lse=True)
    call["q"][1] = call["v"][4] = upstream.out[2] = math.nan
    rapt.set_num_threads(3)  # Few enough to give each a sequence, and too many for one alone.
    for backend in each_backend(call):
        together = run_backward(call | options, upstream, backend)
        for b in (0, 3, 5):
            alone = call | {name: call[name][b] for name in "qkv"}
            alone |= oracle.sequence_options(options, b, q_length, k_length)
            gradients = run_backward(alone, Result(upstream.out[b], upstream.lse[b]), backend)
            assert_same_bits({name: together[name][b] for name in "qkv"}, gradients)


@pytest.mark.parametrize("seed", SEEDS)
def test_packing_changes_no_bit(seed):
    call = draw_call(seed, packed=True)
    upstream = normal_upstream(call, lse=True)
    offsets = ("cu_seqlens_q", "cu_seqlens_k")
    options = {name: call[name] for name in call.keys() - {"q", "k", "v", *offsets}}
    spans = list(zip(*(oracle.spans(call[name]) for name in offsets), strict=True))

    def part(array, span):
        return array.narrow(token_axis(call), span.start, span.stop - span.start)

    def parts(arrays, rows, keys):
        return {name: part(arrays[name], rows if name == "q" else keys) for name in "qkv"}

    for backend in each_backend(call):
        together = run_backward(call, upstream, backend, "qkv")
        for b, (rows, keys) in enumerate(spans):
            lengths = rows.stop - rows.start, keys.stop - keys.start
            alone = parts(call, rows, keys) | oracle.sequence_options(options, b, *lengths)
            own = Result(part(upstream.out, rows), upstream.lse[:, rows])
            assert_same_bits(parts(together, rows, keys), run_backward(alone, own, backend, "qkv"))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_strides_change_no_bit(seed):
    call = draw_call(seed) | DROPOUT
    upstream = normal_upstream(call, lse=True)
    stored = store_at_random(call, random.Random(seed), as_numpy=False, numpy_options=0)
    for backend in each_backend(call):
        expected = run_backward(call, upstream, backend, "qkv")
        assert_same_bits(run_backward(stored, upstream, backend, "qkv"), expected)


def test_asking_for_fewer_gradients_changes_no_bit(backend, dtype, queries):
    learned = {
        "bias": [torch.randn(queries, 90), torch.randn(2, 1, 1, 90)],
        "sinks": torch.randn(4),
    }
    call = dense_call((2, 4, queries, 8), (2, 2, 90, 8), dtype=dtype, softcap=5.0, **learned)
    call |= DROPOUT
    upstream = normal_upstream(call, lse=True)
    every = run_backward(call, upstream, backend)
    for name in differentiable_inputs(call):
        assert_same_bits(run_backward(call, upstream, backend, [name]), {name: every[name]})


HIDING = {
    "causal": lambda rows: {"causal": True, "q_start": 30},
    "window": lambda rows: {"window": (20, 5), "q_start": 100},
    "key_mask": lambda rows: {"key_mask": torch.rand(2, 300) < 0.7, **DROPOUT},
    "mask": lambda rows: {"mask": torch.rand(2, 2, rows, 300) < 0.5 / rows},
    "bias": lambda rows: {"bias": (torch.rand(2, 2, rows, 300) < 0.5 / rows).float().log()},
    "under softcap": lambda rows: {"key_mask": torch.rand(2, 300) < 0.7, "softcap": 5.0},
}


@pytest.mark.parametrize("hiding", HIDING)
def test_garbage_in_keys_that_no_query_sees_changes_no_bit(dtype, queries, hiding):
    call = dense_call((2, 2, queries, 5), (2, 1, 300, 5), dtype=dtype, bias=torch.randn(1, 300))
    call |= HIDING[hiding](queries)
    upstream, unseen = normal_upstream(call, lse=True), oracle.unseen_keys(call)[..., 0]
    assert unseen.any()
    dirty = [with_garbage(call, x) for x in (math.nan, -math.inf, torch.finfo(dtype).max)]
    for backend in each_backend(call):
        expected = run_backward(call, upstream, backend)
        assert not expected["k"][unseen].any()
        assert not expected["v"][unseen].any()
        for variant in dirty:
            gradients = run_backward(variant, upstream, backend)
            assert_same_bits(gradients, expected)
