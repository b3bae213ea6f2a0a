"""`weights` and `key_weights` of CUDA arrays, on the emulator."""

import pytest
import torch
from stand_in import GpuArray, OrderedArray, count

import rapt
from support.accuracy import assert_same_bits
from support.arrays import map_arrays
from support.calls import dense_call
from support.training import full_call
from support.weights import totals_checker, weights_checker, without_values


def plain_call():
    return dense_call((1, 4, 70, 64), (1, 2, 90, 64), dtype=torch.bfloat16, causal=True)


@pytest.mark.parametrize("make", [plain_call, lambda: full_call("dense")], ids=["plain", "full"])
def test_both_calls_are_answered_in_kind_and_agree_with_the_oracle(make):
    call, choice = make(), {"rows": [-1, 0, 2, 0], "heads": [1, 0]}
    arrays = map_arrays(GpuArray, without_values(call))
    chosen, totals = rapt.weights(**arrays, **choice), rapt.key_weights(**arrays)
    assert [(type(x), x.__dlpack_device__()) for x in (chosen, totals)] == [(GpuArray, (2, 0))] * 2
    weights_checker(call, **choice)(chosen.fetch())
    totals_checker(call)(totals.fetch())


def test_rows_may_lie_on_the_gpu_and_out_may_be_given():
    arrays = map_arrays(GpuArray, without_values(plain_call()))
    out = GpuArray(torch.full((1, 4, 2, 90), torch.nan))
    assert rapt.weights(**arrays, rows=GpuArray(torch.tensor([69, 3])), out=out) is out
    assert_same_bits(out.fetch(), rapt.weights(**arrays).fetch()[:, :, [69, 3]])


def test_later_calls_neither_compile_nor_wait_whatever_is_chosen():
    arrays = map_arrays(OrderedArray, without_values(plain_call()))
    rapt.weights(**arrays, rows=0)
    rapt.key_weights(**arrays)
    before = count("module loads"), count("synchronisations")
    results = rapt.weights(**arrays, rows=[5, 1] * 300, heads=3), rapt.key_weights(**arrays)
    assert (count("module loads"), count("synchronisations")) == before
    assert [x.shape for x in results] == [(1, 1, 600, 90), (1, 2, 90)]
