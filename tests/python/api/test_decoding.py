"""Few rows against many keys, which are read where they lie."""

import math

import pytest
import torch

import rapt
from support.accuracy import assert_same_bits, check, check_gradients
from support.caches import FLOAT8, in_cache, run_cached, with_token_scales
from support.calls import dense_call, packed_call, run

# Each count of rows in the last group, and the most rows that each instruction set streams.
ROWS = [1, 2, 3, 7, 12, 17, 24]

STORAGES = {
    "token-major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "gaps between heads": lambda x: (
        torch.cat([x, x * math.nan], -1)
        .transpose(1, 2)
        .contiguous()
        .transpose(1, 2)[..., : x.shape[-1]]
    ),
    "transposed": lambda x: x.mT.contiguous().mT,
}


def every_option(heads, queries, keys):
    bias = torch.randn(1, heads, queries, keys)
    return {
        "causal": True,
        "window": (keys - 43, 0),
        "softcap": 3.0,
        "alibi": torch.rand(heads) / 100,
        "bias": bias.masked_fill(bias < -1, -math.inf),
        "mask": torch.rand(queries, keys) < 0.9,
        "key_mask": torch.rand(1, keys) < 0.9,
        "sinks": torch.randn(heads),
    }


@pytest.mark.parametrize("rows", ROWS)
def test_every_option_is_right_for_each_count_of_rows(backend, rows):
    call = dense_call((1, 2, rows, 72), (1, 2, 300, 72), **every_option(2, rows, 300))
    check(call, backend)
    check_gradients(call, backend)


@pytest.mark.parametrize(("group", "size"), [(1, 59), (1, 187), (3, 40), (12, 64)])
def test_the_storage_changes_no_bit_of_many_heads(backend, dtype, group, size):
    # 19 heads leave a short last set, and the keys make two splits.
    call = dense_call((1, 19 * group, 1, size), (1, 19, 1100, size), dtype=dtype)
    call |= every_option(19 * group, 1, 1100)
    expected = run(call, backend)
    for threads, store in enumerate(STORAGES.values(), 1):
        rapt.set_num_threads(threads)
        assert_same_bits(run(call | {name: store(call[name]) for name in "kv"}, backend), expected)


@pytest.mark.parametrize("storage", STORAGES)
def test_heads_that_are_read_together_keep_their_own_masks(backend, storage):
    call = dense_call((1, 10, 1, 16), (1, 5, 400, 16), mask=lambda b, h, p, j: j // 100 == h % 4)
    expected = run(call, backend)
    visible = torch.arange(400) // 100 == torch.arange(10)[:, None, None] % 4
    assert_same_bits(check(call | {"mask": visible[None]}, backend), expected)
    stored = {name: STORAGES[storage](call[name]) for name in "kv"}
    assert_same_bits(run(call | stored, backend), expected)


@pytest.mark.parametrize("rows", ROWS[1:])
def test_a_nan_reaches_only_the_row_and_the_head_that_see_it(backend, rows):
    call = dense_call((1, rows, 3, 64), (1, 300, 3, 64), layout="bshd", causal=True)
    expected = run(call, backend).out
    call["v"][0, -1, 1] = expected[0, -1, 1] = math.nan
    torch.testing.assert_close(run(call, backend).out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("stored", [torch.int8, FLOAT8])
def test_pages_change_no_bit_of_a_ragged_8_bit_batch(backend, stored):
    call = packed_call([1, 12, 1, 5], [70, 300, 1100, 260], heads=(18, 9), dim=112, causal=True)
    narrow, _ = with_token_scales(call, stored)
    expected = run_cached(in_cache(narrow, heads_first=True), backend)
    for page_size, heads_first in [(None, False), (1, False), (16, True), (24, False)]:
        assert_same_bits(run_cached(in_cache(narrow, page_size, heads_first), backend), expected)


def test_every_float8_is_read_exactly(backend):
    v = torch.arange(256, dtype=torch.uint8).view(FLOAT8).view(1, 1, 1, 256)
    k = torch.zeros(1, 1, 1, 256).to(FLOAT8)
    out = rapt.attention_cached(torch.ones(1, 1, 1, 256), k, v, [1], backend=backend)
    torch.testing.assert_close(out, v.float(), rtol=0, atol=0, equal_nan=True)
