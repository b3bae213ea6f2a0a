"""Any arrangement in memory gives the same result, and nothing outside the arrays is touched."""

import math

import numpy as np
import pytest
import torch

from support.accuracy import Expectation, assert_same_bits, check
from support.arrays import fenced, map_arrays, to_numpy
from support.calls import Result, dense_call, packed_call, run

ARRANGEMENTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "every second column": lambda x: torch.stack([x, x * math.nan], -1)[..., 0],
    "tokens outermost": lambda x: x.movedim(2, 0).contiguous().movedim(0, 2),
    "off by one element": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("q_length", [1, 16])
def test_a_strided_array_equals_a_contiguous_one(backend, dtype, q_length, arrangement):
    call = dense_call((1, 2, q_length, 8), (1, 2, 16, 8), dtype=dtype)
    expected = check(call, backend)
    call["out"] = torch.zeros_like(call["q"])
    for name in ("q", "k", "v", "out"):
        strided = ARRANGEMENTS[arrangement](call[name])
        assert_same_bits(run(call | {name: strided}, backend), expected)


def test_negative_strides_on_every_axis(backend, dtype, queries):
    call = dense_call((2, 4, queries, 24), (2, 2, 90, 24), dtype=dtype)
    call |= {"bias": torch.randn(queries, 90), "mask": torch.rand(2, 4, queries, 90) < 0.8}
    expected = check(call, backend)
    call["out"] = torch.zeros_like(call["q"])
    backwards = map_arrays(lambda x: np.flip(np.flip(to_numpy(x)).copy()), call)
    assert_same_bits(run(backwards, backend), expected)


@pytest.mark.parametrize("axis", range(4))
def test_a_broadcast_array_equals_its_expansion(backend, queries, axis):
    call = dense_call((2, 4, queries, 8), (2, 2, 70, 8))
    for name in "qkv":
        broadcast = call[name].narrow(axis, 0, 1).expand_as(call[name])
        expected = check(call | {name: broadcast.contiguous()}, backend)
        assert_same_bits(run(call | {name: broadcast}, backend), expected)


def test_transposed_inputs_are_right_on_the_second_call_too(backend):
    call = dense_call((1, 12, 16, 256), (1, 2, 16, 256), dtype=torch.bfloat16, causal=True)
    expected = check(call, backend)
    call |= {name: ARRANGEMENTS["tokens outermost"](call[name]) for name in "qk"}
    for _ in range(2):
        assert_same_bits(run(call, backend), expected)


def test_q_k_and_v_may_share_memory(backend):
    q, k, v = torch.randn(2, 70, 3, 4, 16).unbind(2)
    check({"q": q, "k": k, "v": v}, backend)
    check({"q": q, "k": q, "v": q}, backend)


def test_the_inputs_are_left_unchanged(backend, queries):
    call = dense_call((1, 2, queries, 8), (1, 1, 90, 8), key_mask=torch.rand(1, 90) < 0.5)
    before = map_arrays(torch.clone, call)
    run(call, backend)
    assert all(torch.equal(call[name], before[name]) for name in ("q", "k", "v", "key_mask"))


@pytest.mark.parametrize(("dim", "side"), [(7, "end"), (33, "end"), (19, "start")])
def test_decoding_from_a_growing_cache_equals_one_causal_call(backend, dtype, dim, side):
    call = dense_call((300, 2, dim), (300, 1, dim), dtype=dtype, layout="bshd", causal=True)
    q, k, v, out = (fenced(call[name], side) for name in ("q", "k", "v", "q"))
    lse = torch.empty(2, 300)
    for length in range(1, 301):
        # The keys so far lie against the unreadable page; the rest of the buffer is NaN.
        held = slice(-length, None) if side == "end" else slice(length)
        k.fill_(math.nan)[held] = call["k"][:length]
        v.fill_(math.nan)[held] = call["v"][:length]
        row = slice(length - 1, length)
        step = {"q": q[row], "k": k[held], "v": v[held], "causal": True, "out": out[row]}
        lse[:, row] = run(step, backend).lse
    Expectation(call).check(Result(out, lse))


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("lengths", [(1, 1), (3, 67), (17, 5), (49, 131), (193, 63)], ids=str)
def test_no_array_is_read_or_written_past_its_edge(backend, dtype, lengths, side):
    q_length, k_length = lengths
    options = {
        "q_start": torch.tensor([k_length], dtype=torch.int16),
        "key_mask": torch.rand(1, k_length) < 0.9,
        "mask": torch.rand(q_length, k_length) < 0.9,
        "bias": torch.randn(1, 3, q_length, k_length).to(dtype),
        "alibi": torch.rand(3).to(dtype),
        "sinks": torch.randn(3).to(dtype),
    }
    for call in (
        dense_call((1, 3, q_length, 13), (1, 1, k_length, 13), dtype=dtype),
        dense_call((1, 3, q_length, 13), (1, 3, k_length, 13), dtype=dtype, **options),
        packed_call([q_length], [k_length], heads=(3, 1), dim=13, dtype=dtype, **options),
    ):
        guarded = map_arrays(lambda x: fenced(x, side), call | {"out": call["q"]})
        assert_same_bits(run(guarded, backend), run(call, backend))
