"""Empty arrays, very many sequences, and strides past 32 bits."""

import pytest
import torch

from support.accuracy import Expectation, assert_empty_rows, assert_same_bits, check
from support.arrays import far_apart, map_arrays, to_numpy
from support.calls import Result, dense_call, packed_call, run


@pytest.mark.parametrize("causal", [False, True])
def test_no_keys_leave_every_row_empty(backend, dtype, causal):
    call = dense_call((2, 2, 4, 64), (2, 2, 0, 64), dtype=dtype, causal=causal)
    assert_empty_rows(*run(call | {"out": torch.ones_like(call["q"])}, backend))


@pytest.mark.parametrize(
    ("q_shape", "k_shape"),
    [
        pytest.param((7, 14, 0, 7), (7, 7, 0, 7), id="no tokens"),
        pytest.param((7, 14, 0, 7), (7, 7, 5, 7), id="no queries"),
        pytest.param((0, 14, 3, 7), (0, 7, 5, 7), id="no sequences"),
        pytest.param((2, 0, 14, 3, 7), (2, 0, 7, 5, 7), id="one empty batch axis"),
        pytest.param((7, 0, 3, 7), (7, 7, 5, 7), id="no query heads"),
    ],
)
def test_no_rows_give_an_empty_output(backend, q_shape, k_shape):
    call = dense_call(q_shape, k_shape, dtype=torch.float16, causal=True)
    for variant in (call, map_arrays(to_numpy, call)):
        out, lse = run(variant, backend)
        assert (out.shape, out.dtype) == (q_shape, torch.float16)
        assert lse.shape == q_shape[:-1]


def test_more_than_65535_packed_sequences(backend):
    call = packed_call([2] * 80_000, [2] * 80_000, heads=(1, 1), dim=8)
    out, lse = run(call, backend)
    batch = {name: call[name].view(80_000, 2, 1, 8) for name in "qkv"}
    Expectation(batch).check(Result(out.view(80_000, 2, 1, 8), lse.view(80_000, 1, 2)))


def test_more_than_65535_keys_or_queries(backend):
    check(dense_call((1, 1, 1, 4), (1, 1, 70_001, 4), causal=True), backend)
    check(dense_call((1, 1, 70_001, 4), (1, 1, 3, 4), causal=True, q_start=-66_000), backend)


def test_mask_rows_further_apart_than_32_bits(backend):
    mask = torch.arange(8) % 3 == torch.arange(3)[:, None]
    call = dense_call((1, 1, 3, 8), (1, 1, 8, 8), mask=mask)
    Expectation(call).check(run(call | {"mask": far_apart(mask, 0, 2**31)}, backend))


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "out"])
def test_offsets_past_32_bits_along_any_axis(backend, name, axis):
    shape = (3, 3, 3, 3)
    call = dense_call(shape, dtype=torch.float16, bias=torch.randn(shape).half())
    expected = check(call, backend)
    call["out"] = torch.zeros(shape).half()
    call[name] = far_apart(call[name], axis, 2**30 + 64)
    assert_same_bits(run(call, backend), expected)
