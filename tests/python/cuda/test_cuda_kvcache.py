"""flash_attn_with_kvcache, whose checks and rotation are kernels on a GPU."""

import contextlib

import pytest
import torch
from stand_in import lend_tensors_to_the_gpu
from torch.testing import assert_close

import rapt
from support.accuracy import assert_same_bits
from support.errors import assert_names
from support.kvcache import CASES, REFUSALS, ROTARY, arguments_for, definition, run


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_results_and_caches_follow_the_definition(monkeypatch, case):
    arguments = arguments_for(case)
    expected = definition(arguments)
    lend_tensors_to_the_gpu(monkeypatch)
    assert_close(run(arguments), expected)


def test_the_cache_gets_the_bits_that_it_does_on_the_cpu(monkeypatch):
    arguments = arguments_for({"causal": True, **ROTARY})
    calls = [
        arguments
        | {key: arguments[key].bfloat16() for key in ("q", "k", "v", "k_cache", "v_cache")}
        for _ in range(2)
    ]
    expected = run(calls[0])[2:]
    lend_tensors_to_the_gpu(monkeypatch)
    assert_same_bits(run(calls[1])[2:], expected)


@pytest.mark.parametrize("word", REFUSALS)
def test_nothing_is_appended_beside_a_fault(monkeypatch, word):
    arguments = arguments_for(REFUSALS[word])
    caches = arguments["k_cache"], arguments["v_cache"]
    before = tuple(cache.clone() for cache in caches)
    lend_tensors_to_the_gpu(monkeypatch)
    with pytest.raises(rapt.Error) as raised:
        run(arguments)
    assert_names(raised.value, word)
    assert_same_bits(caches, before)


@pytest.mark.parametrize("word", ["cache_batch_idx", "rotary_cos", "page_table"])
def test_a_call_that_does_not_wait_for_its_fault_appends_nothing_either(monkeypatch, word):
    arguments = arguments_for(REFUSALS[word])
    before = arguments["k_cache"].clone()
    lend_tensors_to_the_gpu(monkeypatch)
    monkeypatch.delenv("RAPT_DEBUG")

    # The CPU's allocator knows nothing of kernels that have yet to run.
    kept, new_empty = [], torch.Tensor.new_empty

    def keep(*sizes, **options):
        kept.append(new_empty(*sizes, **options))
        return kept[-1]

    def run_and_check():
        run(arguments)
        rapt.check()

    monkeypatch.setattr(torch.Tensor, "new_empty", keep)
    with pytest.raises(rapt.ArgumentError, match=word):
        run_and_check()
    with contextlib.suppress(rapt.ArgumentError):
        rapt.check()  # Attention may report the sequence too.
    assert_same_bits(arguments["k_cache"], before)
