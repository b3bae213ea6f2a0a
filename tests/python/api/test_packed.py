"""Packed sequences: their offsets, and the tokens that lie outside them."""

import math

import numpy as np
import pytest
import torch

from support.accuracy import assert_empty_rows, assert_same_bits, check
from support.calls import (
    backend_or_torch,  # noqa: F401
    packed_call,
    run,
)


def with_offsets(call, offsets):
    return call | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}


@pytest.mark.parametrize(
    ("offsets", "outside"),
    [([0, 4, 10], [10, 11]), ([3, 4, 12], [0, 1, 2]), ([5, 5], range(12)), ([0], range(12))],
    ids=["after", "before", "one empty sequence", "no sequence"],
)
def test_tokens_outside_every_sequence_are_empty(backend, offsets, outside):
    call = with_offsets(packed_call([12], [12], heads=(2, 2), sinks=[0.5, 1.0]), offsets)
    outside = list(outside)
    for name in "qkv":
        call[name][outside] = math.nan

    torch.full((12, 2, 16), math.nan)  # Freed at once, for the allocator to hand out again.
    out, lse = check(call, backend)
    assert_empty_rows(out[outside], lse[:, outside])
    assert_same_bits(run(call | {"out": torch.full_like(out, math.nan)}, backend), (out, lse))


def test_sequences_may_lack_queries_or_keys(backend):
    out, lse = check(packed_call([0, 3, 70, 0, 2], [5, 0, 70, 0, 9], causal=True), backend)
    assert_empty_rows(out[:3], lse[:, :3])


def test_no_tokens_give_an_empty_output(backend):
    out, lse = run(packed_call([0, 0], [0, 0]), backend)
    assert (out.shape, lse.shape) == ((0, 4, 16), (4, 0))


def test_offsets_may_be_padded_with_repeats_of_the_last(backend):
    call = packed_call([4, 70], [4, 70], causal=True)
    padded = with_offsets(call, torch.tensor([0, 4, 74, 74, 74, 74]))
    assert_same_bits(run(padded, backend), check(call, backend))


@pytest.mark.parametrize(
    "offsets",
    [
        pytest.param([0, 4, 10], id="list"),
        pytest.param(torch.tensor([0, 99, 4, -1, 10, 99], dtype=torch.int32)[::2], id="strided"),
        pytest.param(np.array([10, 4, 0])[::-1], id="reversed"),
        *[
            pytest.param(np.array([0, 4, 10], dtype=f"{sign}int{bits}"), id=f"{sign}int{bits}")
            for sign in ("", "u")
            for bits in (8, 16, 32, 64)
        ],
    ],
)
def test_offsets_may_have_any_integer_type_and_stride(backend, offsets):
    call = packed_call([4, 6], [4, 6], causal=True)
    assert_same_bits(run(with_offsets(call, offsets), backend), check(call, backend))


def test_one_sequence_far_longer_than_the_rest_is_computed_whole(backend):
    check(packed_call([1, 2, 450, 1], [1, 2, 450, 1], heads=(1, 1), causal=True), backend)


def test_positions_count_from_the_start_of_each_sequence(backend):
    call = packed_call([2, 2], [3, 4], heads=(1, 1), scale=0.0, causal=True)
    call |= {"v": torch.eye(7)[:, None], "key_mask": torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])}
    seen = [row.nonzero().flatten().tolist() for row in run(call, backend).out[:, 0]]
    assert seen == [[0, 1], [0, 1, 2], [4, 5], [4, 5, 6]]


def test_a_token_axis_of_one_serves_every_token(backend):
    options = {
        "key_mask": torch.tensor([[True], [False], [True]]),
        "mask": torch.rand(3, 1, 70, 1) < 0.8,
        "bias": torch.randn(1, 4, 1, 90),
    }
    check(packed_call([70, 3, 1], [9, 3, 90], **options), backend)
