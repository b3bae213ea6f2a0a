"""Which keys a query sees, and what a row that sees none gives."""

import math

import pytest
import torch

from support.accuracy import Expectation, assert_empty_rows, assert_same_bits, check
from support.calls import (
    backend_or_torch,  # noqa: F401
    dense_call,
    run,
)

LARGEST_INTEGER = 2**63 - 1


def keys_seen(q_length, k_length, backend, **options):
    """For each row, the keys that have any weight: equal scores, and V the identity."""
    call = dense_call((1, q_length, 4), (1, k_length, 4), scale=0.0, **options)
    weights = run(call | {"v": torch.eye(k_length)[None]}, backend).out[0]
    return [row.nonzero().flatten().tolist() for row in weights]


@pytest.mark.parametrize(
    ("q_length", "k_length", "options", "expected"),
    [
        (2, 4, {"causal": True}, [[0, 1, 2], [0, 1, 2, 3]]),
        (4, 2, {"causal": True}, [[], [], [0], [0, 1]]),
        (2, 4, {"causal": True, "q_start": 0}, [[0], [0, 1]]),
        (2, 4, {"causal": True, "q_start": -1}, [[], [0]]),
        (2, 6, {"window": (1, 0)}, [[3, 4], [4, 5]]),
        (2, 6, {"window": (0, 0)}, [[4], [5]]),
        (2, 6, {"window": (1, 2), "q_start": 1}, [[0, 1, 2, 3], [1, 2, 3, 4]]),
        (2, 4, {"window": (None, 1), "q_start": 0}, [[0, 1], [0, 1, 2]]),
        (2, 4, {"window": (1, None)}, [[1, 2, 3], [2, 3]]),
        (2, 6, {"window": (1, 2), "q_start": 1, "causal": True}, [[0, 1], [1, 2]]),
        (2, 4, {"window": (1, 1), "q_start": 4}, [[3], []]),
    ],
    ids=str,
)
def test_causal_and_window_count_from_the_query_position(
    backend, q_length, k_length, options, expected
):
    assert keys_seen(q_length, k_length, backend, **options) == expected


def test_a_key_mask_moves_no_position(backend):
    key_mask = torch.tensor([1, 1, 0, 1, 0])
    assert keys_seen(2, 5, backend, window=(2, 0), key_mask=key_mask) == [[1, 3], [3]]


def test_a_mask_is_indexed_by_row_and_not_by_position(backend):
    mask = torch.tensor([[True, False, False], [False, False, True]])
    assert keys_seen(2, 3, backend, mask=mask, q_start=1) == [[0], [2]]


@pytest.mark.parametrize(
    "spellings",
    [
        [{}, {"window": (None, None)}, {"window": (500, 500)}, {"q_start": 3}],
        [{}, {"window": (LARGEST_INTEGER, LARGEST_INTEGER)}, {"causal": True, "q_start": 2**40}],
        [{"causal": True}, {"window": (None, 0)}, {"window": (10**9, 0)}],
        [
            {"window": (37, 0)},
            {"window": [37, 0]},
            {"window": (37, None), "causal": True},
            {"window": (37, 9), "causal": True},
        ],
        [{"window": (20, 5), "q_start": 60}, {"window": (10, 15), "q_start": 50}],
        [{"causal": True, "q_start": 9}, {"causal": True, "q_start": [9]}],
    ],
    ids=["everything", "huge", "causal", "sliding", "shifted", "listed"],
)
def test_equivalent_spellings_of_a_window_give_the_same_bits(backend, queries, spellings):
    call = dense_call((1, 2, queries, 16), (1, 1, 300, 16))
    expected = check(call | spellings[0], backend)
    for spelling in spellings[1:]:
        assert_same_bits(run(call | spelling, backend), expected)


@pytest.mark.parametrize("q_start", [2**31, 2**32 + 1, 2**40])
def test_positions_do_not_wrap_at_32_bits(backend, queries, q_start):
    call = dense_call((1, 1, queries, 8), (1, 1, 80, 8))
    assert_empty_rows(*run(call | {"window": (100, None), "q_start": q_start}, backend))
    assert_empty_rows(*run(call | {"causal": True, "q_start": -q_start}, backend))
    check(call | {"window": (q_start - 5, None), "q_start": q_start}, backend)


def test_a_row_with_no_visible_key_is_empty(backend, dtype):
    mask = torch.ones(6, 10, dtype=torch.bool).tril()
    mask[5] = False
    out, lse = check(dense_call((1, 2, 6, 8), (1, 2, 10, 8), dtype=dtype, mask=mask), backend)
    assert_empty_rows(out[:, :, 5], lse[:, :, 5])


def test_the_lse_of_an_empty_row_is_its_sink(backend, queries):
    sinks = torch.tensor([1.5, -200.0, 3e4, -math.inf])
    call = dense_call((1, 4, queries, 8), (1, 2, 9, 8), key_mask=torch.zeros(1, 9, dtype=bool))
    out, lse = run(call | {"sinks": sinks}, backend)
    assert not out.any()
    assert_same_bits(lse, sinks[None, :, None].expand(1, 4, queries))


def test_a_sink_of_minus_infinity_is_no_sink(backend, queries):
    call = dense_call((1, 2, queries, 8), (1, 2, 40, 8), causal=True)
    Expectation(call).check(run(call | {"sinks": [-math.inf] * 2}, backend))


def test_leading_tiles_hidden_by_a_bias_leave_no_trace(backend):
    ones = torch.ones(1, 1, 600, 2)
    distance = torch.arange(600)[:, None] - torch.arange(600)
    bias = torch.where((distance >= 0) & (distance < 10), 0.0, -math.inf)
    out, _ = check({"q": ones, "k": ones, "v": ones, "layout": "bhsd", "bias": bias}, backend)
    assert (out.half() == 1).all()


def test_only_the_last_of_many_keys_is_visible(backend, queries):
    call = dense_call((1, 1, queries, 8), (1, 1, 5000, 8), key_mask=torch.arange(5000)[None] > 4998)
    assert_same_bits(run(call, backend).out, call["v"][:, :, -1:].expand(1, 1, queries, 8))


@pytest.mark.parametrize("bias_type", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_row_biased_by_finfo_min_is_the_mean_of_the_values(backend, bias_type):
    lowest = torch.finfo(bias_type).min
    bias = torch.ones(3, 3, dtype=bias_type)
    bias[0] = lowest
    call = dense_call((1, 1, 3, 4))
    out, lse = run(call | {"bias": bias}, backend)

    # So large a bias swallows the scores, as a query of zeros would.
    call["q"][:, :, 0] = 0
    Expectation(call | {"bias": torch.ones(3, 3)}).check_output(out)
    if bias_type != torch.float64:  # An fp32 lse cannot hold that one.
        assert lse[0, 0, 0] == lowest


@pytest.mark.parametrize("silenced", [slice(0, 128), slice(32, 160)], ids=["first", "last"])
def test_keys_biased_by_finfo_min_are_ignored_beside_others(backend, dtype, queries, silenced):
    bias = torch.zeros(1, 1, 1, 160, dtype=dtype)
    bias[..., silenced] = torch.finfo(dtype).min
    call = dense_call((1, 1, queries, 4), (1, 1, 160, 4), dtype=dtype)
    Expectation(call | {"mask": bias == 0}).check(run(call | {"bias": bias}, backend))


def test_triangle_attention_has_two_batch_axes_and_two_broadcast_biases(backend):
    padding = torch.where(torch.rand(2, 21, 1, 1, 21) < 0.8, 0.0, -1e9)
    check(dense_call((2, 21, 3, 21, 8), bias=[padding, torch.randn(2, 1, 3, 21, 21)]), backend)
