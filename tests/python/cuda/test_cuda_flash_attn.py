"""The later generations of flash-attn, whose tokens in use and appends reach a GPU as indices."""

import pytest
import torch
from stand_in import lend_tensors_to_the_gpu

import rapt
from rapt.compat import flash_attn_3
from rapt.compat.flash_attn import _attend
from support.accuracy import assert_same_bits
from support.flash_attn_calls import check_attention, check_cache, integers


@pytest.mark.parametrize(("generation", "seed"), [(3, 29), (4, 2)])
def test_both_passes_follow_the_definition(monkeypatch, generation, seed):
    lend_tensors_to_the_gpu(monkeypatch)
    check_attention(generation, seed)


def test_a_step_follows_the_definition(monkeypatch):
    lend_tensors_to_the_gpu(monkeypatch)
    check_cache(149)


def test_a_fault_that_only_the_gpu_finds_stops_the_append(monkeypatch):
    lend_tensors_to_the_gpu(monkeypatch)
    perform = _attend.perform

    def unnoticed(*arguments):
        """On a real GPU, the host has queued the write before the fault is found."""
        with monkeypatch.context() as patch:
            patch.delenv("RAPT_DEBUG")
            out = perform(*arguments)
        with pytest.raises(rapt.ArgumentError, match="cu_seqlens_q"):
            rapt.check()
        return out

    monkeypatch.setattr(_attend, "perform", unnoticed)
    x, caches = torch.zeros(1, 4, 2, 8), torch.ones(2, 1, 8, 2, 8)
    with pytest.raises(rapt.ArgumentError, match="cannot be appended"):
        flash_attn_3.flash_attn_with_kvcache(
            x[0], *caches, x, x, cache_seqlens=0, cu_seqlens_q=integers([0, 5])
        )
    assert_same_bits(caches, torch.ones_like(caches))
