"""On one back end, a sequence's result depends on nothing but its own inputs and options."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rapt
from support import oracle
from support.accuracy import assert_same_bits
from support.calls import backends_for, dense_call, packed_call, run, token_axis
from support.random_calls import describe, draw_call, store_at_random

# Far from the seeds of the property test, so that these are other calls.
SEEDS = range(10**6, 10**6 + 30)

WORKLOADS = {
    "one head": lambda: dense_call((1, 1, 700, 16), causal=True),
    "grouped": lambda: dense_call((2, 6, 100, 24), (2, 2, 230, 24), dtype=torch.bfloat16),
    "long decode": lambda: dense_call((1, 4, 1, 32), (1, 1, 20_000, 32), sinks=torch.randn(4)),
    "few queries": lambda: dense_call((3, 2, 3, 32), (3, 2, 5000, 32), window=(3000, 0)),
    "ragged": lambda: packed_call([1, 200, 0, 3, 50], [6000, 200, 9, 700, 1], causal=True),
}


def each_backend(call):
    print(describe(call))
    for backend in backends_for(call["q"].dtype):
        print("on", backend)
        yield backend


def assert_each_sequence_is_as_if_alone(call, backend):
    """Compares each sequence of a packed call with a dense call on that sequence only."""

    def part(array, span):
        return array.narrow(token_axis(call), span.start, span.stop - span.start)

    out, lse = run(call, backend)
    offsets = ("cu_seqlens_q", "cu_seqlens_k")
    options = {name: call[name] for name in call.keys() - {"q", "k", "v", *offsets}}
    spans = zip(*(oracle.spans(call[name]) for name in offsets), strict=True)
    for b, (rows, keys) in enumerate(spans):
        alone = {name: part(call[name], rows if name == "q" else keys) for name in "qkv"}
        alone |= oracle.sequence_options(options, b, rows.stop - rows.start, keys.stop - keys.start)
        assert_same_bits((part(out, rows), lse[:, rows]), run(alone, backend))


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_run_and_the_thread_count_change_no_bit(backend, workload):
    call = WORKLOADS[workload]()
    expected = run(call, backend)
    for threads in (1, 2, 2, 3, 7):
        rapt.set_num_threads(threads)
        assert_same_bits(run(call, backend), expected)


def test_calls_from_several_threads_at_once_change_no_bit(backend):
    calls = [make() for make in WORKLOADS.values()]
    expected = [run(call, backend) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: run(call, backend), calls * 3))
    assert_same_bits(tuple(results), tuple(expected * 3))


@pytest.mark.parametrize(("q_length", "k_length"), [(1, 3000), (5, 70), (100, 130)])
def test_batch_mates_change_no_bit(backend, dtype, q_length, k_length):
    options = {
        "causal": True,
        "q_start": torch.randint(k_length, (9,)),
        "key_mask": torch.rand(9, k_length) < torch.linspace(0, 1.2, 9)[:, None],
        "alibi": torch.rand(9, 4) / 100,
    }
    call = dense_call((9, 4, q_length, 16), (9, 2, k_length, 16), dtype=dtype)
    call["q"][2] = call["v"][5] = math.nan
    out, lse = run(call | options, backend)
    for b in (0, 3, 6, 8):
        alone = call | {name: call[name][b] for name in "qkv"}
        alone |= oracle.sequence_options(options, b, q_length, k_length)
        assert_same_bits((out[b], lse[b]), run(alone, backend))


def test_decoding_beside_a_prefill_changes_no_bit(backend):
    assert_each_sequence_is_as_if_alone(WORKLOADS["ragged"](), backend)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_layout_the_strides_and_the_kind_of_array_change_no_bit(seed):
    call = draw_call(seed)
    swapped = call | {name: call[name].transpose(-3, -2).contiguous() for name in "qkv"}
    swapped["layout"] = {"bshd": "bhsd", "bhsd": "bshd"}[call["layout"]]
    stored = store_at_random(swapped, random.Random(seed), as_numpy=True)
    for backend in each_backend(call):
        out, lse = run(stored, backend)
        assert_same_bits((out.transpose(-3, -2), lse), run(call, backend))


def test_asking_for_the_lse_changes_no_bit(backend, queries):
    call = dense_call((1, 2, queries, 16), (1, 2, 3000, 16))
    assert_same_bits(rapt.attention(**call, backend=backend), run(call, backend).out)
