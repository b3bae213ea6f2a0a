"""Every back end agrees with the definition on seeded random calls.

`pytest --random-calls N` draws more of them.
"""

import collections
import itertools
import math
import random

import numpy as np
import pytest
import torch

from support.accuracy import Expectation, GradientExpectation, check, check_tightly
from support.arrays import scatter, to_torch
from support.calls import Result, backends_for, dense_call, entry_point, is_packed, run
from support.gradients import run_backward
from support.random_calls import (
    FLOAT_TYPES,
    describe,
    draw_call,
    draw_dropout,
    draw_upstream,
    draw_wanted,
    store_at_random,
    with_garbage,
)

OPTIONS = (
    "causal",
    "window",
    "q_start",
    "key_mask",
    "mask",
    "bias",
    "scale",
    "softcap",
    "alibi",
    "sinks",
)


def pytest_generate_tests(metafunc):
    calls = metafunc.config.getoption("--random-calls")
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(calls))
    if "training_seed" in metafunc.fixturenames:
        # Gradients take about four times as long to check.
        metafunc.parametrize("training_seed", range(calls // 4))


def run_into_new_array(call, backend):
    out, lse = entry_point(call)(**call, return_lse=True, backend=backend)
    assert type(out) is type(lse) is type(call["q"])
    assert out.dtype == call["q"].dtype
    assert out.flags.c_contiguous if isinstance(out, np.ndarray) else out.is_contiguous()
    return Result(to_torch(out), to_torch(lse))


def run_into_scattered_array(call, backend, shape, rng):
    blank = torch.full(shape, math.nan, dtype=rng.choice(FLOAT_TYPES))
    out, buffer = scatter(blank, rng, as_numpy=isinstance(call["q"], np.ndarray))
    result = run(call | {"out": out}, backend)
    assert buffer.isnan().sum() == buffer.numel() - blank.numel(), "not exactly out was written"
    return Result(to_torch(out), result.lse)


def test_a_random_call_agrees_with_the_definition(seed):
    call, rng = draw_call(seed), random.Random(f"storage {seed}")
    print(describe(call))
    expectation = Expectation(call)
    dirty = with_garbage(call, rng.choice([math.nan, math.inf])) if rng.random() < 0.4 else call
    stored = store_at_random(dirty, rng, as_numpy=rng.random() < 0.5)
    gives_out = rng.random() < 0.3

    for backend in [*backends_for(call["q"].dtype), "torch"]:
        print("on", backend)
        if backend == "torch":
            stored = store_at_random(dirty, rng, as_numpy=False)
        if gives_out:
            result = run_into_scattered_array(stored, backend, expectation.out.exact.shape, rng)
        else:
            result = run_into_new_array(stored, backend)
        expectation.check(result)


def test_the_gradients_of_a_random_call_agree_with_the_definition(training_seed):
    call, rng = draw_call(training_seed), random.Random(f"training {training_seed}")
    if rng.random() < 0.4:
        call |= draw_dropout(rng)
    upstream, wanted = draw_upstream(call, rng), draw_wanted(call, rng)
    print(describe(call), describe(upstream._asdict()), wanted)
    expectation = GradientExpectation(call, upstream)
    dropped = Expectation(call) if "dropout" in call else None
    dirty = with_garbage(call, rng.choice([math.nan, math.inf])) if rng.random() < 0.4 else call
    stored = store_at_random(dirty, rng, as_numpy=False, numpy_options=0)

    for backend in [*backends_for(call["q"].dtype), "torch"]:
        print("on", backend)
        expectation.check(run_backward(stored, upstream, backend, wanted))
        if dropped:
            dropped.check(run(stored, backend))


def test_random_calls_pair_every_two_options_in_both_storages():
    pairs = collections.defaultdict(set)
    for call in map(draw_call, range(100)):
        chosen = [name for name in OPTIONS if name in call]
        pairs[is_packed(call)].update(itertools.combinations(chosen, 2))
    assert pairs[True] == pairs[False] == set(itertools.combinations(OPTIONS, 2))


def test_every_subset_of_the_options_agrees_with_the_definition():
    inputs = dense_call((2, 4, 19, 8), (2, 2, 23, 8))
    values = {
        "causal": True,
        "window": (9, 3),
        "q_start": torch.tensor([-2, 7]),
        "key_mask": torch.rand(2, 23) < 0.8,
        "mask": torch.rand(2, 4, 19, 23) < 0.8,
        "bias": torch.randn(1, 4, 19, 23),
        "scale": 0.7,
        "softcap": 2.0,
        "alibi": torch.rand(4),
        "sinks": torch.randn(4),
    }
    for chosen in itertools.product([False, True], repeat=len(OPTIONS)):
        names = list(itertools.compress(OPTIONS, chosen))
        call = inputs | {name: values[name] for name in names}
        expectation = Expectation(call)
        for backend in [*backends_for(torch.float32), "torch"]:
            print(names, "on", backend)
            expectation.check(run(call, backend))


@pytest.mark.parametrize("dim", [1, 2, 3, 7, 15, 17, 33, 63, 65, 127, 129, 511, 1000, 1024])
def test_head_sizes_from_1_to_1024(backend, queries, dim):
    check(dense_call((1, 2, queries, dim), (1, 1, 67, dim)), backend)
    check(dense_call((1, 2, queries, dim), (1, 1, 67, dim), value_dim=1025 - dim), backend)


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "options"),
    [
        pytest.param((1, 2, 16, 8), (1, 2, 16, 8), {}, id="tiny"),
        pytest.param((1, 1, 130, 64), (1, 1, 200, 64), {}, id="cross"),
        pytest.param((1, 2, 100, 128), (1, 1, 100, 128), {"causal": True}, id="causal"),
        pytest.param((1, 4, 1, 64), (1, 1, 1500, 64), {}, id="decode"),
        pytest.param((1, 1, 70, 32), (1, 1, 90, 32), {"softcap": 50.0}, id="softcap"),
        pytest.param((1, 1, 70, 32), (1, 1, 90, 32), {"alibi": [0.1], "sinks": [1.0]}, id="alibi"),
    ],
)
def test_fp32_passes_the_tight_check(backend, q_shape, k_shape, options):
    check_tightly(
        lambda: dense_call(q_shape, k_shape, **options), lambda call: run(call, backend).out
    )
